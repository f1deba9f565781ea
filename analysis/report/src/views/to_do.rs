//! The one thing to do, for the top of the page, with the command that does it.
//!
//! A command is put together from whyoom's own words and from names that are plain, and is never
//! taken from a trace's text.

use serde::{Deserialize, Serialize};
use whyoom_model::{digest::Digest, run::Run};
use whyoom_remedies::{Target, With};
use whyoom_trace::AttemptOutcome;

use crate::{
    finding::Finding,
    first_screen, plan, recorded, rehearsal,
    report::{Report, Verdict},
    words::sentences,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToDo {
    pub words: String,
    pub command: Option<String>,
    /// An edit that was shown to be safe, as a diff.
    pub patch: Option<String>,
    /// What follows, and other ways. Each has a label.
    pub more: Vec<(String, String)>,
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
    let more =
        |label: &str, text: Option<String>| Vec::from_iter(text.map(|it| (label.into(), it)));
    if let Some(patch) = problem.diff() {
        let command = file.map(|name| format!("whyoom fix --apply {name}"));
        let or_run = if command.is_some() { ", or run the command, which makes it" } else { "" };
        let words = format!("Make this edit{or_run}. It leaves the results as they are.");
        return Some(ToDo { words, command, patch: Some(patch), more: more("Then", then) });
    }
    let by_hand = sentences([Some(problem.fix.clone()), then.clone()]);
    // No remedy of `solve`'s stops a leak.
    let is_curable = !problem.kind.is_growth()
        && digest.devices.iter().any(|it| it.device == problem.device && !it.device.is_host());
    let offer = solve(run, file).or_else(|| with_remedy(digest, report, problem));
    Some(match offer.filter(|_| is_curable) {
        Some(offer) => {
            let by_hand = format!("{by_hand} This has not been tried.");
            ToDo { more: more("Or by hand", Some(by_hand)), ..offer }
        }
        None => ToDo { words: problem.fix.clone(), more: more("Then", then), ..ToDo::default() },
    })
}

fn to_run(words: String, command: String) -> ToDo {
    ToDo { words, command: Some(command), ..ToDo::default() }
}

fn solve(run: &Run, file: Option<&str>) -> Option<ToDo> {
    let digest = &run.digest;
    if let Some(file) = file.filter(|_| recorded::is_worth_solving(run)) {
        let words = format!("Run this in the trace's folder. {SOLVE_DOES}");
        return Some(to_run(words, format!("whyoom solve {file}")));
    }
    (recorded::is_script(digest) && recorded::needs_solving(digest)).then_some(())?;
    let card = rehearsal::card(digest, None, digest.devices.first()?.capacity?);
    let words = format!("Run this, with {}. {SOLVE_DOES}", what_to_add(digest));
    Some(to_run(words, format!("whyoom solve {card} {}", recorded::shown(digest))))
}

fn what_to_add(digest: &Digest) -> &'static str {
    match recorded::is_one_of_several_ranks(digest) {
        true => "the command that starts your job",
        false => "your usual arguments",
    }
}

/// Where nothing can be rehearsed, as on Windows, a plan of one remedy can still be tried.
fn with_remedy(digest: &Digest, report: &Report, problem: &Finding) -> Option<ToDo> {
    let plan =
        report.plan.as_ref().filter(|it| problem.follows_plan && it.target == Target::ThisGpu)?;
    let [change] = &plan.changes[..] else { return None };
    let with = plan::at_run_time(change, digest).filter(|_| recorded::is_script(digest))?;
    let words = format!("Try this, with {}. It is estimated to fit.", what_to_add(digest));
    let is_sure = plan.projection.as_ref()?.fit.as_bool() == Some(true) && !change.changes_results;
    is_sure.then(|| to_run(words, format!("whyoom run --with {with} {}", recorded::shown(digest))))
}

/// For the trace that `whyoom solve` leaves, if remedies alone made it fit.
fn as_solved(digest: &Digest) -> Option<ToDo> {
    let this = digest.attempts.iter().find(|it| it.is_this_run)?;
    (this.outcome == AttemptOutcome::Fits && this.flags.is_empty() && this.gpu.is_empty())
        .then_some(())?;
    let option = |text: &str| {
        let with = text.parse::<With>().ok()?.to_string();
        with.split('=').all(recorded::is_plain).then(|| format!("--with {with} "))
    };
    let options: String = this.remedies.iter().map(|it| option(it)).collect::<Option<_>>()?;
    let words =
        format!("This is what fitted in the rehearsal. Run it with {}.", what_to_add(digest));
    (!options.is_empty())
        .then(|| to_run(words, format!("whyoom run {options}{}", recorded::shown(digest))))
}
