//! A language model's memory while it generates.

use whyoom_model::digest::{Role, StepKind};
use whyoom_rules::Case;

use crate::words::{count, number, size};

/// The prefill's own memory is mentioned from a twentieth of all that is allocated.
const NEGLIGIBLE_PREFILL_DIVISOR: u64 = 20;

/// A paragraph on the weights, the key-value cache and its cost per token, the prefill, and the
/// length of context at which the device is full. `None` unless the run generates with a cache and
/// does not train.
pub fn budget(case: Case) -> Option<String> {
    let cache = case.device.cache.as_ref().filter(|_| case.digest.training_steps == 0)?;
    let moment = case.device.worst();
    let (weights, per_token) = (moment.breakdown[Role::Parameters], cache.bytes_per_token());
    let mut text = format!(
        "The weights take {}. The key-value cache {} {} for {} of {}, which is {}{} a token.",
        size(weights),
        if cache.is_partial { "had reached" } else { "needs" },
        size(cache.bytes),
        count(cache.sequences, "sequence"),
        count(cache.tokens, "token"),
        if cache.is_partial { "at least " } else { "" },
        size(per_token)
    );
    let temporaries =
        moment.allocated.saturating_sub(weights + cache.bytes.saturating_sub(cache.to_come));
    if temporaries > moment.allocated / NEGLIGIBLE_PREFILL_DIVISOR && is_prefill(case) {
        text +=
            &format!(" The prefill needs {} more while it reads the prompt.", size(temporaries));
    }
    // Extending the cache copies one block at a time, so the largest block counts twice.
    let with_copy = per_token + cache.largest_block / cache.tokens.max(1);
    let tokens = case.room().and_then(|room| room.saturating_sub(weights).checked_div(with_copy));
    if let Some(tokens) = tokens.filter(|_| !cache.is_partial) {
        text +=
            &format!(" Decoding fills the device at a context of about {} tokens.", number(tokens));
    }
    Some(text)
}

/// Whether the worst moment is in a step that reads a prompt, and not in one that adds a token.
fn is_prefill(case: Case) -> bool {
    let index = case.device.worst().step.unwrap_or(0);
    let step = case.device.steps.iter().rfind(|step| step.index <= index);
    step.is_some_and(|step| step.kind != StepKind::Decode)
}
