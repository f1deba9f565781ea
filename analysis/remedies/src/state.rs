//! Replaces the optimizer's state, for another optimizer or for other trained weights.

use whyoom_model::digest::Role;
use whyoom_projection::{Block, Draft, NEVER, Origin, Time};
use whyoom_trace::Phase;

/// bitsandbytes keeps two bytes for each element, and two float32 scales for each 256 of them, but
/// float32 state for a tensor with fewer elements than this.
const SMALLEST_IN_8_BITS: f64 = 4096.0;
const BYTES_IN_8_BITS: f64 = 2.0 + 8.0 / 256.0;
/// Bounds the workload's size. The updates after these would only repeat them.
const MOST_TEMPORARIES: usize = 1 << 18;

/// When each step's update comes: after its backward pass, and before its gradients are cleared.
/// A step that only adds to its gradients has none.
fn updates(draft: &Draft) -> Vec<(Time, Option<usize>)> {
    let mut ends = vec![0; draft.steps.len()];
    for block in draft.blocks.iter().filter(|it| it.origin.phase == Phase::Backward) {
        let last = if block.role == Role::Gradients || block.died == NEVER {
            block.born
        } else {
            block.died
        };
        let end = block.origin.step.map(|step| &mut ends[step]);
        end.into_iter().for_each(|end| *end = last.min(draft.step_end(block)).max(*end));
    }
    for call in draft.calls.iter().filter(|call| !call.is_forward()) {
        let saved = call
            .inputs
            .iter()
            .map(|it| &draft.blocks[it.block])
            .filter(|it| it.is(whyoom_projection::Trait::IsFreedByGraph));
        let end = call.origin.step.map(|step| &mut ends[step]);
        end.into_iter().for_each(|end| {
            *end = saved.clone().map(|it| it.died).filter(|&it| it != NEVER).fold(*end, Time::max)
        });
    }
    let updates = ends.into_iter().enumerate().filter(|&(_, end)| end > 0);
    updates.map(|(step, end)| (end + 3, Some(step))).collect()
}

/// `optimizer` is a value of `--optimizer`.
pub fn replace(draft: &mut Draft, optimizer: &str) {
    let is_old = |block: &Block| {
        block.origin.phase == Phase::Optimizer || block.role == Role::OptimizerState
    };
    // A run that died early has its state from the start of its first step, which stands for a later one.
    let first_state = draft
        .blocks
        .iter()
        .filter(|it| it.role == Role::OptimizerState && it.origin.step.is_some())
        .map(|it| (it.born, it.origin.step))
        .min();
    draft.blocks.iter_mut().filter(|block| is_old(block)).for_each(|block| block.resize(0.0));
    let (trained, updates): (Vec<Block>, _) =
        (draft.trained_weights().cloned().collect(), updates(draft));
    let largest = trained.iter().map(|weight| weight.bytes).fold(0.0, f64::max);
    for weight in &trained {
        // The parts of its state, and what an update needs for a moment.
        let (state, temporary) = match (optimizer, weight.dims()) {
            ("sgd", _) => (vec![], 0.0),
            ("adam", _) => (vec![weight.bytes; 2], weight.bytes),
            ("adam8bit", _) if weight.elements() < SMALLEST_IN_8_BITS => {
                (vec![8.0 * weight.elements()], 0.0)
            }
            ("adam8bit", _) => (vec![weight.elements() * BYTES_IN_8_BITS / 2.0; 2], 0.0),
            ("adafactor", &[.., rows, columns]) => {
                let factored =
                    weight.bytes / rows.max(1) as f64 + weight.bytes / columns.max(1) as f64;
                (vec![factored], if weight.bytes == largest { largest } else { 0.0 })
            }
            // Momentum, and Adafactor for a vector.
            _ => (vec![weight.bytes], 0.0),
        };
        let made = |role, bytes, (born, step): (Time, _), died| {
            let origin = Origin { phase: Phase::Optimizer, step, ..Origin::default() };
            Block { role, bytes, origin, ..weight.temporary(born, died) }
        };
        if let Some(first) = first_state.into_iter().chain(updates.first().copied()).min() {
            draft
                .blocks
                .extend(state.iter().map(|&bytes| made(Role::OptimizerState, bytes, first, NEVER)));
        }
        let moments =
            updates.iter().take(MOST_TEMPORARIES / trained.len()).filter(|_| temporary > 0.0);
        draft.blocks.extend(moments.map(|&at| made(Role::Temporaries, temporary, at, at.0 + 1)));
    }
}
