//! Another optimizer.

use whyoom_model::digest::Role;
use whyoom_trace::Phase;

use crate::{
    baseline::Baseline,
    lever::Optimizer,
    plan::{NEVER, Planned, TICK},
};

impl Baseline {
    /// State is a number of copies of the parameters. Adam's update also needs one for a moment.
    pub(super) fn swap_optimizer(&self, blocks: &mut Vec<Planned>, optimizer: Optimizer) {
        let (state, temporary) = match optimizer {
            Optimizer::Sgd => (0, 0),
            Optimizer::Momentum => (1, 0),
            Optimizer::Adam => (2, 1),
        };
        blocks
            .iter_mut()
            .filter(|block| block.phase == Phase::Optimizer || block.role == Role::OptimizerState)
            .for_each(|block| block.bytes = 0.0);
        let mut added = Vec::new();
        let steps = blocks.chunk_by(|a, b| a.step == b.step);
        for (nth, step) in
            steps.filter(|step| step.iter().any(|block| block.role == Role::Gradients)).enumerate()
        {
            let Some(last) = step.iter().rfind(|block| block.phase == Phase::Backward) else {
                continue;
            };
            // After backward has freed what it used, and before the gradients can be cleared.
            let gradients = || {
                step.iter().filter(|block| {
                    block.role == Role::Gradients && self.scalings[block.origin].guess == 0
                })
            };
            let next = step
                .iter()
                .find(|block| block.born > last.born)
                .map_or(self.plan.step_end(last), |block| block.born);
            let born = gradients()
                .map(|block| block.died)
                .filter(|&died| died > last.born + 8 * TICK)
                .min()
                .unwrap_or(NEVER)
                .min(next)
                .min(NEVER - TICK)
                - 2;
            for gradient in gradients().filter(|block| block.died > born) {
                let made = Planned { born, phase: Phase::Optimizer, ..*gradient };
                added.extend((0..if nth == 0 { state } else { 0 }).map(|_| Planned {
                    died: NEVER,
                    role: Role::OptimizerState,
                    ..made
                }));
                added.extend((0..temporary).map(|_| Planned {
                    died: born + 1,
                    role: Role::Temporaries,
                    ..made
                }));
            }
        }
        blocks.extend(added);
    }
}
