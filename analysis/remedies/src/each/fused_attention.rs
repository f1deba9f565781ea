use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "fused-attention",
    label: "fused attention",
    summary: "Attend with a kernel that makes no matrices",
    needs: &[SHAPES],
    conditions: &[Condition {
        text: "a model of transformers that declares it, or attention in a script of your own",
        holds: |it, _| if it.uses(Transformers) { has_switch(it) } else { it.has_own_code() },
    }],
    cures: |kind, _| kind == Kind::EagerAttention,
    plan: Some((Cost::Setting, &[""])),
    words: |facts, _| {
        match facts.uses(Transformers) {
            true if has_switch(facts) => {
                "Call `model.set_attn_implementation(\"sdpa\")`, and leave `output_attentions` off."
            }
            true => {
                "This model is not known to have a fused attention. Shorter inputs save the most."
            }
            false => {
                "Attend with `torch.nn.functional.scaled_dot_product_attention(query, key, value)`."
            }
        }
        .into()
    },
    estimate: by_dataflow(0.06, apply),
    run_time: Some(RunTime {
        edit: Some(|_, _| String::new()),
        ..switch(
            "Attention that would fall back to matrices gets a form or a dtype that a fused kernel takes. A model of transformers is switched from `eager` to `sdpa`",
        )
    }),
    ..Remedy::DEFAULT
};

fn has_switch(facts: &Facts) -> bool {
    facts.has(Feature::CanFuseAttention) && !facts.has(Feature::CannotFuseAttention)
}

/// Attention is a product, a softmax of its size, and a product that reads that.
fn apply(workload: &Workload, draft: &mut Draft, _: &Facts, _: &str) -> Applied {
    let size = |dims: &[u64]| (product(dims) as u64, dims.last().copied());
    let (mut first, mut has_softmax) = (None, false);
    for (id, call) in workload.forward_calls() {
        let Some(result) = workload.result(call) else { continue };
        let scores =
            first.map(|(_, scores): (CallId, BlockId)| size(workload.blocks[scores].dims()));
        has_softmax |=
            call.is(Trait::IsSoftmax) && Some(size(workload.blocks[result].dims())) == scores;
        if !call.is(Trait::MultipliesMatrices) {
            continue;
        }
        let reads_weights =
            has_softmax && call.inputs.iter().any(|it| Some(size(&it.dims)) == scores);
        if let Some((start, matrix)) = first.filter(|_| reads_weights) {
            // The scores go, with all of their size that is made of them, and those tensors' gradients.
            let nodes = (start + 1..=id).flat_map(|it| workload.backward(it)).copied();
            let made = (start + 1..id).chain(nodes).flat_map(|it| &workload.calls[it].made);
            for &block in made
                .chain([&matrix])
                .filter(|&&it| Some(size(workload.blocks[it].dims())) == scores)
            {
                draft.blocks[block].resize(0.0);
            }
            save_result(workload, draft, id);
        }
        (first, has_softmax) = (Some((id, result)), false);
    }
    Ok(())
}

/// The kernel saves its result, and lays it out so that the heads are joined with no copy.
fn save_result(workload: &Workload, draft: &mut Draft, id: CallId) -> Option<()> {
    let result = workload.result(&workload.calls[id])?;
    let next = &workload.calls[*workload.readers(result).first()?];
    if let [copy] = next.made[..]
        && (next.origin.traits - PLACE).is_empty()
        && next.inputs.len() == 1
    {
        draft.merge(copy, result, workload.readers(copy));
    }
    let (node, input) = (*workload.backward(id).first()?, draft.whole(result));
    draft.calls[node].inputs.push(input);
    let block = &mut draft.blocks[result];
    (block.died, block.role) = (block.died.max(workload.backward_end(id)?), Role::Activations);
    block.origin.traits.insert(Trait::IsFreedByGraph);
    Some(())
}
