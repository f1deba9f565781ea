//! Another optimizer, and gradients that are accumulated over several steps.

use whyoom_model::digest::Role;
use whyoom_trace::Phase;

use crate::{
    baseline::Baseline,
    lever::Optimizer,
    maker::Trait,
    plan::{NEVER, Planned, Time},
};

/// bitsandbytes keeps two bytes for each element, and two float32 scales for each 256 of them, but
/// float32 state for a tensor with fewer elements than this.
const SMALLEST_IN_8_BITS: f64 = 4096.0;
const BYTES_IN_8_BITS: f64 = 2.0 + 8.0 / 256.0;

impl Baseline {
    /// When each of the optimizer's steps comes, and the step of the plan that it is in.
    fn updates(&self, blocks: &[Planned]) -> Vec<(Time, Option<usize>)> {
        let mut gradients: Vec<&Planned> = blocks
            .iter()
            .filter(|block| block.role == Role::Gradients && !self.grows_with_batch(block))
            .collect();
        let backward_ends = |step: &[Planned]| {
            let last = *step.iter().rfind(|block| block.phase == Phase::Backward)?;
            Some((
                last,
                step.iter()
                    .find(|block| block.born > last.born)
                    .map_or(self.plan.step_end(&last), |next| next.born),
            ))
        };
        let mut updates = Vec::new();
        for (last, next) in blocks.chunk_by(|a, b| a.step == b.step).filter_map(backward_ends) {
            // After backward has freed what it used, and before the gradients can be cleared.
            gradients.retain(|block| block.died > last.born);
            let cleared = gradients
                .iter()
                .filter(|block| block.born <= last.born)
                .map(|block| block.died)
                .min();
            updates
                .extend(cleared.map(|cleared| (cleared.min(next).min(NEVER - 2) - 2, last.step)));
        }
        updates
    }

    pub(super) fn swap_optimizer(&self, blocks: &mut Vec<Planned>, optimizer: Optimizer) {
        blocks
            .retain(|block| block.phase != Phase::Optimizer && block.role != Role::OptimizerState);
        let trained: Vec<Planned> =
            self.weights(blocks).filter(|weight| !weight.is(Trait::IsFrozen)).copied().collect();
        let largest = trained.iter().map(|weight| weight.bytes).fold(0.0, f64::max);
        let updates = self.updates(blocks);
        // A run that died has no second step, and its first stands for that.
        let first = updates.first().map(|&(born, step)| {
            if self.is_completed { (self.plan.step_starts[0] + 1, Some(0)) } else { (born, step) }
        });
        for weight in trained {
            let elements = weight.bytes / self.dtype(&weight).bytes().unwrap_or(4) as f64;
            // The parts of its state, and what an update needs for a moment.
            let (state, temporary) = match (optimizer, self.dims(&weight)) {
                (Optimizer::Sgd, _) => (vec![], 0.0),
                (Optimizer::Momentum, _) => (vec![weight.bytes], 0.0),
                (Optimizer::Adam, _) => (vec![weight.bytes; 2], weight.bytes),
                (Optimizer::Adam8bit, _) if elements < SMALLEST_IN_8_BITS => {
                    (vec![8.0 * elements], 0.0)
                }
                (Optimizer::Adam8bit, _) => (vec![elements * BYTES_IN_8_BITS / 2.0; 2], 0.0),
                (Optimizer::Adafactor, &[.., rows, columns]) => {
                    let factored =
                        weight.bytes / rows.max(1) as f64 + weight.bytes / columns.max(1) as f64;
                    (vec![factored], if weight.bytes == largest { largest } else { 0.0 })
                }
                (Optimizer::Adafactor, _) => (vec![weight.bytes], 0.0),
            };
            let made = Planned { phase: Phase::Optimizer, ..weight };
            if let Some((born, step)) = first {
                blocks.extend(state.iter().map(|&bytes| Planned {
                    role: Role::OptimizerState,
                    bytes,
                    born,
                    died: NEVER,
                    step,
                    ..made
                }));
            }
            for &(born, step) in updates.iter().filter(|_| temporary > 0.0) {
                blocks.push(Planned {
                    role: Role::Temporaries,
                    bytes: temporary,
                    born,
                    died: born + 1,
                    step,
                    ..made
                });
            }
        }
    }

    /// The gradients are there through every forward pass, and new ones are added to them at once.
    pub(super) fn accumulate(&self, blocks: &mut Vec<Planned>) {
        let Some(&start) = self.plan.step_starts.first() else { return };
        let trained = self.weights(blocks).filter(|weight| !weight.is(Trait::IsFrozen));
        let sums: Vec<Planned> = trained
            .map(|weight| Planned {
                role: Role::Gradients,
                born: start + 1,
                died: NEVER,
                step: Some(0),
                ..*weight
            })
            .collect();
        let is_gradient =
            |block: &&mut Planned| block.role == Role::Gradients && !self.grows_with_batch(block);
        blocks.iter_mut().filter(is_gradient).for_each(|block| block.died = block.born);
        blocks.extend(sums);
    }
}
