//! The one thing to do, for the top of the page, with the command that does it.
//!
//! A command is put together from whyoom's own words and from names that are plain, and is never
//! taken from a trace's text.

use serde::{Deserialize, Serialize};
use whyoom_model::{digest::Digest, run::Run};
use whyoom_remedies::{Target, With};
use whyoom_trace::AttemptOutcome;

use crate::{
    first_screen, plan, recorded, rehearsal,
    report::{Report, Verdict},
    words::sentences,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToDo {
    /// What to change by hand. It is empty where the command is the one thing to do.
    pub words: String,
    /// An edit that was shown to be safe, as a diff.
    pub patch: Option<String>,
    pub command: Option<Command>,
    /// What follows, or another way. It has a label.
    pub more: Option<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    /// The sentence before it.
    pub words: String,
    pub text: String,
}

const SOLVE_DOES: &str = "It tries remedies on a virtual GPU, and prints a command that fits.";

/// `file` is the name of the file that has this run alone. `None` if nothing has to be done.
pub fn find(run: &Run, report: &Report, file: Option<&str>) -> Option<ToDo> {
    let digest = &run.digest;
    let Some(problem) = report.findings.first().filter(|_| report.verdict == Verdict::Problem)
    else {
        return as_solved(digest);
    };
    let file = file.filter(|name| recorded::is_plain(name) && recorded::is_known(run));
    let then = first_screen::afterwards(report, problem);
    if let Some(patch) = problem.diff() {
        let words = "Make this edit. It leaves the results as they are.".into();
        let apply = |name| Command {
            words: "Or let whyoom make it:".into(),
            text: format!("whyoom fix --apply {name}"),
        };
        let more = then.map(|text| ("Then".into(), text));
        return Some(ToDo { words, patch: Some(patch), command: file.map(apply), more });
    }
    let by_hand = sentences([Some(problem.fix.clone()), then]);
    // As in the terminal: where the run simply does not fit, trying comes before guessing.
    if problem.follows_plan
        && let Some(command) = solve(run, file, "Run this").or_else(|| with_remedy(digest, report))
    {
        let more = Some(("Or by hand".into(), format!("{by_hand} This has not been tried.")));
        return Some(ToDo { command: Some(command), more, ..ToDo::default() });
    }
    // No remedy stops a leak that has no safe edit.
    let command = solve(run, file, "If you cannot edit it, or it still does not fit, run this");
    Some(ToDo {
        words: by_hand,
        command: command.filter(|_| !problem.kind.is_growth()),
        ..ToDo::default()
    })
}

fn solve(run: &Run, file: Option<&str>, opening: &str) -> Option<Command> {
    let digest = &run.digest;
    if let Some(file) = file.filter(|_| recorded::is_worth_solving(run)) {
        let words = format!("{opening} in the trace's folder. {SOLVE_DOES}");
        return Some(Command { words, text: format!("whyoom solve {file}") });
    }
    (recorded::is_script(digest) && recorded::needs_solving(digest)).then_some(())?;
    let card = rehearsal::card(digest, None, digest.devices.first()?.capacity?);
    let words = format!("{opening}, with {}. {SOLVE_DOES}", what_to_add(digest));
    Some(Command { words, text: format!("whyoom solve {card} {}", recorded::shown(digest)) })
}

fn what_to_add(digest: &Digest) -> &'static str {
    match recorded::has_launcher(digest) {
        true => "the command that starts your program",
        false => "your usual arguments",
    }
}

/// Where nothing can be rehearsed, as on Windows, a plan of one remedy can still be tried.
fn with_remedy(digest: &Digest, report: &Report) -> Option<Command> {
    let plan = report.plan.as_ref().filter(|it| it.target == Target::ThisGpu)?;
    let [change] = &plan.changes[..] else { return None };
    let with = plan::at_run_time(change, digest).filter(|_| recorded::is_script(digest))?;
    let words = format!("Try this, with {}. It is estimated to fit.", what_to_add(digest));
    let is_sure = plan.projection.as_ref()?.fit.as_bool() == Some(true) && !change.changes_results;
    is_sure.then(|| Command {
        words,
        text: format!("whyoom run --with {with} {}", recorded::shown(digest)),
    })
}

/// For the trace that `whyoom solve` leaves, if remedies alone made it fit.
fn as_solved(digest: &Digest) -> Option<ToDo> {
    let this = digest.attempts.iter().find(|it| it.is_this_run)?;
    let has_only_remedies =
        !this.remedies.is_empty() && this.flags.is_empty() && this.gpu.is_empty();
    (this.outcome == AttemptOutcome::Fits && has_only_remedies).then_some(())?;
    let option = |text: &str| {
        let with = text.parse::<With>().ok()?.to_string();
        with.split(['=', ':', ',']).all(recorded::is_plain).then(|| format!("--with {with} "))
    };
    let options: String = this.remedies.iter().map(|it| option(it)).collect::<Option<_>>()?;
    let words =
        format!("This is what fitted in the rehearsal. Run it with {}.", what_to_add(digest));
    let command =
        Command { words, text: format!("whyoom run {options}{}", recorded::shown(digest)) };
    Some(ToDo { command: Some(command), ..ToDo::default() })
}
