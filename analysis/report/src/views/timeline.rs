//! The timeline's first outline, and its readout for the column under the pointer.

use std::cmp::Reverse;

use whyoom_model::digest::{Column, DeviceDigest, Role, Step, Timeline};
use whyoom_trace::{Phase, text::printable};

use crate::words::{self, size};

const SERIES_NAMED: usize = 3;

/// Each step's peak, with no roles. The digest has those, so it needs no replay.
pub fn outline(device: &DeviceDigest) -> Timeline {
    let column = |step: &Step| {
        let mut bytes = vec![0; Role::ALL.len()];
        bytes[Role::Unknown.index()] = step.peak;
        let (start, end, peak_at) = (step.start, step.end, step.peak_at);
        Column { start, end, peak_at, bytes, phase: Phase::Earlier, ..Column::default() }
    };
    let series = Role::ALL.map(|role| words::role(role).into()).into();
    Timeline { series, columns: device.steps.iter().map(column).collect() }
}

/// The column's step, phase and total, and its largest series.
pub fn describe_column(timeline: &Timeline, column: &Column) -> String {
    let step = column.step.map_or(String::new(), |step| format!("{}, ", words::step(step)));
    let needed = column.needed.map_or(String::new(), |bytes| format!(", {} needed", size(bytes)));
    let mut series: Vec<_> =
        timeline.series.iter().zip(&column.bytes).filter(|(_, bytes)| **bytes > 0).collect();
    series.sort_by_key(|&(_, &bytes)| Reverse(bytes));
    series.truncate(SERIES_NAMED);
    let largest = words::list(
        series.iter().map(|(name, bytes)| format!("{} {}", printable(name), size(**bytes))),
    );
    let (phase, total) = (words::phase(column.phase), size(column.total()));
    words::capitalized(&format!("{step}{phase}: {total} allocated{needed}. Largest: {largest}."))
}
