//! Works out what a projection takes for granted.

use whyoom_model::digest::ratio;
use whyoom_trace::Capability;

use crate::{
    answers::{Assumption, Projection},
    baseline::Baseline,
    traits::Trait,
    workload::Workload,
};

/// A ratio between the ends of the range that is worth a second run to settle.
const WIDE: f64 = 1.1;
/// Less is a few scalars, which fill no device.
const SMALLEST_LEAK_PER_STEP: f64 = 4096.0;

/// `spread` is the ratio between the peaks under the most and the least that the scalings allow.
pub fn of(
    baseline: &Baseline,
    workload: &Workload,
    projection: &Projection,
    spread: f64,
) -> Vec<Assumption> {
    use Assumption::*;
    let (digest, device) = (&baseline.run.digest, baseline.device());
    let unknown = projection.breakdown.unknown;
    // A prime batch size is a factor of few fixed dimensions.
    let is_odd_prime = |&size: &u64| {
        size > 2 && (2..size).take_while(|by| by * by <= size).all(|by| size % by != 0)
    };
    let is_ambiguous =
        spread > WIDE && projection.batch_size != baseline.batch && !baseline.is_lower_bound();
    let inputs_vary = device.usual.as_ref().is_some_and(|usual| usual.inputs_vary);
    let known = [
        baseline.why_lower_bound(),
        baseline.has_added_state.then_some(StateAdded),
        workload.steps.iter().any(|step| step.keeps_batch).then_some(TestBatchStays),
        (unknown > projection.peak_allocated / 100).then_some(UnknownMemory(unknown)),
        Some(RecordedBatch(baseline.batch)),
        (!baseline.compared_with.is_empty()).then(|| ComparedWith(baseline.compared_with.clone())),
        is_ambiguous
            .then(|| (workload.batch.min(1 << 32) + 1..).find(is_odd_prime))
            .flatten()
            .map(AmbiguousUntil),
        (digest.axes.length_varies || inputs_vary).then_some(InputsVary),
        baseline.extent.lacks_trials.then_some(TrialsLeftOut),
        workload.model.has_pools.then_some(PoolsShare),
        growth(baseline, workload, projection),
        match workload.allocator {
            _ if !digest.environment.has(Capability::Shapes) => Some(NoShapes),
            Some(_) => {
                workload.blocks.iter().any(|it| it.is(Trait::Convolves)).then_some(WorkspacesScale)
            }
            None => device.device.is_host().then_some(RecordedOnHost),
        },
        (workload.allocator.is_none() && !device.device.is_host()).then_some(AllocatorNotModelled),
        projection.room.map(|room| match device.outside {
            _ if room.is_assumed => Context(room.outside),
            _ if Some(room.capacity) == device.allowance => Allowance,
            Some(_) => OutsideMeasured(room.outside),
            None => OutsideUnmeasured,
        }),
    ];
    let ignored = workload.allocator.iter().flat_map(|settings| settings.ignored.clone());
    known.into_iter().flatten().chain(ignored.map(SettingIgnored)).collect()
}

/// Of the leaks that the workload still has.
fn growth(baseline: &Baseline, workload: &Workload, projection: &Projection) -> Option<Assumption> {
    let (digest, device) = (&baseline.run.digest, baseline.device());
    let mut found = whyoom_rules::find(digest, None);
    found.retain(|one| {
        let leak = Trait::of_leak(one.kind());
        one.is_problem() && workload.blocks.iter().any(|it| it.is(leak) && workload.is_leaked(it))
    });
    let factor = ratio(projection.batch_size.unwrap_or(1), workload.batch);
    let per_step = found.iter().filter_map(|one| one.bytes_per_step()).sum::<u64>() as f64 * factor;
    let per_sample = workload.model.has_loader;
    let steps = digest.steps as f64 / if per_sample { factor } else { 1.0 };
    let spare =
        projection.room.map(|room| room.for_pytorch() as f64 - projection.peak_allocated as f64);
    (per_step >= SMALLEST_LEAK_PER_STEP).then(|| Assumption::Growth {
        per_sample,
        lasts: device.growths.iter().any(|one| one.lasts() && device.leaks(one)),
        full_at_step: spare.map(|spare| (steps + spare / per_step).max(1.0) as u64),
    })
}
