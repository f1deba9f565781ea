//! Gives a workload its calls: those that were recorded, and copies for steps that repeat them.

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_model::{digest::Role, facts, run::Run};
use whyoom_semantics::Operator;
use whyoom_trace::{self as trace, Phase, View};

use crate::{
    blocks::MOST_BLOCKS,
    traits::{self, PLACE, Trait, Traits},
    workload::{Block, BlockId, Call, CallId, Draft, Input, Origin, TICK, product},
};

/// A step counts as recorded if its calls made this share of its tensors. The recorder starts on a
/// new kind of step only after its first allocation.
const RECORDED_SHARE: f64 = 0.9;

/// Of one call's inputs, and of its results. It bounds the work, and only a long `cat` has more.
pub const MOST_TENSORS: usize = 64;

/// A view of a block.
pub fn input(draft: &Draft, block: BlockId, dims: Rc<[u64]>, was_cast: bool) -> Input {
    let of_block = draft.blocks[block].dims.as_deref().map_or(product(&dims), product);
    Input { block, share: product(&dims) / of_block.max(1.0), dims, was_cast }
}

/// Adds a call after the others. `traits` are its operator's. The rest of its origin is that of
/// the blocks that it made, or else of the call before it.
pub fn append(draft: &mut Draft, traits: Traits, mut call: Call) -> Option<CallId> {
    (draft.calls.len() < MOST_BLOCKS).then_some(())?;
    call.inputs.truncate(MOST_TENSORS);
    call.made.truncate(MOST_TENSORS);
    let (last_made, previous) = (call.made.last().map(|&id| &draft.blocks[id]), draft.calls.last());
    let mut origin = last_made.map(|block| block.origin).or(previous.map(|call| call.origin))?;
    call.end = last_made.map_or_else(|| Some(previous?.end + 1), |it| Some(it.born + TICK / 2))?;
    if let Some(forward) = call.forward.map(|id| draft.calls[id].origin) {
        origin = Origin { phase: Phase::Backward, step: origin.step, ..forward };
    } else if origin.phase == Phase::Backward && !traits.contains(Trait::IsRecomputed) {
        // The backward of a view belongs to the part of the model that backward is in.
        origin = Origin {
            phase: origin.phase,
            step: origin.step,
            ..previous.map_or(origin, |it| it.origin)
        };
    }
    call.origin = Origin { traits: traits | origin.traits & PLACE, ..origin };
    Some(draft.add_call(call))
}

/// Adds the calls that the trace has for the workload's steps. `ids` are the workload's blocks.
pub fn add_recorded(draft: &mut Draft, run: &Run, ids: &FxHashMap<trace::BlockId, BlockId>) {
    let tables = run.stages.catalog.tables();
    let (mut by_number, mut cast) = (FxHashMap::default(), FxHashSet::default());
    // The newest recomputation of each operator of each line and module.
    let mut recomputed = FxHashMap::default();
    let place = |call: &Call| {
        let site = tables.site(call.origin.site);
        (site.module, *tables.frame(site.stack), call.origin.traits - PLACE - Trait::IsRecomputed)
    };
    let mut is_in_step = false;
    for dataflow in facts!(run.stages.catalog, Dataflow) {
        let operators: Vec<_> = dataflow.operators.iter().map(|it| Operator::named(it)).collect();
        for (number, next_block, call) in dataflow.numbered() {
            let block =
                |age: u64| ids.get(&trace::BlockId(next_block.0.checked_sub(age)?)).copied();
            let made: Vec<BlockId> = call.made.iter().filter_map(|&age| block(age)).collect();
            if let Some(&id) = made.last() {
                is_in_step = is_in_pass(&draft.blocks[id]);
            }
            let operator = operators[call.operator as usize];
            if operator.casts && call.made.is_empty() {
                cast.extend(call.inputs.first().and_then(|view| block(view.age)));
                continue;
            }
            if operator.is_softmax && call.casts_inside {
                cast.extend(call.inputs.first().and_then(|view| block(view.age)));
            }
            let view = |view: &View| {
                let dims = tables.shape(view.shape).dims.as_deref().unwrap_or_default();
                block(view.age).map(|id| input(draft, id, dims.into(), cast.remove(&id)))
            };
            let inputs: Vec<Input> = call.inputs.iter().filter_map(view).collect();
            let is_ours = !made.is_empty() || (call.made.is_empty() && !inputs.is_empty());
            if !is_in_step || !is_ours {
                continue;
            }
            let maker = by_number.get(&number.wrapping_sub(call.forward)).copied();
            // A checkpointed block's nodes read what its recomputation made.
            let forward = maker.filter(|_| !call.is_recomputed).map(|first: CallId| {
                recomputed.get(&place(&draft.calls[first])).map_or(first, |&again| first.max(again))
            });
            let mut traits = traits::of_operator(operator);
            traits.extend(call.is_recomputed.then_some(Trait::IsRecomputed));
            if let Some(id) =
                append(draft, traits, Call { inputs, made, forward, ..Call::default() })
            {
                by_number.insert(number, id);
                recomputed.extend(call.is_recomputed.then(|| (place(&draft.calls[id]), id)));
            }
        }
    }
}

