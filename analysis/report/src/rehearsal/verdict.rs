//! Whether a rehearsed program fits, and how far a real GPU's peak may differ.

use whyoom_model::digest::{DeviceDigest, Digest, Role};
use whyoom_trace::{Position, RanOut, RemarkKind};

use super::{reach, remarks::place};
use crate::words::{self, list, plain, size};

/// The error allowed for in every rehearsed peak. Most peaks that others have published from real
/// GPUs are matched to within this; docs/benchmarks.md lists them.
const BASE_ERROR: f64 = 0.05;
/// The further error if a made-up value decided a shape, as a share of the memory that is no model
/// state. Such a shape may be off by half.
const SHAPE_ERROR: f64 = 0.5;
/// The same if a made-up value decided a branch. A branch usually skips or adds little.
const BRANCH_ERROR: f64 = 0.1;

/// How far the peak may be off either way, in bytes.
fn error(digest: &Digest, device: &DeviceDigest) -> u64 {
    let is_state = |role| matches!(role, Role::Parameters | Role::OptimizerState | Role::Gradients);
    let parts = device.peak.breakdown.parts().into_iter();
    let state: u64 = parts.filter(|&(role, _)| is_state(role)).map(|(_, bytes)| bytes).sum();
    let further_errors = [(RemarkKind::Shape, SHAPE_ERROR), (RemarkKind::Branch, BRANCH_ERROR)];
    let further_errors = further_errors.iter().filter(|(kind, _)| digest.has_remark(*kind));
    let further_error: f64 = further_errors.map(|(_, part)| part).sum();
    let peak = device.peak_allocated;
    (BASE_ERROR * peak as f64 + further_error * peak.saturating_sub(state) as f64) as u64
}

fn room(device: &DeviceDigest) -> Option<u64> {
    Some(device.capacity?.saturating_sub(device.outside_at(Position::MAX)))
}

/// The range in which a real GPU's peak of allocated memory is expected. `None` unless the run is a
/// rehearsal.
///
/// cuDNN does without a workspace that does not fit, so one raises the top only as far as the room.
pub fn range(digest: &Digest, device: &DeviceDigest) -> Option<[u64; 2]> {
    let (peak, error) = (device.peak_allocated, error(digest, device));
    let with_workspaces = device.peak_with_workspaces.min(room(device)).unwrap_or(0);
    let is_rehearsed = device.is_virtual && digest.has_remark(RemarkKind::Began);
    is_rehearsed.then_some([peak - error, (peak + error).max(with_workspaces)])
}

pub fn sentences(digest: &Digest, device: &DeviceDigest) -> Option<String> {
    let ([low, high], capacity) = (range(digest, device)?, device.capacity?);
    let opening = format!("Rehearsed on a virtual {} ({})", plain(&device.gpu), size(capacity));
    let expected = format!("expect {} to {} on a real one", size(low), size(high));
    if let Some(first) = &device.ran_out_before {
        let needs = needs(digest, device, first, &expected)?;
        return Some(format!("{opening}: it does not fit. {needs}"));
    }
    let firm_high = device.peak_allocated + error(digest, device);
    let verdict = match &device.oom {
        Some(oom) if oom.fatal => {
            let demand = device.demand_without_limit.map(|bytes| {
                format!(
                    " Its tensors need {} at most, as a second rehearsal with no limit showed. The card has room for that, but not beside the gaps that the allocator leaves.",
                    size(bytes)
                )
            });
            return Some(format!("{opening}: it does not fit.{}", demand.unwrap_or_default()));
        }
        Some(_) => "it ran out of memory, and went on".into(),
        // Only a trace of several GPUs gets here: the limit was lifted when another one ran out.
        None if device.peak_allocated > room(device)? => "it does not fit".into(),
        None if digest.has_failed() => {
            "it failed for another reason, so whether it fits is unknown".into()
        }
        None if firm_high > room(device)? => "it only just fits, and a real one may run out".into(),
        None if reach::is_whole(digest) => "it fits".into(),
        None => match reach::activities(digest) {
            none if none.is_empty() => "it fits as far as it got".into(),
            some => {
                let some = list(some.into_iter().map(String::from));
                format!("it fits as far as it got, which was {some}")
            }
        },
    };
    let workspaces = match high > firm_high {
        true => {
            " The top of that range allows for the workspace of a large float32 convolution, which cuDNN takes only if it is free."
        }
        false => "",
    };
    Some(format!(
        "{opening}: {verdict}. It allocates {} at most ({expected}) and reserves {}, beside {} outside PyTorch.{workspaces}",
        size(device.peak_allocated),
        size(device.peak_reserved),
        size(device.outside_at(Position::MAX))
    ))
}

/// For the second rehearsal of a program that ran out in the `first`.
fn needs(digest: &Digest, device: &DeviceDigest, first: &RanOut, expected: &str) -> Option<String> {
    let needed = match digest.whole_demand(device) {
        Some(bytes) => format!("{} ({expected})", size(bytes)),
        None => format!("at least {}", size(device.firm_peak())),
    };
    Some(format!(
        "It needs {needed}, and the card has {} for PyTorch. The peak is {}. With the allocator's gaps, it takes {}. {} So it was rehearsed again with no limit, and this report is of that run.",
        size(room(device)?),
        words::when(digest, &device.peak),
        size(device.peak_reserved),
        ran_out(first)
    ))
}

pub fn ran_out(first: &RanOut) -> String {
    let when = first.step.map(|index| format!(" in {}", words::step(index)));
    let at = first.line.as_ref().map(|line| format!(" at {}", place(line)));
    format!("It ran out of memory{}{}.", when.unwrap_or_default(), at.unwrap_or_default())
}
