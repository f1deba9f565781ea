use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "in-place",
    label: "in-place activations",
    summary: "Run ReLU and its relatives in place",
    needs: &[SHAPES],
    conditions: &[OWN_CODE],
    words: |_, _| {
        "Give each ReLU, LeakyReLU or ELU `inplace=True`, unless its input is used again.".into()
    },
    estimate: by_dataflow(0.02, apply),
    ..Remedy::DEFAULT
};

/// The result takes its input's place, where no other call reads that afterwards.
fn apply(workload: &Workload, draft: &mut Draft, _: &Facts, _: &str) -> Applied {
    for (id, call) in workload.forward_calls().filter(|(_, call)| call.is(Trait::CanRunInPlace)) {
        let Some((input, result)) =
            draft.calls[id].inputs.first().cloned().zip(workload.result(call))
        else {
            continue;
        };
        let is_done = |&reader: &CallId| reader <= id || workload.calls[reader].forward == Some(id);
        if input.share == 1.0 && workload.readers(input.block).iter().all(is_done) {
            draft.merge(result, input.block, workload.readers(result));
        }
    }
    Ok(())
}
