//! A line for each change in a run's status, for a log.

use std::collections::BTreeMap;

use super::status::Status;
use crate::{
    finding::Finding,
    words::{self, code},
};

/// The peak is told again once it has risen by one part in this many.
const MARKED_RISE: u64 = 10;
/// The time that is left is told again once it has changed by this factor.
const MARKED_FACTOR: u64 = 2;

/// Findings come and go as a run moves between training and validation. So one counts as gone only
/// once the run has grown by one part in this many without it.
const ABSENCE: u64 = 3;

/// What has been told of one run.
#[derive(Default)]
pub struct Changes {
    state: &'static str,
    peak: u64,
    /// Each with the step in which it was last found.
    findings: BTreeMap<String, u64>,
    seconds_left: Option<u64>,
}

/// What tells one finding from another while their figures change.
fn title(finding: &Finding) -> String {
    let holder = finding.holder.as_deref().map(|holder| format!(", held by {}", code(holder)));
    finding.heading(false) + &holder.unwrap_or_default()
}

impl Changes {
    /// The lines that are news, each starting with how far the run has come.
    pub fn since_last(&mut self, status: &Status) -> Vec<String> {
        let mut lines = Vec::new();
        if status.state != self.state || status.peak > self.peak + self.peak / MARKED_RISE {
            (self.state, self.peak) = (status.state, status.peak);
            lines.push(format!("{}, {}.", status.state, status.peak_in_words()));
        }
        let findings = &status.report.findings;
        let is_new = |finding: &&Finding| !self.findings.contains_key(&title(finding));
        let new: Vec<&Finding> = findings.iter().filter(is_new).collect();
        self.findings.extend(findings.iter().map(|finding| (title(finding), status.steps)));
        self.findings.retain(|known, seen| {
            let is_settled = !status.is_running || status.steps.abs_diff(*seen) > *seen / ABSENCE;
            let is_gone = is_settled && findings.iter().all(|finding| title(finding) != *known);
            lines.extend(is_gone.then(|| format!("No longer found: {known}.")));
            !is_gone
        });
        for finding in new {
            let line = finding.locations.first().map(|at| format!(", at {}", code(&at.label())));
            let title = format!("{}{}.", title(finding), line.unwrap_or_default());
            lines.push(words::sentences([
                Some(title),
                Some(finding.summary.clone()),
                finding.outlook.clone(),
            ]));
        }
        let is_marked = match (self.seconds_left, status.seconds_left) {
            (Some(old), Some(new)) => old.max(new) / MARKED_FACTOR >= old.min(new).max(1),
            (old, new) => old != new,
        };
        if is_marked {
            self.seconds_left = status.seconds_left;
            lines.extend(status.time_left.clone());
        }
        lines.into_iter().map(|line| format!("{}: {line}", status.progress)).collect()
    }
}
