use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "clear-results",
    label: "results that are cleared",
    summary: "Keep less of each step's results",
    words: |facts, _| {
        let words = [
            (
                Torchmetrics,
                "Call the metric's `reset()` after `compute()`, or build it with `compute_on_cpu=True`.",
            ),
            (
                Lightning,
                "Store only what you need, or let `log(on_epoch=True)` average it. Clear the list in `on_train_epoch_end` or `on_validation_epoch_end`.",
            ),
        ];
        match facts.is_on_cpu() {
            true if facts.uses(Torchmetrics) => "Call the metric's `reset()` after `compute()`.".into(),
            true => facts.pick(&words, "Keep only what you need: reduce it to a number, or clear the container once it has been used."),
            false => facts.pick(&words, "Keep only what you need: reduce it to a number, move it to the CPU, or clear the container once it has been used."),
        }
    },
    ..Remedy::DEFAULT
};
