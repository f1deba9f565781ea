use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "no-cache",
    label: "no key-value cache",
    summary: "Keep no keys and values where no further token is generated",
    words: |facts, _| {
        let words = [(Transformers, "Pass `use_cache=False`.")];
        facts.pick(
            if facts.has(Feature::TakesUseCache) { &words } else { &[] },
            "Do not keep keys and values when no further token is generated.",
        )
    },
    ..Remedy::DEFAULT
};
