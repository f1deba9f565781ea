use rustc_hash::FxHashSet;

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
    estimate: Some(Estimate { error: 0.06, apply }),
    ..Remedy::DEFAULT
};

fn has_switch(facts: &Facts) -> bool {
    facts.has(Feature::CanFuseAttention) && !facts.has(Feature::CannotFuseAttention)
}

/// Attention is a product, a softmax of its size, and a product that reads that. Every tensor of the
/// softmax's size then goes, the gradients too.
fn apply(workload: &Workload, draft: &mut Draft, _: &Facts, _: &str) -> Applied {
    let size = |dims: &[u64]| (product(dims) as u64, dims[dims.len().saturating_sub(2)..].to_vec());
    let (mut scores, mut weights, mut matrices) = (None, None, FxHashSet::default());
    for (id, call) in workload.forward_calls() {
        let result = workload.result(call).map(|id| size(workload.blocks[id].dims()));
        if call.is(Trait::MultipliesMatrices) {
            let read = weights
                .take()
                .filter(|it| call.inputs.iter().any(|input| size(&input.dims) == *it));
            if let Some(matrix) = read {
                matrices.insert((call.origin.step, matrix));
                save_result(workload, draft, id);
            }
            scores = result;
        } else if call.is(Trait::IsSoftmax) && result == scores {
            weights = result;
        }
    }
    for block in draft.blocks.iter_mut().filter(|it| it.follows_batch() && it.dims().len() > 2) {
        if matrices.contains(&(block.origin.step, size(block.dims()))) {
            block.resize(0.0);
        }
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
