use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "smaller-cache",
    label: "a smaller key-value cache",
    summary: "Keep fewer keys and values on the GPU",
    conditions: &[GENERATION],
    shrinks: &[Role::KvCache],
    words: |facts, _| {
        let words = [(
            Transformers,
            "Give `generate()` the argument `cache_implementation=\"offloaded\"`, which keeps the cache on the CPU.",
        )];
        facts.pick(&words, "Keep the caches of the layers that are not running on the CPU.")
    },
    run_time: Some(switch("`generate` keeps its key-value cache on the host")),
    ..Remedy::DEFAULT
};
