//! `whyoom solve`: rehearses what the solver proposes, and prints the command that fitted.

mod answer;
mod search;
mod task;

use whyoom_solver::Goal;
use whyoom_trace::Bytes;

use self::{
    search::{Search, to_os},
    task::Task,
};
use crate::{
    arguments::Solve,
    files,
    host::Host,
    program::Program,
    rounds,
    terminal::{Result, print, say},
};

const NOTHING_FITS: i64 = 1;

pub fn solve(host: &dyn Host, options: Solve) -> Result<i64> {
    let (task, rehearsal) = (Task::new(host, &options)?, &options.rehearsal);
    let name = Program::find(host, &to_os(&task.words))?.name;
    let output = rehearsal.output.clone().unwrap_or_else(|| format!("{name}.solved.whyoom").into());
    files::refuse_other_kind(&output, "whyoom", &[rehearsal.program[0].clone().into()])?;
    files::check_writable(&output)?;
    let (card, capacity) = (task.gpu.model.name, task.gpu.capacity());
    say(&format!(
        "rehearsing on a virtual {card} of {}. Ctrl-C gives the best answer so far.",
        Bytes(capacity)
    ));
    let goal = Goal { capacity, margin: options.margin, is_lossy: options.lossy };
    let mut search = Search::new(host, rehearsal, &task, goal);
    let interruption = rounds::run(host, &mut search)?;
    if let Some(signal) = interruption.filter(|_| search.solver.first().is_none()) {
        return Ok(-signal);
    }
    let answer = search.answer(&name, &output, interruption.is_some())?;
    print(&answer.render(options.answer.format()))?;
    Ok(if search.solver.answer().is_some() { 0 } else { NOTHING_FITS })
}
