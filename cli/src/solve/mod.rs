//! `whyoom solve`: rehearses what the solver proposes, and prints the command that fitted.

mod task;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use whyoom_model::run::Run;
use whyoom_report::{
    Report,
    solution::{self, Answer, Patch},
};
use whyoom_solver::{Goal, MOST_REHEARSALS, Proposal, Seen, Solver, Survey};
use whyoom_trace::{AttemptOutcome, Bytes, Fact, Trace};

use self::task::Task;
use crate::{
    arguments::{Rehearse, Solve},
    edits::{self, EditedFile},
    files,
    host::Host,
    launch::VirtualGpu,
    program::Program,
    recorded_command::quoted,
    rehearse::write_job,
    rounds::{self, Round, Searcher},
    terminal::{Result, print, print_to_stderr, say},
    trial::Tried,
};

const NOTHING_FITS: i64 = 1;
const FIRST_WITH_BFLOAT16: (i32, i32) = (8, 0);
/// A server would never end, so the first rehearsal is stopped after this long.
const FIRST_TIME_LIMIT: Duration = Duration::from_secs(600);
/// A later one gets this long, and four times the first one's time, since remedies add work.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// What is kept of each rehearsal.
struct Rehearsed {
    traces: Vec<(String, Trace)>,
    run: Option<Rc<Run>>,
    duration: Duration,
}

struct Search<'a> {
    host: &'a dyn Host,
    options: &'a Rehearse,
    task: &'a Task,
    solver: Solver,
    rehearsed: Vec<Rehearsed>,
    /// With the safe edits that the first rehearsal's findings have.
    edited: Vec<EditedFile>,
}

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
    let solver = Solver::new(Goal { capacity, margin: options.margin, is_lossy: options.lossy });
    let mut search = Search {
        host,
        options: rehearsal,
        task: &task,
        solver,
        rehearsed: Vec::new(),
        edited: Vec::new(),
    };
    let interruption = rounds::run(host, &mut search)?;
    if let Some(signal) = interruption.filter(|_| search.solver.first().is_none()) {
        return Ok(-signal);
    }
    let answer = search.answer(&name, &output, interruption.is_some())?;
    print(&answer.render(options.answer.format()))?;
    Ok(if search.solver.answer().is_some() { 0 } else { NOTHING_FITS })
}

fn to_os(words: &[String]) -> Vec<OsString> {
    words.iter().map(Into::into).collect()
}

impl Searcher for Search<'_> {
    type Proposal = Proposal;
    const MOST_ROUNDS: usize = MOST_REHEARSALS;

    fn propose(&mut self) -> Result<Option<Round<Proposal>>> {
        let Some(proposal) = self.solver.propose() else { return Ok(None) };
        let gpu = proposal.gpu.map_or(self.task.gpu, |model| VirtualGpu {
            count: self.task.gpu.count,
            ..VirtualGpu::of(model)
        });
        let program = Program::find(self.host, &to_os(&self.command(&proposal)))?;
        let mut trial = self.options.trial(gpu, program.command);
        trial.virtual_gpu = Some(VirtualGpu { is_unlimited: !proposal.has_limit, ..gpu });
        trial.recording.surveys = true;
        trial.recording.remedies.extend(proposal.remedies().cloned());
        trial.rules.time_limit = Some(
            self.rehearsed
                .iter()
                .find(|it| it.run.is_some())
                .map_or(FIRST_TIME_LIMIT, |it| TIME_LIMIT + 4 * it.duration),
        );
        let edited = self.edited.iter().filter(|_| proposal.has_edits());
        trial.rules.replaced_files =
            edited.map(|file| (file.path.clone(), file.edited.clone())).collect();
        Ok(Some(Round { what: solution::proposal(&proposal), proposal, trial }))
    }

    fn read(&mut self, proposal: Proposal, tried: Tried) -> Result<String> {
        let run = tried.main_run()?.filter(|run| tried.status == 0 || met_limit(run)).map(Rc::new);
        let survey = survey(&tried);
        let lacks_bfloat16 = tried.errors.to_lowercase().contains("bfloat16")
            && self.task.gpu.model.capability < FIRST_WITH_BFLOAT16;
        if self.rehearsed.is_empty() && run.is_none() && lacks_bfloat16 {
            self.solver.first_aid = whyoom_solver::without_bfloat16(&survey);
        }
        let seen = run.as_ref().and_then(|run| Seen::new(&run.digest, survey));
        let can_go_on = self.rehearsed.is_empty() && self.solver.first_aid.is_some();
        match (self.solver.first(), &run, &seen) {
            (None, Some(run), Some(_)) => {
                // With no sandbox, a rehearsal cannot be given other sources.
                let edited =
                    safe_edits(self.host, run).filter(|_| !self.options.isolation.no_sandbox);
                self.edited = edited.unwrap_or_default();
                self.solver.has_safe_edits = !self.edited.is_empty();
            }
            (None, ..) if !can_go_on => return Err(cannot_start(&tried)),
            _ => {}
        }
        let last_error = tried
            .errors
            .lines()
            .rfind(|line| line.contains("Error") || line.starts_with("whyoom:"));
        let last_line = last_error.map(String::from);
        self.rehearsed.push(Rehearsed { traces: tried.traces, run, duration: tried.duration });
        let attempt = self.solver.read(proposal, seen);
        let error = last_line
            .filter(|_| attempt.outcome == AttemptOutcome::Failed && attempt.seen.is_none());
        Ok(solution::progress(attempt, error.as_deref()))
    }
}

