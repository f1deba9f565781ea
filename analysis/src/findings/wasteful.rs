//! Advice: float64, inputs that require grad, and `empty_cache()` in every step.

use super::{Case, Finding, Kind, MARKED_BYTES, Severity, locations, path};
use crate::{
    digest::Share,
    words::{code, count, size},
};

/// Python's numbers become float64 scalars, so a little is normal.
const NOTABLE_FLOAT64_SHARE: f64 = 0.01;

pub fn find(case: &Case, _: &[Finding]) -> Vec<Finding> {
    [float64(case), inputs_require_grad(case), empty_cache(case)].into_iter().flatten().collect()
}

fn advice(case: &Case, share: &Share, title: &str) -> Finding {
    let found = case.finding(Kind::Wasteful, Severity::Advice, title);
    Finding {
        bytes: share.bytes,
        holder: path(&share.holder).or(found.holder.clone()),
        locations: locations(share.place.innermost()),
        ..found
    }
}

fn float64(case: &Case) -> Option<Finding> {
    let (largest, share) = case.device.float64.as_ref().filter(|(largest, share)| {
        *share >= NOTABLE_FLOAT64_SHARE && largest.bytes >= MARKED_BYTES
    })?;
    Some(Finding {
        summary: format!("{:.0}% of what the forward pass allocates is float64, which takes twice the memory of float32. The largest is {}.", 100.0 * share, code(&largest.shape)),
        fix: "Use float32. NumPy arrays are float64 unless told otherwise, and one such tensor makes every result float64.".into(),
        saves: Some(largest.bytes / 2),
        ..advice(case, largest, "Some tensors are float64")
    })
}

fn inputs_require_grad(case: &Case) -> Option<Finding> {
    let autograd = &case.digest.autograd;
    // A gradient penalty or an attack does want the input's gradient.
    let on_purpose = autograd.calls.iter().any(|call| call.create_graph || !call.accumulates);
    let is_main = std::ptr::eq(case.device, case.digest.devices.first()?);
    let input = autograd
        .inputs_requiring_grad
        .as_ref()
        .filter(|input| is_main && !on_purpose && input.bytes >= MARKED_BYTES)?;
    Some(Finding {
        summary: format!(
            "An input has `requires_grad=True`, so backward computes and stores a gradient of {} for it.",
            size(input.bytes)
        ),
        fix: "Unless you read that gradient, leave `requires_grad` off. Only parameters need it."
            .into(),
        saves: Some(input.bytes),
        ..advice(case, input, "An input requires grad")
    })
}

fn empty_cache(case: &Case) -> Option<Finding> {
    let (place, steps) = case
        .device
        .empty_cache
        .clone()
        .filter(|&(_, steps)| 2 * steps >= case.digest.training_steps.max(2))?;
    Some(Finding {
        summary: format!(
            "`empty_cache()` ran in {}. It frees no tensor and cannot lower the peak, and it makes each step slower.",
            count(steps, "step")
        ),
        fix: "Remove the call.".into(),
        holder: Some(super::CACHE.into()),
        ..advice(case, &Share { place, ..Share::default() }, "The cache is emptied in every step")
    })
}
