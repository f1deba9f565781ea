//! The top of a report: what happened, why, and the one thing to do.

use whyoom_rules::{Kind, Severity};
use whyoom_trace::text::printable;

use crate::{
    document::Document,
    finding::Finding,
    report::{Report, Verdict},
    words::{code, count, line, sentences, size},
};

/// The height of a terminal's usual window.
pub const MOST_LINES: usize = 24;

/// The trace's file, for the commands that a report offers.
#[derive(Clone, Copy)]
pub struct TraceFile<'a> {
    /// Quoted for a shell.
    pub name: &'a str,
    /// `whyoom solve` can run its program again.
    pub is_solvable: bool,
}

/// Returns the first screen, and whatever had no room on it.
pub fn write(report: &Report, names_device: bool, file: Option<TraceFile>) -> (Document, Document) {
    let (mut out, mut overflow) = (Document::default(), Document::default());
    let Some(problem) = report.main_problem() else {
        out.heading(&report.headline);
        out.text(&report.happened);
        out.text(&report.explanation);
        out.text(advice_follows(report).unwrap_or_default());
        // A program that caught its error has the verdict, and its finding is only advice.
        if let Some(first) = report.findings.first().filter(|_| report.verdict == Verdict::Problem)
        {
            out.labelled(actions(report, first, file, false).into_iter().take(1));
        }
        return (out, overflow);
    };
    let mut lines = vec![
        ("What happened", sentences([Some(report.happened.clone()), problem.outlook.clone()])),
        ("Why", problem.summary.clone()),
    ];
    lines.extend(problem.locations.first().map(|first| ("Line", line(first))));
    let holder = problem.holder.as_deref().filter(|_| problem.kind != Kind::DoesNotFit);
    lines.extend(holder.map(|holder| ("Held by", code(holder))));
    let screen = |lines: &[(&str, String)]| {
        let mut screen = Document::default();
        screen.heading(problem.heading(names_device));
        screen.labelled(lines.iter().cloned());
        screen
    };
    // An edit that was shown to be safe is the one thing to do. The general words may name another.
    if let Some(patch) = problem.patch() {
        out = screen(&[lines.clone(), actions(report, problem, file, true)].concat());
        out.0.push(patch);
        if out.height() <= MOST_LINES {
            overflow.labelled([("In general", problem.fix.clone())]);
            return (out, overflow);
        }
    }
    lines.extend(actions(report, problem, file, false));
    let mut moved = Vec::new();
    for least_needed in ["Held by", "Then", "Or by hand", "Line", "Why"] {
        let at = lines.iter().position(|line| line.0 == least_needed);
        moved
            .extend(at.filter(|_| screen(&lines).height() > MOST_LINES).map(|at| lines.remove(at)));
    }
    if !moved.is_empty() {
        overflow.labelled(moved.into_iter().rev());
    }
    overflow.0.extend(problem.patch());
    (screen(&lines), overflow)
}

fn advice_follows(report: &Report) -> Option<String> {
    let first = report.findings.first().filter(|_| report.verdict == Verdict::Healthy)?;
    let saves =
        first.notable_saving().map(|bytes| format!(" The first would save about {}.", size(bytes)));
    let advice = count(report.findings.len() as u64, "piece");
    Some(format!(
        "Nothing needs to change. If you want to use less, see {advice} of advice below.{}",
        saves.unwrap_or_default()
    ))
}

/// Where the run does not fit, a trace only estimates, so the command that tries remedies comes first.
fn actions(
    report: &Report,
    problem: &Finding,
    file: Option<TraceFile>,
    shows_edit: bool,
) -> Vec<(&'static str, String)> {
    let command = |words: &str, name: &str| code(&printable(&format!("whyoom {words} {name}")));
    let solve = file.filter(|it| it.is_solvable).map(|it| command("solve", it.name));
    if let Some(solve) = solve.as_ref().filter(|_| problem.follows_plan) {
        return vec![
            (
                "What to do",
                format!(
                    "Run {solve}. It tries remedies on a virtual GPU, and prints a command that fits."
                ),
            ),
            ("Or by hand", format!("{} This has not been tried.", problem.fix)),
        ];
    }
    let apply = file.filter(|_| problem.edit.is_some()).map(|it| command("fix --apply", it.name));
    let what_to_do = match shows_edit {
        true => format!(
            "Make the edit below{}. It leaves the results as they are.",
            apply.map(|it| format!(", or let {it} make it")).unwrap_or_default()
        ),
        false => sentences([
            Some(problem.fix.clone()),
            apply.map(|it| format!("{it} makes an edit for this.")),
        ]),
    };
    let further =
        solve.map(|solve| format!("If it still does not fit, {solve} tries further remedies."));
    let then = sentences([afterwards(report, problem), further]);
    let mut lines = vec![("What to do", what_to_do)];
    lines.extend((!then.is_empty()).then_some(("Then", then)));
    lines
}

/// What the problem's fix saves, and whether other problems remain.
pub(crate) fn afterwards(report: &Report, problem: &Finding) -> Option<String> {
    let saving = |bytes: u64| match problem.whole_peak {
        Some(peak) => format!(
            "That saves about {}, so the peak falls to about {}.",
            size(bytes),
            size(peak.saturating_sub(bytes))
        ),
        None => format!("That saves about {}.", size(bytes)),
    };
    let others =
        report.findings.iter().skip(1).filter(|it| it.severity == Severity::Problem).count();
    let more = (others > 0)
        .then(|| format!("That is not all: see {} below.", count(others as u64, "more problem")));
    Some(sentences([problem.notable_saving().map(saving), more])).filter(|it| !it.is_empty())
}
