//! The report of one run, or of several ranks of one, in each format.

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use whyoom_model::{digest::Digest, run::Run};
use whyoom_projection::Baseline;
use whyoom_remedies::{Advisor, Plan};
use whyoom_rules::Case;

use crate::{
    document::{Document, Format},
    first_screen::TraceFile,
    json, layout,
    names::Names,
    plan, ranks,
    report::Report,
    solution,
};

/// What would fit, for a run that does not.
pub fn find_plan(run: &Rc<Run>, capacity: Option<u64>) -> Option<Plan> {
    let device = run.digest.devices.first()?;
    Case::new(&run.digest, device, capacity).falls_short().then_some(())?;
    Advisor::new(Baseline::new(&[(run.clone(), None)], None).ok()?).plan(None, capacity)
}

/// Each run comes with its file's name. `plan_of` gets the index of the one that is reported on.
pub fn render(
    runs: &[(&str, &Digest)],
    capacity: Option<u64>,
    format: Format,
    file: Option<TraceFile>,
    plan_of: impl FnOnce(usize) -> Option<Plan>,
) -> String {
    let mut reports: Vec<Report> =
        runs.iter().map(|(_, digest)| Report::new(digest, capacity)).collect();
    let comparison = ranks::compare(runs, &reports);
    let shown = comparison.as_ref().map_or(0, |comparison| comparison.shown);
    reports[shown].add_plan(runs[shown].1, plan_of(shown));
    let ranks = comparison.as_ref().map(|comparison| &comparison.document);
    if let Some(comparison) = comparison.as_ref().filter(|_| format != Format::Json) {
        reports[shown].happened =
            format!("{} {}", comparison.opening, reports[shown].happened).trim().into();
    }
    let (digest, plan) = (runs[shown].1, &reports[shown].plan);
    let document = || layout::document(&reports[shown], digest, ranks, file);
    format.render(document, || {
        let mut all = json::report(runs, &reports, comparison.as_ref());
        all["plan"] = plan.as_ref().map(|plan| plan::json(digest, plan)).into();
        all["with"] = solution::applied_json(digest);
        all["attempts"] = solution::attempts_json(&digest.attempts);
        all
    })
}

/// All the runs that the page has open.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// One for each run. Backticks mark a file's name.
    pub names: Vec<String>,
    /// The indexes of the runs, by job and rank.
    pub order: Vec<usize>,
    /// The index of the run that [`render`] reports on.
    pub worst: usize,
    /// Empty for one run.
    pub table: Document,
}

pub fn side_by_side(runs: &[(&str, &Digest)]) -> Job {
    let reports: Vec<Report> = runs.iter().map(|(_, digest)| Report::new(digest, None)).collect();
    let names = Names::new(runs);
    let names = (0..runs.len()).map(|index| names.of(&[index])).collect();
    match ranks::compare(runs, &reports) {
        Some(it) => Job { names, order: it.order, worst: it.shown, table: it.document },
        None => Job { names, order: (0..runs.len()).collect(), ..Job::default() },
    }
}
