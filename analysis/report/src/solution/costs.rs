//! What an answer costs, measured against the rehearsal of the program as it was.

use serde_json::{Value, json};
use whyoom_solver::{Seen, Work};

use crate::words::size;

/// A smaller share of more arithmetic is not worth a word.
const LEAST_MORE_WORK: f64 = 0.02;
/// Nor are fewer bytes, moved or taken from the host.
const LEAST_BYTES: u64 = 16 << 20;

pub struct Costs {
    /// As a share of the arithmetic before.
    more_work: f64,
    /// The further bytes that are copied between the host and the GPU for each `unit`.
    moved: u64,
    unit: &'static str,
    host: u64,
    host_before: u64,
    host_limit: Option<u64>,
}

/// The work, and how many units it has. The first step of an optimizer has the set-up's work too.
fn work(seen: &Seen) -> (Work, u64, &'static str) {
    let survey = &seen.survey;
    match survey.updates.get(1).or(survey.updates.first()) {
        Some(update) => (update.work, 1, "step of the optimizer"),
        None if survey.pipeline_calls > 0 => {
            (survey.work, survey.pipeline_calls, "call of the pipeline")
        }
        None => (survey.work, survey.work.calls.max(1), "call of a model"),
    }
}

impl Costs {
    pub fn new(before: &Seen, after: &Seen) -> Self {
        let ((old, _, _), (new, units, unit)) = (work(before), work(after));
        let is_comparable = after.program.trains && old.multiplications > 0.0;
        // Without remedies, the weights are copied once, whatever the number of calls.
        let moved_anyway = if after.program.trains {
            old.moved
        } else {
            old.moved.saturating_sub(before.peak.weights)
        };
        let moves_more = new.moved > old.moved + LEAST_BYTES;
        Costs {
            more_work: if is_comparable {
                (new.multiplications / old.multiplications - 1.0).max(0.0)
            } else {
                0.0
            },
            moved: if moves_more { (new.moved - moved_anyway) / units } else { 0 },
            unit,
            host: after.host,
            host_before: before.host,
            host_limit: after.host_limit,
        }
    }

    pub fn sentences(&self) -> Vec<String> {
        let mut all = Vec::new();
        if self.more_work >= LEAST_MORE_WORK {
            all.push(format!("It does {:.0}% more arithmetic.", 100.0 * self.more_work));
        }
        if self.moved > 0 {
            all.push(format!(
                "It moves {} between the host and the GPU for each {}.",
                size(self.moved),
                self.unit
            ));
        }
        if self.moved > 0 || self.host > self.host_before + self.host_before / 4 {
            let limit = self.host_limit.map(|it| format!(", of this machine's {}", size(it)));
            all.push(format!(
                "It takes {} of the host's memory{}.",
                size(self.host),
                limit.unwrap_or_default()
            ));
        }
        all
    }

    pub fn json(&self) -> Value {
        json!({
            "more_arithmetic": self.more_work, "bytes_moved": self.moved, "for_each": self.unit,
            "host_memory": self.host, "host_memory_before": self.host_before, "host_limit": self.host_limit,
        })
    }
}
