//! Steps whose batch is not the usual one: larger ones, an evaluation's own, and a shorter last one.

use std::{cmp::Ordering, ops::Range};

use whyoom_model::{axes::leading_dimension, digest::Role, stages::Stages};
use whyoom_trace::{Phase, Position, Result};

use crate::{
    traits::Trait,
    workload::{Block, Draft},
};

/// The dimensions of a step's first result. Rows may be tokens, so one with more axes says more.
fn first_dims(step: &[Block]) -> Option<&[u64]> {
    let results = step.iter().filter(|block| block.is(Trait::InModel) && !block.is(Trait::Casts));
    let with_axes = |fewest| results.clone().map(Block::dims).find(|dims| dims.len() >= fewest);
    with_axes(3).or_else(|| with_axes(2))
}

/// Sets each step's batch size, by comparing its first result with that of a `usual` step.
pub fn find_batches(draft: &mut Draft, usual: u64, trains: bool) {
    draft.batch = usual;
    draft.steps.iter_mut().for_each(|step| step.batch = usual);
    let steps = draft.blocks.chunk_by(|a, b| a.origin.step == b.origin.step);
    let steps = steps.filter_map(|step| Some((step[0].origin.step?, step, first_dims(step)?)));
    let batch_axis = |dims: &[u64]| dims.iter().position(|&dim| dim == usual);
    let model = steps.clone().find_map(|(.., dims)| Some((dims, batch_axis(dims)?)));
    let Some((model, axis)) = model else { return };
    let steps = steps.filter(|(.., dims)| dims.len() == model.len());
    // A step that died before backward may still have been training.
    let is_training =
        |it: &Block| it.origin.phase == Phase::Backward || it.role == Role::Activations;
    let is_evaluation = |blocks: &[Block]| trains && !blocks.iter().any(is_training);
    let evaluates_usual_batch =
        steps.clone().any(|(_, blocks, dims)| dims[axis] == usual && is_evaluation(blocks));
    for (index, blocks, dims) in steps {
        let is_alike = dims[axis + 1..] == model[axis + 1..] && dims[..axis] == model[..axis];
        let evaluates = is_evaluation(blocks);
        // A smaller batch is a loader's last, unless it evaluates other inputs and never the usual batch.
        let is_own = match dims[axis].cmp(&usual) {
            Ordering::Greater => is_alike || evaluates,
            Ordering::Less => !is_alike && evaluates && !evaluates_usual_batch,
            Ordering::Equal => false,
        };
        if is_own && dims[axis] > 0 {
            (draft.steps[index].batch, draft.steps[index].keeps_batch) = (dims[axis], evaluates);
        }
    }
}

/// The largest batch size above the usual one, other than an evaluation's own.
pub fn larger_batch(draft: &Draft) -> Option<u64> {
    let batches = draft.steps.iter().filter(|step| !step.keeps_batch).map(|step| step.batch);
    batches.max().filter(|&largest| largest > draft.batch)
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
