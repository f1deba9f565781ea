//! Corrects the scalings that shapes gave, by what each call read, and by a second run.
//!
//! A shape cannot say whether `[512, 512]` is a batch of features or each sample against each other.
//! The call can: a layer's result grows as its input does, and a product of two batches as both do.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use whyoom_model::{digest::Role, run::Run};

use whyoom_trace::Dtype;

use crate::{
    scaling::{HIGHEST_POWER, Scaling},
    traits::Trait,
    workload::{Block, Call, Draft, Input, product},
};

pub fn follow_dataflow(draft: &mut Draft) {
    for call in &draft.calls {
        // What a layer takes from outside the model is a batch of samples, whatever its other axes are.
        let is_layer = draft.weight(call).is_some();
        for input in &call.inputs {
            let block = &mut draft.blocks[input.block];
            if is_layer && block.role == Role::Inputs && block.scaling.best == 1 {
                block.scaling = Scaling::sure(1);
            }
        }
        for &made in &call.made {
            let block = &draft.blocks[made];
            if block.dims.is_some() && !block.role.is_state() {
                draft.blocks[made].scaling =
                    scaling_of(draft, call, block, draft.result(call) == Some(made));
            }
        }
    }
}

/// cuDNN's workspace has a copy of the filter, which does not grow with the batch.
pub fn keep_filters_fixed(draft: &mut Draft) {
    for (call, workspace) in draft.convolutions_workspaces() {
        let forward = &draft.calls[draft.calls[call].forward.unwrap_or(call)];
        let inputs = forward.inputs.iter().map(|it| &draft.blocks[it.block]);
        let filter = inputs.skip(1).find(|it| it.dims().len() > 2 && it.scaling.best == 0);
        let (filter, block) = (filter.map_or(0.0, |it| it.bytes), &mut draft.blocks[workspace]);
        block.scaling.fixed_share = (filter / block.bytes.max(1.0)).min(1.0);
    }
}

fn scaling_of(draft: &Draft, call: &Call, block: &Block, is_result: bool) -> Scaling {
    let (own, elements) = (block.scaling, product(block.dims()));
    let scaling = |input: &Input| draft.blocks[input.block].scaling;
    let growing: Vec<&Input> = call.inputs.iter().filter(|it| scaling(it).most > 0).collect();
    let batch = draft.step(&call.origin).batch;
    if let [a, b] = growing[growing.len().saturating_sub(2)..]
        && call.is_forward()
        && is_result
        && let Some(is_certain) = pairs_samples(draft, call, [a, b], elements, batch)
    {
        let is_certain = is_certain && scaling(a).least > 0 && scaling(b).least > 0;
        return if is_certain { Scaling::sure(2) } else { own.up_to(2) };
    }
    // A gradient is as large as a tensor of its forward call, and most results are as large as an
    // input. A layer's result grows as its input does, and so does a kernel's buffer of bytes.
    let is_layer = call.is_forward() && draft.weight(call).is_some();
    let has_its_dims = |it: &Input| *it.dims == *block.dims();
    let is_weights_copy = is_layer && !is_result && draft.weight(call).is_some_and(has_its_dims);
    if is_weights_copy && !growing.iter().any(|it| has_its_dims(it)) {
        return Scaling::CONSTANT;
    }
    let is_buffer = block.dtype == Dtype::UINT8 && block.dims().len() == 1;
    let of_forward = call.forward.iter().flat_map(|&id| &draft.calls[id].inputs);
    let is_alike = |it: &&Input| {
        let is_weight = draft.blocks[it.block].role.is_state();
        let has_size = product(&it.dims) == elements || (is_layer && is_result) || is_buffer;
        it.share <= 1.0 && has_size && !(is_weight && (call.is_forward() || is_buffer))
    };
    let alike: Vec<Scaling> =
        call.inputs.iter().chain(of_forward).filter(is_alike).map(scaling).collect();
    let (least, most) =
        (alike.iter().map(|it| it.least).min(), alike.iter().map(|it| it.most).max());
    let most_read = growing.iter().map(|it| scaling(it).most).max();
    let read: f64 = growing.iter().map(|it| product(&it.dims) / it.share.max(1.0)).sum();
    let reads_pairs = growing
        .iter()
        .any(|it| scaling(it).most >= 2 && draft.blocks[it.block].dtype.is_floating());
    // It may hold some of the pairs, as when a loss leaves out each sample's pair with itself.
    let has_room_for_pairs = 2.0 * elements >= (batch as f64 - 1.0).powi(2) && own.most > 0;
    match most {
        Some(power @ 1..) if least == most && (own.best > 0 || power > 1) => Scaling::sure(power),
        Some(power @ 2..) => own.up_to(power),
        Some(1) => own.at_most_linear(),
        _ if most_read == Some(1) && own.best < 2 && elements < 2.0 * read => own.at_most_linear(),
        _ if reads_pairs && has_room_for_pairs => own.up_to(2),
        _ => own,
    }
}

