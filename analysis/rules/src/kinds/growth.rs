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
    let others = leaks(case).filter(|one| one.lasts() && !std::ptr::eq(*one, growth));
    let all: Vec<&Growth> = others.chain([growth]).collect();
    // A peak or an OOM from before the growth, as of a search for the batch size, will not come again.
    let began = Some(all.iter().map(|one| one.first_step).min()?);
    let has_filled = device.oom.as_ref().is_some_and(|oom| oom.is_last || oom.moment.step > began);
    if !growth.goes_on() || growth.bytes_per_step == 0 || has_filled {
        return None;
    }
    let since = device.steps.iter().filter(|step| Some(step.index) > began);
    let (peak, peak_step) = match since.max_by_key(|step| step.peak) {
        Some(step) if device.peak.step <= began => (step.peak, step.index + step.count),
        _ => (device.peak_allocated, device.peak.step.unwrap_or(digest.steps) + 1),
    };
    // While a tensor is joined into a larger one, both are alive.
    let rise = |one: &&Growth| one.bytes_per_step * if one.concatenates { 2 } else { 1 };
    let per_step: u64 = all.iter().map(rise).sum();
    let padding = ratio(device.peak_reserved, device.peak_allocated).clamp(1.0, MOST_PADDING);
    let spare = (case.room()? as f64 / padding).floor() - peak as f64;
    let step = (peak_step as f64 + (spare / per_step as f64).ceil()).max(1.0) as u64;
    growth.reaches_limit_at().is_none_or(|last| step < last).then(|| Forecast::at(digest, step))
}
