//! The usual step, and how the one that rose highest differs from it.

use std::{cmp::Reverse, collections::BTreeMap};

use whyoom_semantics::Activity;
use whyoom_trace::{Device, Phase, Result, Shape, SiteId, records};

use crate::{
    breakdown::Role,
    group::Group,
    ledger::{self, Change},
    lifetimes::{DeviceLife, Step},
    live_set::{Alive, LiveSet, Moment},
    stages::Stages,
    steps::StepKind,
};

const MOST_INPUTS: usize = 3;
const MOST_CHANGES: usize = 4;
/// A step is unusual if it rises this many times as far as the higher usual ones.
const UNUSUAL_RISE: f64 = 1.3;
/// With fewer steps than this, none can be called unusual.
const FEWEST_STEPS: u64 = 5;
/// The step at this quantile of rises stands for the higher usual ones.
const HIGH_QUANTILE: f64 = 0.8;
/// The inputs of the step at this quantile, and of the highest, show whether inputs vary.
const LOW_QUANTILE: f64 = 0.2;

records! {
    /// The median step by rise, among those that train if any do.
    pub struct Usual {
        pub step: Step,
        /// Four steps in five rise no further than this above their start.
        pub high_rise: u64,
        pub inputs: Vec<Shape>,
        pub inputs_vary: bool,
    }

    /// The step that is furthest above what a usual step would have needed.
    pub struct Unusual {
        pub step: Step,
        pub moment: Moment,
        pub inputs: Vec<Shape>,
        /// Roughly how many steps are nearly as high.
        pub like_it: u64,
        /// The sites whose largest block exceeds the usual step's by the most.
        pub changes: Vec<SiteChange>,
        /// The largest excess is in a model that the usual step does not call.
        pub is_other_model: bool,
    }

    /// One site's largest block in the unusual step, and in the usual one.
    pub struct SiteChange {
        pub now: Group,
        pub usually: Group,
    }
}

impl Usual {
    /// The peak that `step` would have had as one of the higher usual steps. It is never below the
    /// usual peak: a step that starts low, as the first does with no gradients yet, rises further
    /// only to reach the same height.
    pub fn expected_peak(&self, step: &Step) -> u64 {
        (step.at_start + self.high_rise).max(self.step.peak)
    }
}

/// Whether a step decodes, or is the prefill just before a series of decoding steps. `decoding` has
/// the first and last index of each such series.
pub(super) fn inference_kind(step: u64, decoding: &[(u64, u64)]) -> Option<StepKind> {
    let &(first, _) = decoding.get(decoding.partition_point(|&(_, last)| last < step))?;
    (first <= step + 1).then_some(if first <= step { StepKind::Decode } else { StepKind::Prefill })
}

pub(super) fn usual(stages: &Stages, life: &DeviceLife) -> Result<Option<Usual>> {
    let samples = life.steps.main_samples();
    let (Some(step), Some(high)) = (samples.quantile(0.5), samples.quantile(HIGH_QUANTILE)) else {
        return Ok(None);
    };
    let inputs = inputs(stages, life.device, &step)?;
    let others = [samples.quantile(LOW_QUANTILE), samples.quantile(1.0)].into_iter().flatten();
    let others = others
        .filter(|other| other.rise() != step.rise())
        .map(|other| self::inputs(stages, life.device, &other));
    let inputs_vary = others
        .collect::<Result<Vec<_>>>()?
        .iter()
        .any(|other| *other != inputs && !other.is_empty());
    Ok(Some(Usual { step, high_rise: high.rise(), inputs, inputs_vary }))
}

