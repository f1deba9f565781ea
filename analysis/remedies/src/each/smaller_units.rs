use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "smaller-units",
    label: "smaller sharded units",
    summary: "Gather less of the model at a time",
    conditions: &[Condition { text: "a run under FSDP", holds: |facts, _| facts.uses(Fsdp) }],
    shrinks: &[Role::Communication],
    words: |_, _| {
        "Call `fully_shard` on each block and not only on the whole model, with `reshard_after_forward=True`.".into()
    },
    ..Remedy::DEFAULT
};
