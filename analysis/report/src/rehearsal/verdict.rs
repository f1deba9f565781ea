//! Whether a rehearsed program fits, and how far a real GPU's peak may differ.

use whyoom_model::digest::{DeviceDigest, Digest, Role};
use whyoom_rules::Case;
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

/// One sentence on whether it fits. `None` unless the run is a rehearsal.
pub fn verdict(Case { digest, device, .. }: Case) -> Option<String> {
    let (_, capacity) = (range(digest, device)?, device.capacity?);
    let firm_high = device.peak_allocated + error(digest, device);
    let verdict = match &device.oom {
        _ if device.ran_out_before.is_some() => "it does not fit".into(),
        Some(oom) if oom.fatal => "it does not fit".into(),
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
    let which =
        if has_several_gpus(digest) { format!(" as {}", device.device) } else { String::new() };
    Some(format!(
        "Rehearsed on a virtual {} ({}){which}: {verdict}.",
        plain(&device.gpu),
        size(capacity)
    ))
}

fn has_several_gpus(digest: &Digest) -> bool {
    digest.devices.iter().filter(|it| it.is_virtual).count() > 1
}

/// The figures behind the verdict. With several GPUs, each one's verdict comes with them.
pub fn figures(digest: &Digest, device: &DeviceDigest) -> Option<String> {
    let ([low, high], on) = (range(digest, device)?, device.device);
    let expected = format!("expect {} to {} on a real one", size(low), size(high));
    let workspaces = (high > device.peak_allocated + error(digest, device)).then(|| {
        "The top of that range allows for the workspace of a large float32 convolution, which cuDNN takes only if it is free.".into()
    });
    let figures = match (&device.ran_out_before, &device.oom) {
        (Some(first), _) => Some(format!(
            "{} So it was rehearsed again with no limit, and this report is of that run. It allocates {} on {on} ({expected}), and with the gaps between tensors it takes {}.",
            ran_out(first),
            size(device.firm_peak()),
            size(device.peak_reserved)
        )),
        (_, Some(oom)) if oom.fatal => device.demand_without_limit.map(|bytes| {
            format!(
                "Its tensors need {} at most on {on}, as a second rehearsal with no limit showed. The card has room for that, but not beside the gaps that the allocator leaves.",
                size(bytes)
            )
        }),
        _ => Some(format!(
            "It allocates {} at most on {on} ({expected}) and reserves {}, beside up to {} outside PyTorch.",
            size(device.peak_allocated),
            size(device.peak_reserved),
            size(device.outside_at(Position::MAX))
        )),
    };
    let verdict = verdict(Case::new(digest, device, None)).filter(|_| has_several_gpus(digest));
    let workspaces = workspaces.filter(|_| device.oom.is_none());
    Some(words::sentences([verdict, figures, workspaces])).filter(|text| !text.is_empty())
}

pub fn ran_out(first: &RanOut) -> String {
    let when = first.step.map(|index| format!(" in {}", words::step(index)));
    let at = first.line.as_ref().map(|line| format!(" at {}", place(line)));
    format!("It ran out of memory{}{}.", when.unwrap_or_default(), at.unwrap_or_default())
}