pub(super) fn unusual(
    stages: &Stages,
    life: &DeviceLife,
    usual: &Usual,
    decoding: &[(u64, u64)],
) -> Result<Option<Unusual>> {
    let steps = &life.steps;
    // A step that ran out of memory counts with the request that failed.
    let failed = life
        .failures
        .listed
        .last()
        .zip(steps.last)
        .filter(|(failure, last)| failure.position > last.start);
    let failed = failed.map(|(failure, last)| Step {
        peak: last.peak.max(failure.allocated + failure.requested),
        ..last
    });
    let excess = |step: &Step| step.peak.saturating_sub(usual.expected_peak(step));
    let candidates = [steps.highest, failed, steps.steepest].into_iter().flatten();
    let Some(mut step) = candidates.filter(|step| excess(step) > 0).max_by_key(excess) else {
        return Ok(None);
    };
    if steps.main_samples().seen < FEWEST_STEPS
        || (step.rise() as f64) < UNUSUAL_RISE * usual.high_rise as f64
    {
        return Ok(None);
    }
    step.kind = inference_kind(step.index, decoding).unwrap_or(step.kind);
    let (now, before) = (
        largest_blocks(stages, life.device, &step)?,
        largest_blocks(stages, life.device, &usual.step)?,
    );
    // Backward only repeats the shapes that the forward pass chose.
    let forward = now.iter().filter(|(site, _)| stages.sites[**site].phase != Phase::Backward);
    let changes = forward.map(|(site, alive)| SiteChange {
        now: alive.group(stages),
        usually: before.get(site).map(|alive| alive.group(stages)).unwrap_or_default(),
    });
    let mut changes: Vec<_> =
        changes.filter(|change| change.now.bytes > change.usually.bytes).collect();
    changes.sort_by_key(|change| Reverse(change.now.bytes - change.usually.bytes));
    changes.truncate(MOST_CHANGES);
    let model = |site: SiteId| stages.modules.tree.model_of(stages.modules.of_site(site));
    let excess = |(site, alive): &(&SiteId, &Alive)| {
        alive.block.size.saturating_sub(before.get(site).map_or(0, |it| it.block.size))
    };
    let main_model = now.iter().max_by_key(excess).and_then(|(&site, _)| model(site));
    let halfway = (step.rise() + usual.high_rise) / 2;
    let like_it = steps.samples.iter().map(|samples| {
        let is_like_it = |other: &&Step| other.index != step.index && other.rise() >= halfway;
        let high = samples.steps.iter().filter(is_like_it).count() as u64;
        high * samples.seen / samples.steps.len().max(1) as u64
    });
    Ok(Some(Unusual {
        step,
        moment: LiveSet::at(stages, life.device, step.peak_at)?.moment(),
        inputs: inputs(stages, life.device, &step)?,
        like_it: 1 + like_it.sum::<u64>(),
        changes,
        is_other_model: main_model.is_some()
            && before.keys().all(|&site| model(site) != main_model),
    }))
}

/// The largest block that each site makes in a step.
fn largest_blocks<'a>(
    stages: &Stages,
    device: Device,
    step: &Step,
) -> Result<BTreeMap<SiteId, Alive<'a>>> {
    let mut largest: BTreeMap<SiteId, Alive> = BTreeMap::new();
    ledger::replay(&stages.catalog.trace, step.start..step.end, |_, change, ledger| {
        if let Change::Alloc { block, .. } = change
            && ledger.device(&block) == device
            && largest.get(&block.site).is_none_or(|known| known.block.size < block.size)
        {
            largest.insert(block.site, Alive::young(stages, block));
        }
    })?;
    Ok(largest)
}

/// The shapes of a step's inputs: the model's own, then the largest.
fn inputs(stages: &Stages, device: Device, step: &Step) -> Result<Vec<Shape>> {
    let is_input = |alive: &Alive| {
        alive.role == Role::Inputs
            && !stages.sites[alive.block.site].context.is_under(Activity::Samples)
    };
    let blocks = largest_blocks(stages, device, step)?.into_values().filter(is_input);
    let shapes = blocks.filter_map(|Alive { block, .. }| {
        let shape = stages.catalog.tables().shape(block.shape);
        let dims =
            unflattened(stages, block.site, shape.dims.as_ref().filter(|dims| !dims.is_empty())?);
        let is_the_models = stages.catalog.input_dims().any(|input| *input == dims);
        Some((
            (Reverse((is_the_models, block.size)), shape.dtype.0, dims.clone()),
            Shape { dims: Some(dims), ..*shape },
        ))
    });
    Ok(shapes.collect::<BTreeMap<_, _>>().into_values().take(MOST_INPUTS).collect())
}

/// Restores a batch's dimensions. `torch.stack` allocates its result with the first two as one, so
/// a block of `[24, 32, 32]` becomes `[8, 3, 32, 32]` if a model's input has 3 channels.
fn unflattened(stages: &Stages, site: SiteId, dims: &[u64]) -> Vec<u64> {
    let split = |input: &Vec<u64>| match (&input[..], dims) {
        (&[batch, second, ref rest @ ..], &[both, ref ours @ ..])
            if rest.len() == ours.len() && both > batch =>
        {
            let by = |part: u64| both.checked_div(part).filter(|_| both % part == 0);
            let pair = by(second).map(|batch| [batch, second]).filter(|pair| pair[0] <= batch);
            Some([&pair.or(by(batch).map(|second| [batch, second]))?, ours].concat())
        }
        _ => None,
    };
    let mut stacked = stages.catalog.input_dims().filter(|_| stages.sites[site].operator.stacks);
    stacked.find_map(split).unwrap_or_else(|| dims.to_vec())
}
