//! Weights in fewer bits, and weights that are frozen beside small adapters.

use whyoom_model::digest::Role;
use whyoom_semantics::Framework;
use whyoom_trace::{Dtype, Phase};

use crate::{
    baseline::Baseline,
    lever::{Optimizer, Weights},
    maker::Trait,
    plan::{NEVER, Planned},
};

/// Half a byte, and a float32 scale for each 64 elements.
const NF4_BYTES: f64 = 0.5 + 4.0 / 64.0;

impl Baseline {
    /// The weights of linear layers, but for the widest, which is the embedding or the output's.
    fn linear_weights(&self, blocks: &[Planned]) -> impl Fn(&Planned) -> bool + use<'_> {
        let rows =
            |block: &Planned| if let [rows, _] = *self.dims(block) { Some(rows) } else { None };
        let embeds = blocks.iter().any(|block| block.is(Trait::Embeds));
        let vocabulary = self.weights(blocks).filter_map(rows).max().filter(|_| embeds);
        move |block| {
            self.is_weight(block) && rows(block).is_some_and(|rows| Some(rows) != vocabulary)
        }
    }

    pub(super) fn store_weights(&self, blocks: &mut Vec<Planned>, weights: Weights) {
        let bytes_each = match weights {
            Weights::Bf16 => return self.halve(blocks),
            Weights::Int8 => 1.0,
            Weights::Nf4 => NF4_BYTES,
        };
        let (is_linear, mut widest) = (self.linear_weights(blocks), None::<Planned>);
        for block in
            blocks.iter_mut().filter(|block| is_linear(block) && block.role == Role::Parameters)
        {
            if block.is(Trait::IsFrozen) || self.run.digest.training_steps == 0 {
                widest = widest.filter(|known| known.bytes >= block.bytes).or(Some(*block));
                block.bytes = block.bytes.min(self.elements(block) * bytes_each);
            }
        }
        // An 8-bit product comes in int32, and is scaled in float32.
        let results = blocks.iter().filter(|block| {
            block.is(Trait::IsLinear) && block.is(Trait::InLayer) && self.follows_batch(block)
        });
        let wide = |block: &Planned| {
            let mut wide = Planned {
                role: Role::Temporaries,
                born: block.born + 1,
                died: block.born + 2,
                ..*block
            };
            wide.resize(8.0 / self.dtype(block).bytes().unwrap_or(4) as f64);
            wide
        };
        let products: Vec<Planned> =
            results.filter(|_| weights == Weights::Int8 && widest.is_some()).map(wide).collect();
        blocks.extend(products);
        // Each 4-bit weight is unpacked while it is used.
        let unpacked = widest.filter(|_| weights == Weights::Nf4);
        blocks.extend(unpacked.map(|block| Planned { role: Role::Temporaries, ..block }));
    }

    /// Transformers' models take their norms and their loss in float32, whatever the weights are.
    fn halve(&self, blocks: &mut [Planned]) {
        if !self.weights(blocks).any(|weight| {
            self.dtype(weight) == Dtype::FLOAT32
                && self.dims(weight).len() > 1
                && (weight.is(Trait::IsFrozen) || !self.has_frozen_weights())
        }) {
            return;
        }
        let upcasts = self.run.digest.uses(Framework::Transformers);
        for block in blocks.iter_mut().filter(|block| self.dtype(block) == Dtype::FLOAT32) {
            let stays = upcasts
                && block.is(Trait::RunsInFull)
                && !block.is(Trait::Embeds)
                && self.follows_batch(block);
            block.resize(if stays || block.role == Role::Workspaces { 1.0 } else { 0.5 });
        }
    }

    /// As PEFT does it for `target_modules="all-linear"`, with float32 adapters under Adam.
    pub(super) fn add_adapters(&self, blocks: &mut Vec<Planned>, rank: u64) {
        let is_linear = self.linear_weights(blocks);
        let mut added: Vec<Planned> = (blocks.iter().filter(|block| is_linear(block)))
            .map(|weight| Planned {
                bytes: (self.dims(weight).iter().sum::<u64>() * rank * 4) as f64,
                died: NEVER,
                ..*weight
            })
            .collect();
        let is_half = added.first().is_some_and(|weight| self.dtype(weight).bytes() == Some(2));
        let adapters = added.clone();
        for step in
            blocks.chunk_by_mut(|a, b| a.step == b.step).filter(|step| step[0].step.is_some())
        {
            let last = step.iter().rfind(|block| block.phase == Phase::Backward).copied();
            let cleared = step
                .iter()
                .filter(|block| block.role == Role::Gradients)
                .map(|block| block.died)
                .max();
            if let Some((last, died)) = last.zip(cleared) {
                let gradient = |adapter: &Planned| Planned {
                    role: Role::Gradients,
                    phase: Phase::Backward,
                    born: last.born,
                    died,
                    step: last.step,
                    ..*adapter
                };
                added.extend(adapters.iter().map(gradient));
            }
            if is_half {
                added.extend(self.widened_inputs(step));
            }
            let is_of_weight = |block: &&mut Planned| {
                block.phase == Phase::Backward
                    && !self.grows_with_batch(block)
                    && block.role != Role::Workspaces
            };
            step.iter_mut().filter(is_of_weight).for_each(|block| block.bytes = 0.0);
        }
        blocks
            .iter_mut()
            .filter(|block| block.role == Role::Parameters)
            .for_each(|block| block.traits = block.traits.with(Trait::IsFrozen, true));
        blocks.retain(|block| block.bytes > 0.0 || block.role != Role::Gradients);
        blocks.extend(added);
        blocks.sort_by_key(|block| block.born);
        self.swap_optimizer(blocks, Optimizer::Adam);
    }

    /// Each adapter saves a float32 copy of its layer's input, in place of the input itself.
    fn widened_inputs(&self, step: &mut [Planned]) -> Vec<Planned> {
        let mut copies = Vec::new();
        for (input, readers) in self
            .inputs_of_layers(step)
            .into_iter()
            .filter(|&(at, _)| step[at].is(Trait::InLayer))
            .collect::<Vec<_>>()
        {
            let original = step[input];
            copies.extend((0..readers).map(|_| Planned {
                bytes: 2.0 * original.bytes,
                born: original.born + 1,
                ..original
            }));
            if !original.is(Trait::SavesResult) && !original.is(Trait::Attends) {
                step[input].died = original.born + 2;
            }
        }
        copies
    }
}
