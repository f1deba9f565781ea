//! The report of one run, or of several ranks of one, in each format.

use whyoom_model::digest::Digest;

use crate::{document::Format, json, ranks, report::Report};

/// Each run comes with its file's name.
pub fn render(runs: &[(&str, &Digest)], capacity: Option<u64>, format: Format) -> String {
    let reports: Vec<Report> =
        runs.iter().map(|(_, digest)| Report::new(digest, capacity)).collect();
    let comparison = ranks::compare(runs, &reports);
    let shown = comparison.as_ref().map_or(0, |comparison| comparison.shown);
    let document = || {
        let mut out =
            comparison.as_ref().map(|comparison| comparison.document.clone()).unwrap_or_default();
        reports[shown].write(runs[shown].1, &mut out);
        out
    };
    format.render(document, || json::report(runs, &reports, comparison.as_ref()))
}

/// Which of several runs [`render`] reports on.
pub fn shown(runs: &[(&str, &Digest)], capacity: Option<u64>) -> usize {
    let reports: Vec<Report> =
        runs.iter().map(|(_, digest)| Report::new(digest, capacity)).collect();
    ranks::compare(runs, &reports).map_or(0, |comparison| comparison.shown)
}
