//! What the three kinds of growth have in common.

use whyoom_model::digest::{Growth, ratio};

use crate::{
    case::Case,
    cause::{Accumulation, Cause},
    finding::{Finding, Forecast, Severity, holder_then_place},
};

/// Reserved memory grows in proportion to allocated memory, and seldom by more than this factor.
const MOST_PADDING: f64 = 1.1;

pub fn leaks<'a>(case: Case<'a>) -> impl Iterator<Item = &'a Growth> {
    case.device.growths.iter().filter(move |growth| case.device.leaks(growth))
}

pub fn finding<'a>(
    case: Case<'a>,
    growth: &'a Growth,
    how: Accumulation,
    severity: Severity,
) -> Finding<'a> {
    let holder = growth.holder.as_ref();
    let left = if how == Accumulation::Graphs { growth.left_after_detach } else { 0 };
    Finding {
        evidence: growth.evidence,
        holder,
        locations: holder_then_place(holder, growth.sites.first().map(|site| &site.place)),
        saves: Some(growth.bytes.saturating_sub(left).min(case.device.peak_allocated)),
        forecast: forecast(case, growth),
        ..Finding::new(case, Cause::Growth(growth, how), severity, growth.bytes)
    }
}

/// When the device would be full. All lasting leaks fill it together, so each gets the same
/// forecast.
pub fn forecast(case: Case, growth: &Growth) -> Option<Forecast> {
    let Case { digest, device, .. } = case;
    if !growth.goes_on() || growth.bytes_per_step == 0 || device.oom.is_some() {
        return None;
    }
    let leaked: u64 = leaks(case).filter(|one| one.lasts()).map(|one| one.bytes_per_step).sum();
    let per_step =
        leaked + if device.leaks(growth) && growth.lasts() { 0 } else { growth.bytes_per_step };
    let padding = ratio(device.peak_reserved, device.peak_allocated).clamp(1.0, MOST_PADDING);
    let spare = (case.room()? as f64 / padding).floor() - device.peak_allocated as f64;
    let peak_step = device.peak.step.unwrap_or(digest.steps) + 1;
    let step = (peak_step as f64 + (spare / per_step as f64).ceil()).max(1.0) as u64;
    growth.reaches_limit_at().is_none_or(|last| step < last).then(|| Forecast::at(digest, step))
}
