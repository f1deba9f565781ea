//! Allows for `for sample in batch`, which makes more tensors at a larger batch, and not larger ones.
//!
//! They have no batch in their shapes, but one site makes as many as there are samples. Those that
//! are alive together are taken to grow instead, which gives the same sum.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_trace::Phase;

use crate::{
    scaling::Scaling,
    workload::{Block, BlockId, Draft},
};

/// Copies of weights, as autocast makes for each layer, are no samples however many they are.
pub fn widen(draft: &mut Draft, has_weights_shape: impl Fn(&Block) -> bool) {
    let mut by_site: FxHashMap<_, Vec<BlockId>> = FxHashMap::default();
    for (id, block) in draft.blocks.iter().enumerate() {
        let is_result = block.origin.phase == Phase::Forward && block.role.is_per_step();
        let is_fixed = block.scaling == Scaling::CONSTANT && !has_weights_shape(block);
        if is_result && is_fixed && block.origin.step.is_some() {
            by_site.entry((block.origin.step, block.origin.site)).or_default().push(id);
        }
    }
    let kept: Vec<BlockId> = by_site.into_values().flat_map(|ids| kept(draft, ids)).collect();
    let mut kept_shapes = FxHashSet::default();
    for id in kept {
        draft.blocks[id].scaling = Scaling::between(0, 1, 1);
        kept_shapes.extend(draft.blocks[id].dims.clone());
    }
    // Backward frees them one by one, so these larger stand-ins go too early. The top of the range
    // makes up for that with gradients that grow too.
    for block in draft.blocks.iter_mut().filter(|it| it.origin.phase == Phase::Backward) {
        if block.dims.as_ref().is_some_and(|dims| kept_shapes.contains(dims)) {
            block.scaling = block.scaling.up_to(1);
        }
    }
}

/// Of one site's blocks in a step, those that a loop over samples may keep. Two are no evidence.
fn kept(draft: &Draft, mut ids: Vec<BlockId>) -> Vec<BlockId> {
    let batch = draft.step(&draft.blocks[ids[0]].origin).batch;
    let is_one_per_sample = batch > 2 && (ids.len() as u64).is_multiple_of(batch);
    let last_born = ids.iter().map(|&id| draft.blocks[id].born).max();
    ids.retain(|&id| Some(draft.blocks[id].died) > last_born);
    if is_one_per_sample && ids.len() as u64 >= batch { ids } else { Vec::new() }
}
