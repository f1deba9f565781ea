//! Levers that never make a large result whole: attention's matrices, and a language model's logits.

use whyoom_model::digest::Role;
use whyoom_trace::Phase;

use crate::{baseline::Baseline, maker::Trait, plan::Planned};

/// Into how many parts a chunked loss is taken to cut the tokens.
pub const CHUNKS: u64 = 8;

impl Baseline {
    pub(super) fn fuse_attention(&self, blocks: &mut [Planned]) {
        self.by_length(blocks, |ruler, step| {
            let is_matrix = |block: &Planned| {
                self.follows_batch(block) && ruler.token_axes(block, self.dims(block)) == 2
            };
            if step.iter().any(|block| is_matrix(block) && block.is(Trait::Scores)) {
                step.iter_mut()
                    .filter(|block| is_matrix(block))
                    .for_each(|block| block.resize(0.0));
            }
        });
    }

    /// The last linear layer's results, and all of their width, are made a chunk at a time, and
    /// made again in backward. Each chunk's gradient of that layer's weight is added to the others'.
    pub(super) fn chunk_loss(&self, blocks: &mut Vec<Planned>) {
        let mut added = Vec::new();
        for step in blocks.chunk_by_mut(|a, b| a.step == b.step) {
            let is_layer = |block: &&Planned| {
                block.is(Trait::IsLinear)
                    && block.phase == Phase::Forward
                    && self.follows_batch(block)
            };
            let Some(&logits) = step.iter().rfind(is_layer) else { continue };
            let Some(&classes) = self.dims(&logits).last() else { continue };
            if self.elements(&logits) <= (classes * self.own_batch(&logits)) as f64 {
                continue;
            }
            let has_classes =
                |block: &Planned| block.born >= logits.born && self.dims(block).contains(&classes);
            let is_logits = |block: &Planned| has_classes(block) && self.follows_batch(block);
            let end = step
                .iter()
                .filter(|block| is_logits(block))
                .map(|block| block.born)
                .max()
                .unwrap_or(0);
            let weights = step.iter().find(|block| {
                has_classes(block) && !is_logits(block) && self.dims(block).len() == 2
            });
            let sum = weights.filter(|block| block.phase == Phase::Backward);
            added.extend(sum.map(|block| Planned {
                role: Role::Temporaries,
                born: end,
                died: block.born + 1,
                ..*block
            }));
            for block in step.iter_mut().filter(|block| is_logits(block)) {
                block.resize(1.0 / CHUNKS as f64);
                block.died = block.died.min(end + 1);
            }
        }
        blocks.extend(added);
    }
}
