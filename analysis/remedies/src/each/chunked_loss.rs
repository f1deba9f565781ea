use super::prelude::*;

/// Into how many parts the tokens are cut.
const CHUNKS: u64 = 8;

pub const REMEDY: Remedy = Remedy {
    id: "chunked-loss",
    label: "a loss in chunks",
    summary: "Compute the last layer and the loss on an eighth of the tokens at a time",
    needs: &[TRAINING, SHAPES],
    conditions: &[OWN_LOOP],
    plan: Some((Cost::Rewriting, &[""])),
    words: |_, _| {
        format!(
            "Compute the last layer and the loss on {CHUNKS} chunks of the tokens, each under `torch.utils.checkpoint.checkpoint`."
        )
    },
    estimate: Some(Estimate { error: 0.04, apply }),
    ..Remedy::DEFAULT
};

/// The logits, all that is made of them, and their gradients exist for one chunk at a time. The
/// last layer's gradient is summed over the chunks, and so is there from the start of backward.
fn apply(workload: &Workload, draft: &mut Draft, _: &Facts, _: &str) -> Applied {
    for (step, calls) in workload
        .calls
        .chunk_by(|a, b| a.origin.step == b.origin.step)
        .scan(0, |first, calls| Some((std::mem::replace(first, *first + calls.len()), calls)))
    {
        let Some(at) = calls
            .iter()
            .rposition(|it| it.is(Trait::IsLinear) && it.origin.phase == Phase::Forward)
        else {
            continue;
        };
        let (head, nodes) = (&calls[at], workload.backward(step + at));
        let Some((logits, &last_node)) =
            workload.result(head).map(|id| &workload.blocks[id]).zip(nodes.last())
        else {
            continue;
        };
        let (Some(&classes), elements) = (logits.dims().last(), product(logits.dims())) else {
            continue;
        };
        if elements < (CHUNKS * workload.step(&head.origin).batch) as f64 * classes as f64 {
            continue;
        }
        let (start, end) = (logits.born, workload.calls[last_node].end);
        let backward_starts =
            calls[at..].iter().find(|it| !it.is_forward()).map_or(end, |it| workload.start(it));
        for (id, block) in
            workload.blocks.iter().enumerate().filter(|(_, it)| (start..=end).contains(&it.born))
        {
            if block.follows_batch() && block.dims().contains(&classes) {
                draft.blocks[id].resize(1.0 / CHUNKS as f64);
                draft.blocks[id].died = block.died.min(end + 1);
            } else if block.dims().contains(&classes)
                && nodes.iter().any(|&node| workload.calls[node].made.contains(&id))
            {
                let mut sum = block.temporary(backward_starts, end + 1);
                sum.set_dtype(logits.dtype);
                draft.add(sum);
            }
        }
    }
    Ok(())
}
