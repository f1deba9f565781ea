//! What the three kinds of growth have in common.

use super::{Case, Finding, Forecast, Kind, Severity, holder_then_place, path};
use crate::{
    digest::{DeviceDigest, Growth},
    words::{self, code, count, size},
};

/// Detached tensors are a leak from this share of the usual peak, or at this rate: a rate that looks
/// harmless in a short recording fills a GPU in a day.
const LEAK_SHARE: f64 = 0.1;
const LEAK_BYTES_PER_STEP: u64 = 256 << 10;
const SMALLEST_LEAK: u64 = 128 << 10;
const ALWAYS_A_LEAK: u64 = 64 << 20;
/// Views that keep this many times their size alive are a mistake, bounded or not.
pub const PINNING_RATIO: f64 = 4.0;

/// Bounded growth of data that the program uses is no leak. Graphs and garbage always are.
/// It is measured against the usual step's peak, so that a spike does not hide it.
pub fn is_leak(growth: &Growth, usual_peak: u64, peak_if_ran_out: Option<u64>) -> bool {
    let large = words::ratio(growth.bytes, usual_peak) >= LEAK_SHARE
        || growth.bytes_per_step >= LEAK_BYTES_PER_STEP
        || growth.bytes >= ALWAYS_A_LEAK;
    let large = large && growth.bytes >= SMALLEST_LEAK;
    let bounded = growth.levelled_off || growth.max_length.is_some() || growth.is_read;
    match () {
        () if growth.is_garbage => large,
        () if growth.has_graph => growth.holder.is_some() || large,
        () if growth.pinned_ratio >= PINNING_RATIO => large,
        () => large && (!bounded || peak_if_ran_out.is_some_and(|peak| 2 * growth.bytes >= peak)),
    }
}

impl DeviceDigest {
    pub(crate) fn leaks(&self, growth: &Growth) -> bool {
        let usual_peak = self.usual.as_ref().map_or(self.peak_allocated, |usual| usual.step.peak);
        is_leak(growth, usual_peak, self.oom.as_ref().map(|_| self.peak_allocated))
    }
}

/// Each growth of `kind` that is a leak.
pub fn leaks<'a>(case: &Case<'a>, kind: Kind) -> impl Iterator<Item = &'a Growth> {
    let device = case.device;
    let its_kind = |growth: &Growth| match (growth.is_garbage, growth.has_graph) {
        (true, _) => Kind::ReferenceCycle,
        (_, true) => Kind::GraphRetained,
        _ => Kind::TensorsAccumulated,
    };
    device.growths.iter().filter(move |one| its_kind(one) == kind && device.leaks(one))
}

/// A finding with the figures, lines and evidence of a growth. Its kind adds the words.
pub fn finding(case: &Case, growth: &Growth, kind: Kind, title: &str) -> Finding {
    let mut evidence = Vec::new();
    if growth.bytes > 0 {
        let (first, last) = (words::step(growth.first_step), words::step(growth.last_step));
        evidence.push(format!(
            "From {first} to {last}, {} more stayed alive at each step's start.",
            size(growth.bytes)
        ));
    }
    if growth.has_graph && growth.nodes > 0 {
        evidence.push(format!("It reaches {}.", count(growth.nodes, "autograd node")));
    }
    if growth.resets > 0 {
        evidence.push(format!(
            "It was released {}, and built up again, so it grows no further than this.",
            count(growth.resets, "time")
        ));
    }
    evidence.extend(growth.sites.iter().take(3).filter(|site| site.bytes > growth.bytes / 20).map(
        |site| {
            format!(
                "{} in {} from {}.",
                size(site.bytes),
                count(site.blocks, "block"),
                code(format!("{} {}", site.place.label(), site.shape).trim_end())
            )
        },
    ));
    let forecast = forecast(case, growth);
    evidence.extend(
        forecast.zip(case.capacity).map(|(forecast, capacity)| forecast.describe(capacity)),
    );
    Finding {
        bytes: growth.bytes,
        bytes_per_step: Some(growth.bytes_per_step),
        holder: path(&growth.holder),
        locations: holder_then_place(&growth.holder, growth.sites.first().map(|site| &site.place)),
        saves: Some(growth.bytes.min(case.device.peak_allocated)),
        evidence,
        forecast,
        ..case.finding(kind, Severity::Problem, title)
    }
}

/// `3.00 MiB a step, 300 MiB so far`.
pub fn rate(growth: &Growth) -> String {
    let total = if growth.resets > 0 { "before it is released" } else { "so far" };
    format!("{} a step, {} {total}", size(growth.bytes_per_step), size(growth.bytes))
}

pub fn holder_name(growth: &Growth) -> String {
    growth
        .holder
        .as_ref()
        .map_or("Something that no variable leads to".into(), |holder| code(&holder.path))
}

/// All lasting leaks fill the device together, so each gets the same forecast.
fn forecast(case: &Case, growth: &Growth) -> Option<Forecast> {
    let (digest, device) = (case.digest, case.device);

    let leaks = device.growths.iter().filter(|one| one.lasts() && device.leaks(one));
    let per_step: u64 = leaks.map(|one| one.bytes_per_step).sum();
    if !growth.lasts() || growth.bytes_per_step == 0 || device.oom.is_some() {
        return None;
    }
    // The allocator's padding grows with what it holds.
    let padding = words::ratio(device.peak_reserved, device.peak_allocated).clamp(1.0, 1.1);
    let room = (case.capacity?.saturating_sub(case.outside()) as f64 / padding) as u64;
    let peak_step = device.peak.step.unwrap_or(digest.steps) + 1;
    let more = (room as f64 - device.peak_allocated as f64) / per_step.max(1) as f64;
    let step = (peak_step as f64 + more.ceil()).max(1.0) as u64;
    let epoch = digest.steps_per_epoch.map(|length| (step as f64 / length.max(1.0)).ceil() as u64);
    Some(Forecast { step, epoch })
}
