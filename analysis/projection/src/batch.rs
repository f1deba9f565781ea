//! Steps whose batch is not the usual one: larger ones, and a shorter last one.

use std::ops::Range;

use whyoom_model::{axes::leading_dimension, digest::Role, stages::Stages};
use whyoom_trace::{Phase, Position, Result};

use crate::{
    maker::Trait,
    plan::{Plan, Planned},
};

/// The batch size of each of a plan's steps. A search for the batch size runs ever larger ones, and
/// testing often has its own.
pub struct StepBatches {
    usual: u64,
    /// By step: its size, and whether it evaluates in a run that trains.
    steps: Vec<(u64, bool)>,
}

impl StepBatches {
    pub fn new(plan: &Plan, usual: u64, trains: bool) -> Self {
        let steps = || {
            plan.blocks
                .chunk_by(|a, b| a.step == b.step)
                .filter_map(|step| Some((step[0].step?, step)))
        };
        let first_dims = |step: &[Planned]| {
            let results =
                step.iter().filter(|block| block.is(Trait::InModel) && !block.is(Trait::Casts));
            let dims = results.filter_map(|block| plan.shape(block).dims.as_deref());
            // Rows may be tokens, so a result with more dimensions says more.
            dims.clone()
                .find(|dims| dims.len() > 2)
                .or_else(|| dims.clone().find(|dims| dims.len() > 1))
        };
        let axis_of = |dims: &[u64]| dims.iter().position(|&dim| dim == usual);
        let like = steps()
            .filter_map(|(_, step)| first_dims(step))
            .find_map(|dims| Some((dims, axis_of(dims)?)));
        let mut all = vec![(usual, false); plan.step_starts.len()];
        for (index, step) in steps() {
            let Some((dims, (model, axis))) = first_dims(step).zip(like) else { continue };
            let is_alike = dims.len() == model.len()
                && dims[axis + 1..] == model[axis + 1..]
                && dims[..axis] == model[..axis];
            // A step that died before backward may still have been training.
            let evaluates = trains
                && step
                    .iter()
                    .all(|block| block.phase != Phase::Backward && block.role != Role::Activations);
            if is_alike && dims[axis] > usual {
                all[index] = (dims[axis], evaluates);
            }
        }
        StepBatches { usual, steps: all }
    }

    fn step(&self, block: &Planned) -> (u64, bool) {
        block.step.and_then(|step| self.steps.get(step)).copied().unwrap_or((self.usual, false))
    }

    pub fn of(&self, block: &Planned) -> u64 {
        self.step(block).0
    }

    /// What its size is in proportion to, as the training batch changes.
    pub fn base(&self, block: &Planned) -> u64 {
        if self.is_set_apart(block) { self.usual } else { self.of(block) }
    }

    /// Its step evaluates with a batch size of its own, which need not follow the training one.
    pub fn is_set_apart(&self, block: &Planned) -> bool {
        self.step(block).1
    }

    /// The largest of the steps that are not set apart, leaving out the last if it `died`.
    pub fn largest_that_ran(&self, died: bool) -> Option<u64> {
        let finished = &self.steps[..self.steps.len().saturating_sub(died.into())];
        let failed = self.steps.last().filter(|_| died).map_or(u64::MAX, |step| step.0);
        finished
            .iter()
            .filter(|(size, is_apart)| !is_apart && *size < failed)
            .map(|step| step.0)
            .max()
    }

    pub fn last(&self) -> u64 {
        self.steps.last().filter(|step| !step.1).map_or(self.usual, |step| step.0)
    }
}

/// A step with a smaller batch than the usual one's, and that batch's size.
pub fn short_step(stages: &Stages, batch: u64) -> Result<Option<(Range<Position>, u64)>> {
    let samples = stages.lifetimes.devices.first().map(|device| device.steps.main_samples());
    let steps = samples.and_then(|samples| samples.quantile(0.0).zip(samples.quantile(0.5)));
    let Some((lowest, usual)) = steps.filter(|(lowest, usual)| lowest.rise() != usual.rise())
    else {
        return Ok(None);
    };
    let size = leading_dimension(stages, &lowest)?
        .zip(leading_dimension(stages, &usual)?)
        .and_then(|(short, full)| {
            let scaled = short.checked_mul(batch)?;
            (0 < short && short < full && scaled % full == 0).then(|| scaled / full)
        });
    Ok(size.map(|size| (lowest.start..lowest.end, size)))
}
