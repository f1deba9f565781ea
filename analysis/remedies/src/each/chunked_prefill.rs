use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "chunked-prefill",
    label: "a prompt in pieces",
    summary: "Feed the prompt to the model in pieces",
    conditions: &[GENERATION],
    shrinks: &[Role::Temporaries, Role::Activations],
    words: |facts, tokens| {
        let tokens = if tokens.is_empty() { "512" } else { tokens };
        let words = [(
            Transformers,
            format!(
                "Give `generate()` the argument `prefill_chunk_size={tokens}`, so that it reads the prompt in pieces."
            ),
        )];
        facts.pick(&words, "Feed the prompt to the model in pieces.".into())
    },
    run_time: Some(RunTime {
        value: "N",
        parse: |text| whole_number(text, 1, 1 << 24),
        does: "`generate` reads its prompt N tokens at a time",
        edit: None,
    }),
    ..Remedy::DEFAULT
};