/// Whether a step's forward or backward pass made it.
pub fn is_in_pass(block: &Block) -> bool {
    matches!(block.origin.phase, Phase::Forward | Phase::Backward)
        && block.origin.step.is_some()
        && !block.is(Trait::IsLeftOver)
}

/// The tensors that each step's passes made, and whether the step has the calls that made them.
pub fn tensors_by_step(draft: &Draft) -> Vec<(Vec<BlockId>, bool)> {
    let mut tensors = vec![Vec::new(); draft.steps.len()];
    for (id, block) in draft.blocks.iter().enumerate() {
        if is_in_pass(block) && block.dims.is_some() && block.role != Role::Workspaces {
            tensors[block.origin.step.unwrap_or(0)].push(id);
        }
    }
    let made: FxHashSet<&BlockId> = draft.calls.iter().flat_map(|call| &call.made).collect();
    let with_verdict = |all: Vec<BlockId>| {
        let is_recorded = all.iter().filter(|id| made.contains(id)).count() as f64
            >= RECORDED_SHARE * all.len() as f64;
        (all, is_recorded)
    };
    tensors.into_iter().map(with_verdict).collect()
}

/// Gives each step that lacks its calls those of a step that made the same kinds of tensors in the
/// same order.
pub fn repeat_recorded(draft: &mut Draft) {
    let (steps, recorded) = (tensors_by_step(draft), std::mem::take(&mut draft.calls));
    let kinds = |draft: &Draft, tensors: &[BlockId]| -> Vec<_> {
        let kind = |it: &Block| (it.origin.site, it.dims().len());
        tensors.iter().map(|&id| kind(&draft.blocks[id])).collect()
    };
    let mut calls = vec![Vec::new(); steps.len()];
    for (id, call) in recorded.iter().enumerate() {
        calls[call.origin.step.unwrap_or(0)].push((id, call));
    }
    let with_calls = steps.iter().enumerate().filter(|(_, (_, is_recorded))| *is_recorded);
    let models: FxHashMap<_, usize> =
        with_calls.map(|(step, it)| (kinds(draft, &it.0), step)).collect();
    for (step, (tensors, is_recorded)) in
        steps.iter().enumerate().filter(|(_, it)| !it.0.is_empty())
    {
        if let Some(model) =
            is_recorded.then_some(step).or_else(|| models.get(&kinds(draft, tensors)).copied())
        {
            if draft.calls.len() >= MOST_BLOCKS {
                break;
            }
            repeat(draft, &calls[model], &steps[model].0, tensors);
        }
    }
}

/// Copies `calls`, which made the tensors `old`, for a step that made `new`. The two may be the same.
fn repeat(draft: &mut Draft, calls: &[(CallId, &Call)], old: &[BlockId], new: &[BlockId]) {
    let twins: FxHashMap<BlockId, BlockId> = old.iter().copied().zip(new.iter().copied()).collect();
    // The steps' lengths may differ, and a view's dimensions differ as its block's do.
    let mut sizes = FxHashMap::default();
    for (&old, &new) in old.iter().zip(new) {
        let pairs = draft.blocks[old].dims().iter().zip(draft.blocks[new].dims());
        let batches = [old, new].map(|id| draft.step(&draft.blocks[id].origin).batch.max(1));
        for (&old, &new) in pairs.filter(|(old, new)| old != new) {
            sizes.entry(old).or_insert(new);
            if old.is_multiple_of(batches[0]) && new.is_multiple_of(batches[1]) {
                sizes.entry(old / batches[0]).or_insert(new / batches[1]);
            }
        }
    }
    let (start, mut copies) = (draft.blocks[new[0]].born, FxHashMap::default());
    for &(id, call) in calls {
        let twin = |input: &Input| {
            let is_alive = |&id: &BlockId| {
                draft.blocks.get(id).is_some_and(|it| it.born < start && start < it.died)
            };
            // What the step before left, such as a key-value cache, lies as far back in both.
            let older = [input.block, (input.block + new[0]).wrapping_sub(old[0])]
                .into_iter()
                .find(is_alive);
            let same = (old[0] == new[0]).then_some(input.block);
            let block = same.or(twins.get(&input.block).copied()).or(older)?;
            let is_weight = draft.blocks[block].role.is_state();
            let size = |dim: &u64| *sizes.get(dim).filter(|_| !is_weight).unwrap_or(dim);
            Some(Input { block, dims: input.dims.iter().map(size).collect(), ..input.clone() })
        };
        let copy = Call {
            inputs: call.inputs.iter().filter_map(twin).collect(),
            made: call.made.iter().filter_map(|id| twins.get(id).copied()).collect(),
            forward: call.forward.and_then(|id| copies.get(&id).copied()),
            ..Call::default()
        };
        if !copy.made.is_empty() || !copies.is_empty() {
            copies.extend(append(draft, call.origin.traits - PLACE, copy).map(|copy| (id, copy)));
        }
    }
}
