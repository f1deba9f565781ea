//! Works out what a projection takes for granted.

use whyoom_model::digest::ratio;
use whyoom_trace::Capability;

use crate::{
    baseline::Baseline,
    gpus,
    lever::Lever,
    question::{Assumption, Projection, Question},
};

/// A spread between the scalings' extremes that is worth a second run to settle.
const WIDE: f64 = 1.1;
/// Less is a few scalars, which fill no device.
const SMALLEST_LEAK_PER_STEP: f64 = 4096.0;

/// `spread` is the peak under the least and the most that the scalings allow.
pub fn of(
    baseline: &Baseline,
    question: &Question,
    projection: &Projection,
    spread: (u64, u64),
    idle: &[Lever],
) -> Vec<Assumption> {
    let (digest, device) = (&baseline.run.digest, baseline.digest());
    let mut all: Vec<_> = idle.iter().cloned().map(Assumption::ChangedNothing).collect();
    if baseline.is_lower_bound() {
        all.push(if baseline.plan.is_cut { Assumption::PlanIsCut } else { Assumption::DiedEarly });
    }
    all.extend(baseline.is_completed.then_some(Assumption::StateAdded));
    all.extend(baseline.doubts_length(&question.levers).then_some(Assumption::LengthIsAWidth));
    let is_apart = baseline.plan.blocks.iter().any(|block| baseline.batches.is_set_apart(block));
    all.extend(is_apart.then_some(Assumption::TestBatchStays));
    let unknown = projection.breakdown.unknown;
    all.extend(
        (unknown > projection.peak_allocated / 100).then_some(Assumption::UnknownMemory(unknown)),
    );
    all.push(Assumption::RecordedBatch(projection.recorded_batch_size));
    if !baseline.paired_with.is_empty() {
        all.push(Assumption::ComparedWith(baseline.paired_with.clone()));
    }
    if ratio(spread.1, spread.0) > WIDE {
        let is_odd_prime = |&size: &u64| {
            size > 2 && (2..size).take_while(|by| by * by <= size).all(|by| size % by != 0)
        };
        all.extend((baseline.batch + 1..).find(is_odd_prime).map(Assumption::AmbiguousUntil));
    }
    if digest.axes.length_varies || device.usual.as_ref().is_some_and(|usual| usual.inputs_vary) {
        all.push(Assumption::InputsVary);
    }
    all.extend(baseline.plan.has_trials.then_some(Assumption::TrialsLeftOut));
    all.extend(baseline.plan.model.has_pools.then_some(Assumption::PoolsShare));
    all.extend(growth(baseline, question, projection));
    all.push(match baseline.settings {
        _ if !digest.environment.has(Capability::Shapes) => Assumption::NoShapes,
        Some(_) => Assumption::WorkspacesScale,
        None => Assumption::RecordedOnHost,
    });
    all.extend(
        baseline
            .settings
            .iter()
            .flat_map(|settings| &settings.ignored)
            .cloned()
            .map(Assumption::SettingIgnored),
    );
    let is_assumed = question.gpu.is_some()
        || (baseline.settings.is_none() && projection.outside == gpus::CONTEXT);
    all.extend(projection.capacity.map(|_| match device.outside {
        _ if is_assumed => Assumption::Context(projection.outside),
        _ if projection.capacity == device.allowance => Assumption::Allowance,
        Some(_) => Assumption::OutsideMeasured(projection.outside),
        None => Assumption::OutsideUnmeasured,
    }));
    all.extend(
        question
            .levers
            .iter()
            .filter(|lever| lever.error() > 0.0 && !idle.contains(lever))
            .cloned()
            .map(Assumption::Estimated),
    );
    all
}

fn growth(baseline: &Baseline, question: &Question, projection: &Projection) -> Option<Assumption> {
    let (run, device) = (&baseline.run, baseline.digest());
    let found = whyoom_rules::find(&run.digest, None);
    let unfixed = found
        .iter()
        .filter(|one| one.is_problem() && !question.levers.contains(&Lever::Fix(one.kind())));
    let factor = ratio(projection.batch_size.unwrap_or(1), baseline.batch);
    let per_step = unfixed.filter_map(|one| one.bytes_per_step()).sum::<u64>() as f64 * factor;
    let per_sample = baseline.plan.model.has_loader;
    let steps = run.digest.steps as f64 / if per_sample { factor } else { 1.0 };
    let spare = projection.capacity.map(|capacity| {
        capacity as f64 - projection.outside as f64 - projection.peak_allocated as f64
    });
    (per_step >= SMALLEST_LEAK_PER_STEP).then(|| Assumption::Growth {
        per_sample,
        lasts: device.growths.iter().any(|one| one.lasts() && device.leaks(one)),
        full_at_step: spare.map(|spare| (steps + spare / per_step).max(1.0) as u64),
    })
}