/// Whether a call may combine each sample of one input with each of the other, and if so, whether
/// it certainly does. `z @ z.T` does, and so does `z[:, None] - z[None]`. `z.T @ z` does not.
fn pairs_samples(
    draft: &Draft,
    call: &Call,
    [a, b]: [&Input; 2],
    elements: f64,
    batch: u64,
) -> Option<bool> {
    if batch < 2 || [a, b].iter().any(|it| draft.blocks[it.block].scaling.best > 1) {
        return None;
    }
    if call.is(Trait::MultipliesMatrices) {
        let summed = *a.dims.last()?;
        let shares_no_axis =
            elements * (summed as f64).powi(2) == product(&a.dims) * product(&b.dims);
        // A block's samples lie along its first axis, so that axis must not be the one summed over.
        let may_sum_samples = |it: &Input| draft.blocks[it.block].dims().first() == Some(&summed);
        let is_in_doubt = may_sum_samples(a) || may_sum_samples(b);
        return (shares_no_axis && (!is_in_doubt || a.dims.first() == Some(&summed)))
            .then_some(!is_in_doubt);
    }
    // Counted from the last, since that is how broadcasting aligns axes.
    let first_axis = |it: &Input| it.dims.iter().rev().rposition(|&dim| dim > 1);
    let size = |it: &Input, axis: usize| it.dims.iter().rev().nth(axis).copied().unwrap_or(1);
    let is_own = |it: &Input, other: &Input| {
        first_axis(it).is_some_and(|axis| {
            [batch, 2 * batch].contains(&size(it, axis)) && size(other, axis) == 1
        })
    };
    (is_own(a, b) && is_own(b, a) && elements > product(&a.dims).max(product(&b.dims)))
        .then_some(false)
}

/// A sum down the columns, as for a bias's gradient, takes scratch memory only from some size on,
/// and about as much as it reads. Where the recording had none, the top of the range gets some.
pub fn allow_for_reductions(draft: &mut Draft) {
    for id in 0..draft.calls.len() {
        let call = &draft.calls[id];
        let ([input], &[result]) = (&call.inputs[..], &call.made[..]) else { continue };
        let (read, columns) = (&draft.blocks[input.block], draft.blocks[result].dims().last());
        if call.is(Trait::Reduces) && columns == input.dims.last() && read.scaling.best > 0 {
            let scratch = draft.add(Block {
                bytes: 0.0,
                unseen: read.bytes,
                dims: None,
                scaling: Scaling { is_scratch: true, ..read.scaling },
                role: Role::Workspaces,
                origin: call.origin,
                ..read.temporary(call.end - 1, call.end)
            });
            draft.calls[id].made.push(scratch);
        }
    }
}

/// Replaces scalings with those that the same call sites show in `other`, a run at another batch size.
pub fn compare_with(draft: &mut Draft, run: &Run, other: (&Run, &[Block]), other_batch: u64) {
    let largest = |keys: &[Option<u64>], blocks: &[Block]| {
        let mut bytes: FxHashMap<u64, f64> = FxHashMap::default();
        for (key, block) in keys.iter().zip(blocks).filter_map(|(key, it)| key.zip(Some(it))) {
            let most = bytes.entry(key).or_default();
            *most = most.max(block.bytes);
        }
        bytes
    };
    let our_keys = keys(run, &draft.blocks);
    let (ours, theirs) =
        (largest(&our_keys, &draft.blocks), largest(&keys(other.0, other.1), other.1));
    let batch_ratio = draft.batch as f64 / other_batch as f64;
    for (block, key) in draft.blocks.iter_mut().zip(our_keys) {
        let Some((bytes, other)) = key.and_then(|key| ours.get(&key).zip(theirs.get(&key))) else {
            continue;
        };
        let (power, known) = ((bytes / other).ln() / batch_ratio.ln(), block.scaling);
        // With lengths that vary too, a whole power can be chance. So it must be one that was possible.
        let is_possible =
            (f64::from(known.least)..=f64::from(HIGHEST_POWER)).contains(&power.round());
        if known.best > 0 && is_possible && (power - power.round()).abs() < 0.01 {
            block.scaling =
                Scaling { is_scratch: known.is_scratch, ..Scaling::sure(power.round() as u8) };
        }
    }
}

/// For each block of a step, a hash that is the same in two runs of one program: of its lines, its
/// number of axes, its place among that site's blocks in the step, and their count.
fn keys(run: &Run, blocks: &[Block]) -> Vec<Option<u64>> {
    let (catalog, tables) = (&run.stages.catalog, run.stages.catalog.tables());
    let (mut sites, mut counts) = (FxHashMap::default(), FxHashMap::<_, u32>::default());
    let number = |block: &Block| {
        let site = block.origin.site;
        let site = *sites.entry(site).or_insert_with(|| {
            let stack = tables.ancestry(tables.site(site).stack);
            let lines: Vec<_> =
                stack.map(|at| (catalog.function(at), tables.frame(at).line)).collect();
            FxBuildHasher.hash_one((lines, catalog.op(site), block.origin.phase))
        });
        let axes =
            block.dims.as_ref().filter(|_| block.role != Role::Workspaces).map(|dims| dims.len());
        let group = (block.origin.step?, (site, axes));
        Some((group, *counts.entry(group).and_modify(|count| *count += 1).or_insert(1)))
    };
    let numbered: Vec<_> = blocks.iter().map(number).collect();
    let hash =
        |(group, nth): ((usize, _), u32)| FxBuildHasher.hash_one((group.1, nth, counts[&group]));
    numbered.into_iter().map(|one| one.map(hash)).collect()
}
