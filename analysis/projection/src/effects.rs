//! What a change would do to a program beside saving memory.

use whyoom_model::digest::Digest;
use whyoom_trace::Phase;

use crate::{gpus, lever::Lever, maker::Trait, projector::Projector};

/// Ampere. An earlier card emulates bfloat16, and attention then loses its fused kernels.
const FIRST_WITH_BFLOAT16: u32 = 8;

/// Of the named card, or else of the recorded one. `None` if the card is not known.
pub fn has_bfloat16(digest: &Digest, other_gpu: Option<&str>) -> Option<bool> {
    let by_name = |name: &str| gpus::named(name).map(|gpu| gpu.capability.0 as u32);
    let recorded =
        || digest.devices.first().and_then(|it| it.generation.or_else(|| by_name(&it.gpu)));
    other_gpu.map_or_else(recorded, by_name).map(|major| major >= FIRST_WITH_BFLOAT16)
}

impl Projector {
    pub(crate) fn normalizes_batch(&self) -> bool {
        self.baseline.plan.blocks.iter().any(|block| block.is(Trait::NormalizesBatch))
    }

    /// Whether the forward pass makes a matrix of each sample against each other, as a contrastive
    /// loss does. With two views of each sample, its side is twice the batch.
    pub(crate) fn compares_samples(&self) -> bool {
        let (baseline, widths) = (&self.baseline, self.baseline.plan.widths());
        let is_samples = |side: u64| side > 1 && side.is_multiple_of(baseline.batch.max(1));
        let mut blocks = baseline.plan.blocks.iter().filter(|it| {
            it.phase != Phase::Backward
                && it.phase != Phase::Optimizer
                && it.step.is_some()
                && !it.role.is_state()
        });
        blocks.any(|block| match *baseline.dims(block) {
            // A layer's output is square too, if the layer happens to be as wide as the batch.
            [rows, columns] if rows == columns && is_samples(rows) => {
                block.is(Trait::Scores) || !widths.contains(&rows)
            }
            _ => false,
        })
    }

    /// Whether the program's results stay as they were, but for rounding.
    pub fn keeps_results(&self, lever: &Lever) -> bool {
        use Lever::*;
        match lever {
            // The forward pass runs twice, and updates the running statistics each time.
            Checkpoint(_) => !self.normalizes_batch(),
            Accumulation => !self.normalizes_batch() && !self.compares_samples(),
            Fix(_)
            | Scope
            | InPlace
            | Allocator(_)
            | ChunkedLoss
            | FusedAttention
            | Shard { .. } => true,
            _ => false,
        }
    }
}
