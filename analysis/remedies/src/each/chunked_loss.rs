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
    estimate: by_dataflow(0.04, apply),
    run_time: Some(switch(
        "A wide last layer and its `cross_entropy` take an eighth of the tokens at a time",
    )),
    ..Remedy::DEFAULT
};

/// The head is a step's last layer, if it is linear and a loss follows it.
fn apply(workload: &Workload, draft: &mut Draft, _: &Facts, _: &str) -> Applied {
    let is_layer = |call: &Call| call.is(Trait::IsLinear) || call.is(Trait::Convolves);
    let mut head = None;
    for (id, call) in
        workload.calls.iter().enumerate().filter(|(_, it)| it.origin.phase == Phase::Forward)
    {
        if is_layer(call) {
            head = call.is(Trait::IsLinear).then_some(id);
        } else if head.is_some() && (call.is(Trait::StartsLoss) || call.is(Trait::RunsInFull)) {
            let is_last = !workload.calls[id..]
                .iter()
                .take_while(|it| it.origin.phase == Phase::Forward)
                .any(is_layer);
            if let Some(head) = head.take().filter(|_| is_last) {
                chunk(workload, draft, head);
            }
        }
    }
    Ok(())
}

/// The logits, all that is made of them, and their gradients exist for one chunk at a time. The
/// head's own gradient is summed over the chunks, and so is there from the start of backward.
fn chunk(workload: &Workload, draft: &mut Draft, head: CallId) -> Option<()> {
    let (logits, nodes) =
        (&workload.blocks[workload.result(&workload.calls[head])?], workload.backward(head));
    let (classes, calls) = (*logits.dims().last()?, &workload.calls[head..=*nodes.last()?]);
    let tokens =
        product(logits.dims()) / (classes as f64 * workload.step(&logits.origin).batch as f64);
    (tokens >= CHUNKS as f64).then_some(())?;
    let (start, end) =
        (workload.start(calls.iter().find(|it| !it.is_forward())?), calls.last()?.end + 1);
    for (call, &id) in calls.iter().flat_map(|call| call.made.iter().map(move |id| (call, id))) {
        let block = &workload.blocks[id];
        if block.dims().contains(&classes) && block.follows_batch() {
            draft.blocks[id].resize(1.0 / CHUNKS as f64);
            draft.blocks[id].died = block.died.min(end);
        } else if block.dims().contains(&classes) && call.forward == Some(head) {
            let mut sum = block.temporary(start, end);
            sum.set_dtype(logits.dtype);
            draft.add(sum);
        }
    }
    Some(())
}
