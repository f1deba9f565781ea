//! What a search tried: as its lines of progress, as facts for a trace, and as a table.

use serde_json::{Value, json};
use whyoom_model::digest::Digest;
use whyoom_solver::{Progress, Proposal, Solver, Way};
use whyoom_trace::{Attempt, AttemptOutcome as Outcome, Name, Text, text::printable};

use crate::{
    document::Document,
    words::{code, plain, size},
};

/// An outcome's name in JSON, and its words.
fn outcome(outcome: Outcome) -> (&'static str, &'static str) {
    match outcome {
        Outcome::Unknown => ("unknown", "unknown"),
        Outcome::Fits => ("fits", "it fits"),
        Outcome::OnlyJustFits => ("only-just-fits", "it only just fits"),
        Outcome::TooLarge => ("too-large", "it does not fit"),
        Outcome::Fragmented => ("fragmented", "the allocator's gaps leave too little room"),
        Outcome::NeedsLimit => ("needs-limit", "it may fit a card that does not grow"),
        Outcome::Leaks => ("leaks", "it leaks"),
        Outcome::Failed => ("failed", "the program fails"),
        Outcome::HostTooSmall => ("host-too-small", "this machine has too little memory for it"),
        Outcome::DoesLess => ("does-less", "the program then does less"),
        Outcome::Unchecked => ("unchecked", "it may do less, which could not be checked"),
        Outcome::CutShort => ("cut-short", "it fails, perhaps as a loop was cut short"),
        Outcome::OutOfTime => ("out-of-time", "the rehearsal took too long"),
        Outcome::ChangesResults => ("changes-results", "it changes the results"),
    }
}

fn record(proposal: &Proposal) -> Attempt {
    let remedy = |way: &Way| match way {
        Way::With(with) => Some(with.to_string().as_str().into()),
        Way::Edits => Some("fix".into()),
        Way::Flags(_) => None,
    };
    let settings = proposal.changes.iter().flat_map(|it| it.settings());
    Attempt {
        remedies: proposal.changes.iter().filter_map(|it| remedy(&it.way)).collect(),
        flags: settings
            .map(|it| it.words().join(" "))
            .filter(|it| !it.is_empty())
            .map(Name)
            .collect(),
        gpu: proposal.gpu.map_or("", |it| it.name).into(),
        ..Attempt::default()
    }
}

fn peak(attempt: &whyoom_solver::Attempt) -> Option<u64> {
    attempt.seen.as_ref().filter(|it| it.progress != Progress::RanOut).map(|it| it.allocated)
}

/// The facts that the best rehearsal's trace gets.
pub fn records(solver: &Solver) -> Vec<Attempt> {
    let one = |(index, it): (usize, &whyoom_solver::Attempt)| Attempt {
        outcome: it.outcome,
        peak: peak(it),
        is_this_run: index == solver.best(),
        ..record(&it.proposal)
    };
    solver.attempts.iter().enumerate().map(one).collect()
}

/// Such as "with `offload`, `--batch 4` on the T4".
fn changes(attempt: &Attempt) -> String {
    let name = |it: &Text| if &**it == "fix" { "the safe edits".into() } else { code(it) };
    let flags: Vec<&str> = attempt.flags.iter().take(MOST_CHANGES).map(|it| &**it).collect();
    let flags = (!flags.is_empty()).then(|| code(&flags.join(" ")));
    let all: Vec<String> =
        attempt.remedies.iter().take(MOST_CHANGES).map(name).chain(flags).collect();
    let card = if attempt.gpu.is_empty() {
        String::new()
    } else {
        format!(", on the {}", plain(&attempt.gpu))
    };
    if all.is_empty() {
        format!("as it is{card}")
    } else {
        format!("with {}{card}", all.join(", "))
    }
}

const MOST_CHANGES: usize = 16;

/// The start of a line of progress.
pub fn proposal(proposal: &Proposal) -> String {
    changes(&record(proposal))
}

/// Its end. `error` is the last line of a program that failed.
pub fn progress(attempt: &whyoom_solver::Attempt, error: Option<&str>) -> String {
    const LONGEST_ERROR: usize = 200;
    let words = outcome(attempt.outcome).1;
    match (peak(attempt), error) {
        (Some(bytes), _) => format!("{}, {words}", size(bytes)),
        (_, Some(error)) => format!(
            "{words} ({})",
            printable(&error.chars().take(LONGEST_ERROR).collect::<String>())
        ),
        _ => words.into(),
    }
}

pub(super) fn table(attempts: &[Attempt], out: &mut Document) {
    let row = |it: &Attempt| {
        [it.peak.map_or(String::new(), size), outcome(it.outcome).1.into(), changes(it)]
    };
    out.table(["Needs", "Result", "Rehearsed"], attempts.iter().map(row));
}

/// For the report and the page. It is empty unless `whyoom solve` made the run.
pub fn document(digest: &Digest) -> Document {
    let mut out = Document::default();
    if let Some(this) = digest.attempts.iter().find(|it| it.is_this_run) {
        out.heading("What whyoom solve tried");
        out.text(format!("This trace is of the rehearsal {}.", changes(this)));
        table(&digest.attempts, &mut out);
    }
    out
}

pub(crate) fn json(attempts: &[Attempt]) -> Value {
    let one = |it: &Attempt| {
        json!({
            "with": it.remedies, "flags": it.flags, "gpu": Some(&it.gpu).filter(|it| !it.is_empty()),
            "outcome": outcome(it.outcome).0, "peak_allocated": it.peak, "is_this_run": it.is_this_run,
        })
    };
    attempts.iter().map(one).collect()
}
