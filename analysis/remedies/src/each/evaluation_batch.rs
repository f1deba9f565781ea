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
    run_time: Some(RunTime {
        value: "N",
        parse: |text| whole_number(text, 1, 1 << 20),
        does: "The Trainer evaluates at most N samples at a time",
        edit: Some(|_, size| format!("Set `per_device_eval_batch_size={size}`.")),
    }),
    ..Remedy::DEFAULT
};
