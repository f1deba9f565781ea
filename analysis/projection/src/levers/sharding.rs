//! ZeRO's three stages over several GPUs. The third is FSDP, with each numbered layer as a unit.

use whyoom_model::digest::Role;
use whyoom_trace::Phase;

use crate::{baseline::Baseline, plan::Planned};

impl Baseline {
    /// How many ranks the recorded weights are sharded over.
    pub(crate) fn shards(&self) -> u64 {
        let world = self.run.digest.membership.as_ref().and_then(|place| place.world_size);
        world.filter(|_| self.digest().peak.parameters.sharded > 0).map_or(1, u64::from).max(1)
    }

    pub(super) fn shard(&self, blocks: &mut Vec<Planned>, gpus: u64, stage: u8) {
        let (was_sharded, model) = (self.shards() > 1, &self.plan.model);
        let is_gradient =
            |block: &Planned| block.role == Role::Gradients && !self.grows_with_batch(block);
        let Some(&weight) = self.weights(blocks).next() else { return };
        let all: f64 = self.weights(blocks).map(|weight| weight.bytes).sum();
        let trained = blocks
            .chunk_by(|a, b| a.step == b.step)
            .map(|step| {
                step.iter().filter(|block| is_gradient(block)).map(|block| block.bytes).sum()
            })
            .fold(0.0, f64::max);
        let [layer, outside] = [model.largest_layer, model.outside_layers]
            .map(|elements| elements as f64 / model.elements.max(1) as f64);
        let buffer = |bytes: f64, born, died, like: &Planned| Planned {
            role: Role::Communication,
            bytes,
            born,
            died,
            step: like.step,
            phase: like.phase,
            ..weight
        };
        let mut added = Vec::new();
        let has_buckets = blocks.iter().any(|block| block.role == Role::Communication);
        if stage == 1 && !has_buckets {
            added.push(buffer(trained, weight.born, weight.died, &weight));
        }
        for step in blocks.chunk_by(|a, b| a.step == b.step).filter(|_| stage > 1 && !was_sharded) {
            let work =
                || step.iter().filter(|block| self.follows_batch(block) && block.step.is_some());
            let Some((first, last)) = work().next().zip(work().next_back()) else { continue };
            // What is in no layer stays gathered. One layer is in use while the next arrives.
            let gathered = if stage == 2 { 1.0 } else { outside + 2.0 * layer };
            added.push(buffer(
                all * gathered.min(1.0 + layer),
                first.born - 1,
                last.born + 1,
                first,
            ));
            // Gradients are whole until their unit is done, and are then copied to be reduced.
            if let Some(gradient) = step
                .iter()
                .find(|block| is_gradient(block))
                .filter(|block| block.phase == Phase::Backward)
            {
                added.push(buffer(
                    trained * (outside / 2.0 + layer),
                    gradient.born,
                    last.born + 1,
                    gradient,
                ));
                added.push(buffer(trained * 2.0 * outside, last.born + 1, last.born + 2, gradient));
            }
        }
        for block in blocks.iter_mut() {
            let is_state = block.role == Role::OptimizerState || block.phase == Phase::Optimizer;
            if is_state || (stage > 1 && (block.role == Role::Parameters || is_gradient(block))) {
                block.resize(self.shards() as f64 / gpus as f64);
            } else if stage > 1 && !was_sharded && block.role == Role::Communication {
                block.resize(0.0);
            }
        }
        blocks.extend(added);
    }
}
