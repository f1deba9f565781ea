use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "no-layer-outputs",
    label: "no results of inner layers",
    summary: "Do not collect the results of the model's layers",
    words: |facts, _| {
        let words = [(
            Transformers,
            "Pass `output_hidden_states=False` and `output_attentions=False`. For one layer's result, use a forward hook.",
        )];
        facts.pick(&words, "Keep only the results that are used.")
    },
    ..Remedy::DEFAULT
};
