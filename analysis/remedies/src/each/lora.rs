use rustc_hash::{FxHashMap, FxHashSet};

use super::prelude::*;
use crate::state;

pub const REMEDY: Remedy = Remedy {
    id: "lora",
    label: "LoRA of rank {}",
    summary: "Freeze the model, and train float32 adapters of this rank on its linear layers",
    value: Some(Value {
        name: "RANK",
        parse: |text| whole_number(text, 1, 1 << 16),
        offered: &["16"],
    }),
    needs: &[TRAINING, SHAPES, WEIGHTS],
    conditions: &[
        OWN_CODE,
        Condition {
            text: "a model of transformers that has no adapters yet",
            holds: |it, _| it.uses(Transformers) && !it.uses(Peft) && !it.uses(Diffusers),
        },
    ],
    results: Results::Changed,
    shrinks: &[Role::Parameters, Role::Gradients, Role::OptimizerState],
    plan: Some((Cost::OtherMethod, &["16"])),
    words: |_, rank| {
        format!(
            "If the model is pretrained, train adapters only: `model = peft.get_peft_model(model, peft.LoraConfig(r={rank}, target_modules=\"all-linear\"))`."
        )
    },
    estimate: by_dataflow(0.05, apply),
    run_time: Some(RunTime {
        value: "RANK",
        parse: |text| whole_number(text, 1, 1 << 16),
        does: "The Trainer trains only adapters of this rank, through peft",
        edit: None,
    }),
    ..Remedy::DEFAULT
};

fn apply(workload: &Workload, draft: &mut Draft, facts: &Facts, rank: &str) -> Applied {
    let layers: Vec<_> = workload.inner_linear_layers().collect();
    if layers.is_empty() || facts.uses(Peft) {
        return Ok(());
    }
    freeze(workload, draft, &layers);
    let mut adapters = FxHashMap::default();
    for (id, weight) in layers {
        let (weight, shape) = (&workload.blocks[weight], workload.blocks[weight].dims());
        let adapter = *adapters.entry(weight.born).or_insert_with(|| {
            let bytes = 4.0 * number(rank) * shape.iter().map(|&dim| dim as f64).sum::<f64>();
            let dims = Some([bytes as u64 / 8, 2].into());
            let origin = Origin { traits: Traits::new(), ..weight.origin };
            draft.add(Block {
                bytes,
                dims,
                origin,
                dtype: Dtype::FLOAT32,
                role: Role::Parameters,
                ..weight.temporary(weight.born, NEVER)
            })
        });
        add_adapter(workload, draft, id, adapter);
    }
    let has_state =
        workload.blocks.iter().any(|it| it.role == Role::OptimizerState && !it.is_removed());
    state::replace(draft, if has_state { "adam" } else { "sgd" });
    Ok(())
}

/// The weights' gradients go, then the calls that only led to them, and then what only those read.
fn freeze(workload: &Workload, draft: &mut Draft, layers: &[(CallId, BlockId)]) {
    for block in &mut draft.blocks {
        block.origin.traits.extend((block.role == Role::Parameters).then_some(Trait::IsFrozen));
        // DistributedDataParallel's buckets are as large as the gradients.
        if block.is_weights_gradient() || (block.role == Role::Communication && block.died == NEVER)
        {
            block.resize(0.0);
        }
    }
    let linear: FxHashSet<CallId> = layers.iter().map(|&(id, _)| id).collect();
    let mut idle = FxHashSet::default();
    for (id, call) in workload.calls.iter().enumerate().rev().filter(|(_, call)| !call.is_forward())
    {
        let is_unwanted = |&block: &BlockId| {
            let readers = workload.readers(block);
            !workload.blocks[block].follows_batch()
                || (!readers.is_empty() && readers.iter().all(|it| idle.contains(it)))
        };
        let tensors: Vec<BlockId> = call
            .made
            .iter()
            .copied()
            .filter(|&it| !workload.blocks[it].dims().is_empty())
            .collect();
        let is_idle = !tensors.is_empty() && tensors.iter().all(is_unwanted);
        tensors.iter().filter(|it| is_unwanted(it)).for_each(|&it| draft.blocks[it].resize(0.0));
        // A frozen linear layer needs only its weight.
        if is_idle || call.forward.is_some_and(|it| linear.contains(&it)) {
            let is_saved = |it: &Input| {
                workload.blocks[it.block].is(Trait::IsFreedByGraph)
                    && workload.blocks[it.block].follows_batch()
            };
            draft.calls[id].inputs.retain(|it| !is_saved(it));
            call.inputs.iter().for_each(|it| draft.release(it.block));
        }
        idle.extend(is_idle.then_some(id));
    }
}

