//! Completes a run that died before training had all its state.
//!
//! Gradients and the optimizer's state follow from the parameters. The rest of an unfinished forward
//! pass does not, so it counts only towards the top of the range.

use whyoom_model::digest::{Digest, Oom, Role};
use whyoom_semantics::most_state_per_parameter;
use whyoom_trace::{Dtype, Phase};

use crate::{
    traits::Trait,
    workload::{Block, Draft, NEVER, Origin, TICK, Time, product},
};

/// What a loss has at once: the logits, their log-softmax, and the gradients of both.
const COPIES_OF_LOGITS: f64 = 4.0;

/// `is_in_new_step` says that it died in a step unlike the earlier ones. Returns whether it added gradients or the optimizer's state.
pub fn complete(draft: &mut Draft, digest: &Digest, oom: &Oom, is_in_new_step: bool) -> bool {
    let trains = digest.training_steps > 0;
    let (Some(first_step), Some(&Block { born: last, .. })) =
        (draft.steps.first(), draft.blocks.last())
    else {
        return false;
    };
    let (start, end) = (first_step.start + 1, last + 2 * TICK);
    grow_finished_step(draft);
    if (oom.moment.step == Some(0) || is_in_new_step) && oom.moment.phase != Phase::Optimizer {
        add_unseen_layers(draft, trains, oom.moment.phase, end);
    }
    if !trains {
        return false;
    }
    let is_state = |block: &Block| block.role == Role::OptimizerState;
    let backward_end = end_with_backward(draft, end);
    if oom.to_come.is_some() {
        let state = draft
            .blocks
            .iter_mut()
            .filter(|it| is_state(it) || it.origin.phase == Phase::Optimizer);
        state.for_each(|block| block.resize(0.0));
        draft
            .blocks
            .iter_mut()
            .filter(|it| it.role == Role::Gradients)
            .for_each(|it| it.died = it.died.min(backward_end));
        add_state(draft, digest, start, backward_end + TICK);
    } else if oom.moment.step == Some(1) {
        // The second step has the state from its start, and the first stands for a whole second one.
        draft.blocks.iter_mut().filter(|it| is_state(it)).for_each(|block| block.born = start);
    }
    oom.to_come.is_some() || oom.moment.step == Some(1)
}

/// If the last step had larger tensors than the one before it, as with longer inputs, the top of the
/// range grows that one by as much. It has what the last step did not reach, such as backward.
fn grow_finished_step(draft: &mut Draft) {
    let Some(finished) = draft.steps.len().checked_sub(2) else { return };
    let last = finished + 1;
    let is_of = |step, it: &Block| it.origin.step == Some(step) && it.follows_batch();
    let tensors = |step| draft.blocks.iter().filter(move |it| is_of(step, it));
    let trains = |step| tensors(step).any(|it| it.role == Role::Activations);
    if draft.steps[finished].batch != draft.steps[last].batch || trains(finished) != trains(last) {
        return;
    }
    let (mut before, mut after) = (0.0, 0.0);
    for (earlier, later) in tensors(finished).zip(tensors(last)) {
        before += earlier.bytes;
        after += later.bytes;
    }
    if 0.0 < before && before < after {
        let grown =
            draft.blocks.iter_mut().filter(|it| is_of(finished, it) && !it.is(Trait::Leaks));
        grown.for_each(|block| block.unseen = block.bytes * (after / before - 1.0));
    }
}

/// Frees the last step's activations from `start` on, the newest first. Returns when that ends.
fn end_with_backward(draft: &mut Draft, start: Time) -> Time {
    let (last_step, mut now) = (draft.steps.len().checked_sub(1), start);
    for block in
        draft.blocks.iter_mut().rev().filter(|it| it.died == NEVER && it.origin.step == last_step)
    {
        if block.role == Role::Activations && !block.is(Trait::Leaks) {
            now += TICK;
            block.died = now;
            block.origin.traits.insert(Trait::IsFreedByGraph);
        } else if block.role == Role::Temporaries {
            block.died = start;
        }
    }
    now + TICK
}

/// Each trained weight's gradient, the optimizer's state, and what its update needs for a moment.
fn add_state(draft: &mut Draft, digest: &Digest, start: Time, end: Time) {
    let copies = most_state_per_parameter(digest.optimizers.iter().map(|name| &**name));
    let last = draft.steps.len().checked_sub(1);
    for weight in draft.trained_weights().cloned().collect::<Vec<_>>() {
        let made = |role, phase, born, step| Block {
            role,
            born,
            died: NEVER,
            origin: Origin { phase, step, ..Origin::default() },
            ..weight.clone()
        };
        draft.blocks.extend(
            (0..copies).map(|_| made(Role::OptimizerState, Phase::Optimizer, start, Some(0))),
        );
        draft.add(made(Role::Gradients, Phase::Backward, end, last));
        draft.blocks.extend(
            (copies > 1).then(|| made(Role::Temporaries, Phase::Optimizer, end + TICK, last)),
        );
        // The program may keep its gradients through the next forward pass, as accumulation does.
        let kept = made(Role::Gradients, Phase::Backward, start, Some(0));
        draft.add(Block { bytes: 0.0, unseen: weight.bytes, died: end, ..kept });
    }
}

/// The layers that were not reached are taken to keep as much as those that were, and to end in a loss.
fn add_unseen_layers(draft: &mut Draft, trains: bool, phase: Phase, end: Time) {
    let modules = draft.model.modules.max(1);
    let reached = if phase == Phase::Backward {
        modules
    } else {
        draft.model.modules_reached.clamp(1, modules)
    };
    let in_step =
        || draft.blocks.iter().filter(|it| it.follows_batch() && it.origin.step.is_some());
    let Some(largest) = in_step().max_by(|a, b| a.bytes.total_cmp(&b.bytes)).cloned() else {
        return;
    };
    // A model of tokens ends with a score for each, as many as its widest weight has rows at most.
    // Generation, which has a cache, scores only its last token.
    let generates = !trains && draft.blocks.iter().any(|block| block.role == Role::KvCache);
    let embedding = in_step().find(|block| block.is(Trait::Embeds) && !generates);
    let tokens = embedding.and_then(|it| Some(product(it.dims().split_last()?.1)));
    let widest = draft.model.shapes.iter().filter(|dims| dims.len() == 2).map(|dims| dims[0]).max();
    let logits = tokens.zip(widest).map_or(0.0, |(tokens, rows)| tokens * rows as f64 * 4.0);
    for block in draft.blocks.iter_mut().filter(|it| it.died == NEVER && it.is(Trait::InModel)) {
        if block.role == Role::KvCache || (trains && block.role == Role::Activations) {
            block.unseen = block.bytes * (modules as f64 / reached as f64 - 1.0);
        }
    }
    draft.add(Block {
        bytes: 0.0,
        unseen: COPIES_OF_LOGITS * largest.bytes.max(logits),
        dims: None,
        dtype: Dtype::UNKNOWN,
        role: Role::Unknown,
        origin: Origin { step: largest.origin.step, ..Origin::default() },
        ..largest.temporary(end - TICK, end)
    });
}
