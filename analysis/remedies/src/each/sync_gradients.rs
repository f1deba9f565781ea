use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "sync-gradients",
    label: "a reduction after each batch",
    summary: "Reduce and shard gradients after every batch, also while they accumulate",
    conditions: &[Condition { text: "a run under FSDP", holds: |facts, _| facts.uses(Fsdp) }],
    cures: |kind, _| kind == Kind::UnshardedGradients,
    words: |facts, _| {
        let words = [
            (
                Trainer,
                "Set `accelerator_config={\"gradient_accumulation_kwargs\": {\"sync_each_batch\": True}}`.",
            ),
            (
                Accelerate,
                "Give the Accelerator `gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=N, sync_each_batch=True)` in place of `gradient_accumulation_steps=N`.",
            ),
        ];
        facts.pick(&words, "Synchronise after every batch: take out the call that puts it off, such as `no_sync()` or `set_requires_gradient_sync(False)`.")
    },
    ..Remedy::DEFAULT
};