/// As PEFT does it: the adapter reads a float32 copy of the layer's input and saves that, and its
/// result is added to the layer's. After the layer's `end` come the copy at +1, the adapter's result at
/// +3, a float32 sum at +5 and the final result at +6. At +8 all but the copy and that are gone.
/// The two thin matrices count as one, with nothing between them.
fn add_adapter(workload: &Workload, draft: &mut Draft, id: CallId, adapter: BlockId) -> Option<()> {
    let layer = &workload.calls[id];
    let (input, result) = (
        layer.inputs.iter().find(|it| workload.blocks[it.block].follows_batch())?,
        workload.result(layer)?,
    );
    let (end, place) = (layer.end, layer.origin.traits & (PLACE | Trait::IsRecomputed));
    let call = |draft: &mut Draft, traits: Traits, inputs, made: Block, forward: Option<CallId>| {
        let origin = Origin { traits: place | traits, phase: made.origin.phase, ..layer.origin };
        let (end, made) = (made.born + 1, draft.add(made));
        (draft.add_call(Call { origin, end, inputs, made: vec![made], forward }), draft.whole(made))
    };
    let in_float32 = |of: BlockId, share: f64, born: Time, died: Time, origin: Origin| {
        let mut block = Block { origin, ..workload.blocks[of].temporary(born, died) };
        block.resize(share);
        block.set_dtype(Dtype::FLOAT32);
        block
    };
    let (origin, mut saved) = (Origin { traits: place, ..layer.origin }, input.clone());
    if workload.blocks[input.block].dtype != Dtype::FLOAT32 {
        let traits = place | Trait::IsFreedByGraph | Trait::EndsWithReaders;
        let mut copy =
            in_float32(input.block, input.share, end + 1, end + 2, Origin { traits, ..origin });
        (copy.role, copy.dims) = (Role::Activations, Some(input.dims.clone()));
        saved = call(draft, Trait::Casts.into(), vec![input.clone()], copy, None).1;
    }
    // The layer's own result, the adapter's, and their sum, which takes the result's place.
    let own = draft.add(workload.blocks[result].temporary(workload.blocks[result].born, end + 8));
    draft.calls[id].made.iter_mut().filter(|it| **it == result).for_each(|it| *it = own);
    let (inputs, made) = (
        vec![saved.clone(), draft.whole(adapter)],
        in_float32(result, 1.0, end + 3, end + 8, origin),
    );
    let (forward, added) = call(draft, Trait::RunsInHalf.into(), inputs, made, None);
    draft.blocks[result].born = end + 6;
    draft.add_call(Call {
        origin,
        end: end + 7,
        inputs: vec![draft.whole(own), draft.whole(own)],
        made: vec![result],
        forward: None,
    });
    if workload.blocks[result].dtype != Dtype::FLOAT32 {
        call(
            draft,
            Traits::new(),
            vec![added],
            in_float32(result, 1.0, end + 5, end + 8, origin),
            None,
        );
    }
    // In backward: the gradients of the adapter's result, of its matrices, and of its input.
    let nodes = workload.backward(id).iter().map(|&node| &workload.calls[node]);
    let (start, origin) =
        (workload.start(nodes.clone().next()?) - 8, Origin { phase: Phase::Backward, ..origin });
    let replaced = nodes
        .flat_map(|node| &node.made)
        .map(|&it| &workload.blocks[it])
        .find(|it| it.is_weights_gradient());
    call(
        draft,
        Traits::new(),
        Vec::new(),
        in_float32(result, 1.0, start, start + 3, origin),
        Some(forward),
    );
    call(
        draft,
        Traits::new(),
        vec![saved],
        in_float32(input.block, input.share, start + 2, start + 4, origin),
        Some(forward),
    );
    let gradient = draft.blocks[adapter].temporary(start + 4, replaced?.died);
    draft.add(Block { role: Role::Gradients, origin, ..gradient });
    Some(())
}
