//! Several traces of one distributed run: which rank differs.

use whyoom_model::digest::{Digest, ratio};

use crate::{
    document::Document,
    report::{Report, Verdict},
    words::{self, code, size},
};

/// Peaks within this ratio are the same: ranks see different data.
const SAME: f64 = 1.1;

pub struct Comparison {
    pub differing: Option<usize>,
    /// The run whose report follows.
    pub shown: usize,
    pub document: Document,
}

pub fn compare(runs: &[(&str, &Digest)], reports: &[Report]) -> Option<Comparison> {
    if runs.len() < 2 {
        return None;
    }
    let peak =
        |index: usize| runs[index].1.devices.first().map_or(0, |device| device.peak_allocated);
    let has_problem = |index: usize| reports[index].verdict == Verdict::Problem;
    let name = |index: usize| {
        runs[index].1.rank.map_or_else(|| code(runs[index].0), |rank| format!("rank {rank}"))
    };
    let mut order: Vec<usize> = (0..runs.len()).rev().collect();
    order.sort_by_key(|&index| (has_problem(index), peak(index)));
    let (worst, typical) = (*order.last()?, order[(order.len() - 1) / 2]);
    let differs =
        has_problem(worst) != has_problem(typical) || ratio(peak(worst), peak(typical)) > SAME;
    let mut document = Document::default();
    document.heading(if differs {
        format!("{} differs from the others", words::capitalized(&name(worst)))
    } else {
        "The ranks agree".into()
    });
    document.table(
        ["Trace", "Peak", "Verdict"],
        (0..runs.len())
            .map(|index| [name(index), size(peak(index)), reports[index].headline.clone()]),
    );
    document.text(format!("What follows is the report of {}.", name(worst)));
    Some(Comparison { differing: differs.then_some(worst), shown: worst, document })
}
