use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "chunked-prefill",
    label: "a prompt in pieces",
    summary: "Feed the prompt to the model in pieces",
    conditions: &[GENERATION],
    shrinks: &[Role::Temporaries, Role::Activations],
    words: |facts, _| {
        let words = [(
            Transformers,
            "Give `generate()` the argument `prefill_chunk_size=512`, so that it reads the prompt in pieces.",
        )];
        facts.pick(&words, "Feed the prompt to the model in pieces.")
    },
    ..Remedy::DEFAULT
};
