//! The timeline's horizontal axis, which converts between positions and fractions of its width.

use std::ops::Range;

use whyoom_trace::{Position, Tick};

/// Zooming stops at this many events.
const SHORTEST: f64 = 8.0;

#[derive(Clone)]
pub struct Axis<'a> {
    pub range: Range<Position>,
    /// With ticks the axis is time, and without them, events.
    pub ticks: Option<&'a [Tick]>,
}

/// The y at x = `at`, on the straight lines from the origin through `points`, which rise in both
/// coordinates.
fn interpolate(points: impl Iterator<Item = (u64, u64)>, at: f64) -> f64 {
    let mut before = (0.0, 0.0);
    for (x, y) in points.map(|(x, y)| (x as f64, y as f64)) {
        if x >= at {
            return before.1 + (y - before.1) * (at - before.0) / (x - before.0).max(1e-9);
        }
        before = (x, y);
    }
    before.1
}

impl Axis<'_> {
    /// A position in the axis's unit: milliseconds, or events.
    pub fn value(&self, position: Position) -> f64 {
        let Some(ticks) = self.ticks else { return position as f64 };
        let from = ticks.partition_point(|tick| tick.position < position).saturating_sub(1);
        interpolate(ticks[from..].iter().map(|tick| (tick.position, tick.millis)), position as f64)
    }

    pub fn values(&self) -> Range<f64> {
        self.value(self.range.start)..self.value(self.range.end)
    }

    pub fn fraction(&self, position: Position) -> f64 {
        let values = self.values();
        (self.value(position) - values.start) / (values.end - values.start).max(1e-9)
    }

    pub fn position(&self, fraction: f64) -> Position {
        let values = self.values();
        let value = values.start + fraction.clamp(0.0, 1.0) * (values.end - values.start);
        self.ticks
            .map_or(value, |ticks| {
                interpolate(ticks.iter().map(|tick| (tick.millis, tick.position)), value)
            })
            .round() as Position
    }
}

/// Zooms and pans `range`. It is scaled by `factor` around the point at the fraction `around`,
/// moved by `shift` times its length, and kept inside the run. `None` is the whole run.
pub fn moved(
    range: &Range<Position>,
    factor: f64,
    around: f64,
    shift: f64,
    end: Position,
) -> Option<Range<Position>> {
    let length = (range.end - range.start) as f64;
    let new_length = (length * factor).round().max(SHORTEST);
    let start = range.start as f64 + around * (length - new_length) + shift * length;
    (new_length < end as f64).then(|| {
        let start = start.round().clamp(0.0, end as f64 - new_length) as Position;
        start..start + new_length as Position
    })
}

/// A round step that cuts `span` into at most `most` parts.
pub fn round_step(span: f64, most: f64) -> f64 {
    let least = (span / most).max(1e-9);
    let magnitude = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0, 10.0]
        .into_iter()
        .map(|step| step * magnitude)
        .find(|&step| step >= least)
        .unwrap_or(least)
}

/// A round number of KiB, MiB or GiB that cuts `bytes` into at most five parts.
pub fn size_step(bytes: f64) -> f64 {
    let unit = 1024f64.powf(bytes.log(1024.0).floor());
    (unit * round_step(bytes / unit, 5.0)).max(1.0)
}
