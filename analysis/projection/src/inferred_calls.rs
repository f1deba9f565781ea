//! Infers calls where none were recorded: in a trace of an older release, or in a step that never ended.
//!
//! Data is taken to flow from each operator to the next. That is wrong at every branch, so
//! estimates that rest on it get a wide range.

use rustc_hash::FxHashMap;
use whyoom_trace::Phase;

use crate::{
    calls::{append, is_in_pass, tensors_by_step},
    traits::{PLACE, Trait},
    workload::{Block, BlockId, Call, Draft, NEVER, Origin, product},
};

/// How many of the newest results are searched for an operator's input, which bounds the time.
const RECENT: usize = 64;

/// Adds the forward calls of each step that has none.
pub fn add_forward(draft: &mut Draft) {
    // By their first dimension. Layers are taken to run in the order of their making.
    let mut weights: FxHashMap<u64, Vec<BlockId>> = FxHashMap::default();
    for (id, weight) in draft.weights().filter(|(_, it)| it.dims().len() > 1) {
        weights.entry(weight.dims()[0]).or_default().push(id);
    }
    for (step, (tensors, is_recorded)) in tensors_by_step(draft).into_iter().enumerate() {
        if !is_recorded {
            add_chain(draft, step, &tensors, &weights);
        }
    }
}

/// Makes a call of each of a step's `tensors` that is a forward pass's result.
fn add_chain(
    draft: &mut Draft,
    step: usize,
    tensors: &[BlockId],
    weights: &FxHashMap<u64, Vec<BlockId>>,
) {
    let mut unused = FxHashMap::default();
    let mut results: Vec<BlockId> = Vec::new();
    for &id in tensors {
        let block = draft.blocks[id].clone();
        let is_layer = block.is(Trait::IsLinear) || block.is(Trait::Convolves);
        let is_statistic = !is_layer && block.dims().last() <= Some(&1);
        if block.origin.phase != Phase::Forward
            || is_statistic
            || !block.follows_batch()
            || !block.dtype.is_floating()
        {
            continue;
        }
        draft.steps[step].has_inferred_calls |= block.is(Trait::InModel);
        while results.last().is_some_and(|&id| draft.blocks[id].died < block.born) {
            results.pop();
        }
        let width = block.dims().get(1).filter(|_| is_layer);
        let weight = width.and_then(|width| {
            unused.entry(*width).or_insert(weights.get(width)?.iter()).next().copied()
        });
        // A linear layer's input is as wide as its weight says.
        let elements = weight
            .filter(|_| block.is(Trait::IsLinear))
            .map(|weight| block.dims()[0] as f64 * draft.blocks[weight].dims()[1] as f64);
        let could_be_input = |&&other: &&BlockId| {
            let other = &draft.blocks[other];
            let is_twin_layer = is_layer && other.is(Trait::IsLinear);
            other.died > block.born
                && !is_twin_layer
                && elements.is_none_or(|it| it == product(other.dims()))
        };
        let data = results.iter().rev().take(RECENT).find(could_be_input).copied();
        // A sum's other input is the last sum of its size, as in a residual connection.
        let is_residual = |&&other: &&BlockId| {
            let other = &draft.blocks[other];
            (other.is(Trait::IsAdditive) || other.is(Trait::Embeds))
                && other.died > block.born
                && other.bytes == block.bytes
        };
        let residual = results
            .iter()
            .rev()
            .take(RECENT)
            .find(is_residual)
            .filter(|_| block.is(Trait::IsAdditive));
        let inputs = data
            .into_iter()
            .chain(residual.copied())
            .chain(weight)
            .map(|id| draft.whole(id))
            .collect();
        append(
            draft,
            block.origin.traits - PLACE,
            Call { inputs, made: vec![id], ..Call::default() },
        );
        results.push(id);
    }
}

/// Adds backward calls for each block that the graph freed, and that none was seen to read. They
/// stand for the nodes that are likely to have saved it, and make the gradients born since the last.
pub fn add_backward(draft: &mut Draft) {
    let (mut savers, mut made) =
        (vec![Vec::new(); draft.blocks.len()], vec![false; draft.blocks.len()]);
    let mut is_read = vec![false; draft.blocks.len()];
    for (id, call) in draft.calls.iter().enumerate() {
        for &block in &call.made {
            made[block] = true;
            savers[block].extend(call.is_forward().then_some(id));
        }
        for input in &call.inputs {
            is_read[input.block] |= !call.is_forward();
            if call.is_forward() && !call.is(Trait::IsAdditive) {
                // Its maker stays only if that saves its result.
                let is_maker = |it: &usize| {
                    draft.calls[*it].made.contains(&input.block)
                        && !draft.calls[*it].is(Trait::SavesResult)
                };
                savers[input.block].pop_if(|it| is_maker(it));
                savers[input.block].push(id);
            }
        }
    }
    let ids = 0..draft.blocks.len();
    let mut saved: Vec<_> = ids
        .clone()
        .filter(|&id| draft.blocks[id].is(Trait::IsFreedByGraph) && !is_read[id])
        .collect();
    saved.sort_by_key(|&id| draft.blocks[id].died);
    let is_gradient =
        |it: &Block| is_in_pass(it) && it.origin.phase == Phase::Backward && it.dims.is_some();
    let gradients: Vec<_> = ids.filter(|&id| is_gradient(&draft.blocks[id]) && !made[id]).collect();
    let mut gradients = gradients.into_iter().peekable();
    for (id, &saver) in saved.into_iter().flat_map(|id| savers[id].iter().map(move |it| (id, it))) {
        let (forward, died) = (&draft.calls[saver], draft.blocks[id].died);
        let earlier = std::iter::from_fn(|| gradients.next_if(|&it| draft.blocks[it].born < died));
        let call = Call {
            origin: Origin {
                phase: Phase::Backward,
                traits: forward.origin.traits & PLACE,
                ..forward.origin
            },
            end: died - 1,
            inputs: [draft.whole(id)].into_iter().chain(draft.weight(forward).cloned()).collect(),
            made: earlier.filter(|&it| draft.blocks[it].born > forward.end).collect(),
            forward: Some(saver),
        };
        draft.calls.extend((died != NEVER).then_some(call));
    }
}