/// A program that catches an out-of-memory error may then fail with another.
fn met_limit(run: &Run) -> bool {
    run.digest.devices.iter().any(|it| !it.device.is_host() && it.oom.is_some())
}

/// Prints the program's last lines, and returns the error.
fn cannot_start(tried: &Tried) -> String {
    print_to_stderr(&format!("\n{}", tried.last_words()));
    match tried.status {
        0 => "the program put nothing on the GPU, so there is nothing to solve".into(),
        _ => "the program fails as it is, and not for memory; its last lines are above".into(),
    }
}

/// Each process of a rehearsal writes a line. The one that did the most work is the program.
fn survey(tried: &Tried) -> Survey {
    let all =
        tried.observations.lines().filter_map(|line| serde_json::from_str::<Survey>(line).ok());
    all.max_by(|one, other| one.work.multiplications.total_cmp(&other.work.multiplications))
        .unwrap_or_default()
}

/// The files as `whyoom fix --apply` would leave them, if that mends a problem.
fn safe_edits(host: &dyn Host, run: &Run) -> Option<Vec<EditedFile>> {
    let findings = Report::new(&run.digest, None).findings;
    let proposed = edits::propose(host, run, &findings, false).ok()?.edits;
    let (mut chosen, mut mends_problem) = (Vec::new(), false);
    for (finding, edit) in findings.iter().zip(&proposed) {
        let Some(edit) = edit.as_ref().filter(|it| it.risk.is_empty()) else { continue };
        if edits::combine(host, &[&chosen[..], &[edit]].concat()).ok()?.is_some() {
            chosen.push(edit);
            mends_problem |= finding.severity == whyoom_rules::Severity::Problem;
        }
    }
    edits::combine(host, &chosen).ok()?.filter(|_| mends_problem)
}

impl Search<'_> {
    fn command(&self, proposal: &Proposal) -> Vec<String> {
        proposal.command(&self.task.words, self.task.first_argument())
    }

    /// Also writes the best rehearsal's traces, which get a list of all that was tried.
    fn answer(&self, name: &str, output: &Path, was_interrupted: bool) -> Result<Answer<'_>> {
        let best = self.solver.best();
        let (proposal, rehearsed) = (&self.solver.attempts[best].proposal, &self.rehearsed[best]);
        let mut traces = rehearsed.traces.clone();
        for (_, trace) in &mut traces {
            trace.facts.extend(solution::records(&self.solver).into_iter().map(Fact::Attempt));
        }
        let trace = first_name(write_job(&traces, output, self.options.output.is_some())?)?;
        let patch = proposal.has_edits().then(|| self.patch(name)).transpose()?;
        let remedies = self.options.remedies.with.iter().chain(proposal.remedies());
        let with: Vec<String> = remedies.map(ToString::to_string).collect();
        let command = self.command(proposal);
        let is_for_python = command[0] == "-m" || command[0].ends_with(".py");
        let start: Vec<String> = match with.is_empty() {
            true => is_for_python.then(|| "python".into()).into_iter().collect(),
            false => ["whyoom", "run"]
                .into_iter()
                .chain(with.iter().flat_map(|it| ["--with", it]))
                .map(Into::into)
                .collect(),
        };
        Ok(Answer {
            solver: &self.solver,
            digest: &rehearsed.run.as_ref().ok_or("no rehearsal ran")?.digest,
            line: quoted(&[start, command.clone()].concat())?,
            with,
            command,
            patch,
            trace,
            was_interrupted,
        })
    }

    /// Writes the first rehearsal's trace, from which `whyoom fix` makes the same edits.
    fn patch(&self, name: &str) -> Result<Patch> {
        let first = self.rehearsed.iter().find(|it| it.run.is_some()).ok_or("no rehearsal ran")?;
        let wanted = format!("{name}.virtual.whyoom");
        let trace = first_name(write_job(&first.traces, wanted.as_ref(), false)?)?;
        let diff = self.edited.iter().map(|file| whyoom_trace::text::decode(&file.patch)).collect();
        Ok(Patch { diff, command: format!("whyoom fix {trace} --apply") })
    }
}

/// As a shell takes it.
fn first_name(paths: Vec<PathBuf>) -> Result<String> {
    let path = paths.first().ok_or("the rehearsal left no trace")?;
    quoted(&[files::relative(path).to_string_lossy().into_owned()])
}
