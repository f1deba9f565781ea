use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "evaluation-batch",
    label: "a smaller evaluation batch",
    summary: "Give validation or testing a smaller batch",
    conditions: &[Condition {
        text: "a run that trains, and needs the most while it evaluates",
        holds: |it, _| it.is_worst_in_evaluation(),
    }],
    shrinks: &[Role::Activations, Role::Inputs, Role::Temporaries],
    words: |facts, _| {
        let words = [(Trainer, "This step does not train. Lower `per_device_eval_batch_size`.")];
        facts.pick(&words, "This step does not train. Give validation or testing a smaller batch.")
    },
    ..Remedy::DEFAULT
};
