use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "fewer-predictions",
    label: "fewer kept predictions",
    summary: "Reduce each batch's predictions before they are collected",
    words: |facts, _| {
        let trainers = "Set `eval_accumulation_steps=1`, which moves them to the CPU, or pass `preprocess_logits_for_metrics` to keep only what your metric needs.";
        let on_cpu = "Pass `preprocess_logits_for_metrics` to keep only what your metric needs.";
        match facts.is_on_cpu() {
            true => facts.pick(&[(Trainer, on_cpu)], "Reduce each batch first, say with `argmax` or a running metric."),
            false => facts.pick(&[(Trainer, trainers)], "Reduce each batch first, say with `argmax` or a running metric, or move it to the CPU."),
        }
    },
    ..Remedy::DEFAULT
};
