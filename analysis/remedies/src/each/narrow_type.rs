use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "narrow-type",
    label: "the narrow type",
    summary: "Leave tensors in the type that they came in",
    results: Results::Changed,
    cures: |kind, _| kind == Kind::NeedlessPrecision,
    words: |facts, _| {
        let peft = "Leave this line's conversion out. If it is `prepare_model_for_kbit_training`, call `model.gradient_checkpointing_enable()` and `model.enable_input_require_grads()` in its place.";
        facts.pick(&[(Peft, peft)], "Leave this line's conversion out.")
    },
    ..Remedy::DEFAULT
};
