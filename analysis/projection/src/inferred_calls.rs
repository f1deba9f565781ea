//! Infers calls where none were recorded: in a trace of an older release, or in a step that never ended.
//!
//! Data is taken to flow from each operator to the next. That is wrong at every branch, so
//! estimates that rest on it get a wide range.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_trace::Phase;

use crate::{
    calls::{append, is_in_pass, tensors_by_step},
    traits::{PLACE, Trait},
    workload::{Block, BlockId, Call, Draft, Origin, product},
};

/// How many of the newest results are searched for an operator's input, which bounds the time.
const RECENT: usize = 64;

/// Adds the forward calls of each step that has none.
pub fn add_forward(draft: &mut Draft) {
    for (step, (tensors, is_recorded)) in tensors_by_step(draft).into_iter().enumerate() {
        if !is_recorded {
            add_chain(draft, step, &tensors);
        }
    }
}

/// Makes a call of each of a step's forward `tensors`.
fn add_chain(draft: &mut Draft, step: usize, tensors: &[BlockId]) {
    // By their first dimension, the last first. Layers are taken to run in the order of their making.
    let mut weights: FxHashMap<u64, Vec<BlockId>> = FxHashMap::default();
    for (id, weight) in draft.weights().filter(|(_, it)| it.dims().len() > 1) {
        weights.entry(weight.dims()[0]).or_default().push(id);
    }
    weights.values_mut().for_each(|ids| ids.reverse());
    let mut results: Vec<BlockId> = Vec::new();
    for &id in tensors {
        let block = draft.blocks[id].clone();
        if block.origin.phase != Phase::Forward {
            continue;
        }
        draft.steps[step].has_inferred_calls |= block.is(Trait::InModel);
        while results.last().is_some_and(|&id| draft.blocks[id].died < block.born) {
            results.pop();
        }
        let is_layer = block.is(Trait::IsLinear) || block.is(Trait::Convolves);
        let width = block.dims().get(1).filter(|_| is_layer);
        let weight = width.and_then(|width| weights.get_mut(width)?.pop());
        // A linear layer's input is as wide as its weight says.
        let elements = weight.filter(|_| block.is(Trait::IsLinear)).map(|weight| {
            block.dims()[0] as f64 * draft.blocks[weight].dims()[1] as f64
        });
        let could_be_input = |&&other: &&BlockId| {
            let other = &draft.blocks[other];
            let is_twin_layer = is_layer && other.is(Trait::IsLinear);
            other.died > block.born && !is_twin_layer && elements.is_none_or(|it| it == product(other.dims()))
        };
        let data = results.iter().rev().take(RECENT).find(could_be_input).copied();
        let inputs = data.into_iter().chain(weight).map(|id| draft.whole(id)).collect();
        append(draft, block.origin.traits - PLACE, Call { inputs, made: vec![id], ..Call::default() });
        let is_statistic = !is_layer && block.dims().last() <= Some(&1);
        results.extend((block.follows_batch() && block.dtype.is_floating() && !is_statistic).then_some(id));
    }
}

/// Adds a backward call for each block that the graph freed, and that none was seen to read. It
/// stands for the node of the block's last reader, and makes the gradients born since the last one.
pub fn add_backward(draft: &mut Draft) {
    let (mut savers, mut made) = (FxHashMap::default(), FxHashSet::default());
    let mut read_in_backward = FxHashSet::default();
    for (id, call) in draft.calls.iter().enumerate() {
        made.extend(call.made.iter().copied());
        let inputs = call.inputs.iter().map(|input| input.block);
        if call.is_forward() {
            let passed_on = inputs.filter(|&id| !draft.blocks[id].is(Trait::SavesResult));
            savers.extend(passed_on.chain(call.made.iter().copied()).map(|block| (block, id)));
        } else {
            read_in_backward.extend(inputs);
        }
    }
    let ids = |chosen: &dyn Fn(BlockId, &Block) -> bool| -> Vec<BlockId> {
        (0..draft.blocks.len()).filter(|&id| chosen(id, &draft.blocks[id])).collect()
    };
    let mut saved = ids(&|id, it| it.is(Trait::IsFreedByGraph) && !read_in_backward.contains(&id));
    saved.sort_by_key(|&id| draft.blocks[id].died);
    let gradients = ids(&|id, it| {
        is_in_pass(it) && it.origin.phase == Phase::Backward && it.dims.is_some() && !made.contains(&id)
    });
    let mut gradients = gradients.into_iter().peekable();
    for id in saved {
        let Some(&saver) = savers.get(&id) else { continue };
        let (forward, died) = (draft.calls[saver].clone(), draft.blocks[id].died);
        let earlier = std::iter::from_fn(|| gradients.next_if(|&it| draft.blocks[it].born < died));
        let made = earlier.filter(|&it| draft.blocks[it].born > forward.end).collect();
        let weight = draft.weight(&forward).cloned();
        draft.add_call(Call {
            origin: Origin { phase: Phase::Backward, traits: forward.origin.traits & PLACE, ..forward.origin },
            end: died - 1,
            inputs: [draft.whole(id)].into_iter().chain(weight).collect(),
            made,
            forward: Some(saver),
        });
    }
}
