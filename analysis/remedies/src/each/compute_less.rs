use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "compute-less",
    label: "only the part that is read",
    summary: "Compute only the part of a result that is read",
    words: |facts, _| {
        let logits = "If these are logits and at most the last position's are used, pass `logits_to_keep=1`. Otherwise compute only the part that is used.";
        let words = [(Transformers, logits)];
        facts.pick(
            if facts.has(Feature::TakesLogitsToKeep) { &words } else { &[] },
            "Select the part that is used first, and compute only that.",
        )
    },
    ..Remedy::DEFAULT
};
