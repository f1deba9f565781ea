//! A language model's memory while it generates.

use whyoom_model::digest::Role;
use whyoom_rules::Case;

use crate::words::{count, number, size};

/// Weights, the cache and its rate, the prefill, and the context at which the device is full.
pub fn budget(case: Case) -> Option<String> {
    let cache = case.device.cache.as_ref().filter(|_| case.digest.training_steps == 0)?;
    let moment = case.device.worst();
    let (weights, per_token) = (moment.breakdown[Role::Parameters], cache.bytes_per_token());
    let mut text = format!(
        "The weights take {}. The key-value cache {} {} for {} of {}, which is {}{} a token.",
        size(weights),
        if cache.is_partial { "had reached" } else { "takes" },
        size(cache.bytes),
        count(cache.sequences, "sequence"),
        count(cache.tokens, "token"),
        if cache.is_partial { "at least " } else { "" },
        size(per_token)
    );
    let passing = moment.allocated.saturating_sub(weights + cache.bytes);
    if passing > moment.allocated / 20 && is_prefill(case) {
        text += &format!(" The prefill needs {} more while it reads the prompt.", size(passing));
    }
    if let Some(tokens) =
        case.room().and_then(|room| room.saturating_sub(weights).checked_div(per_token))
    {
        let bound = if cache.is_partial { "at most" } else { "about" };
        text += &format!(
            " Weights and cache alone fill the device at a context of {bound} {} tokens.",
            number(tokens)
        );
    }
    Some(text)
}

/// Whether the worst moment is in a step that reads a prompt, and not in one that adds a token.
pub fn is_prefill(case: Case) -> bool {
    use whyoom_model::digest::StepKind::Decode;
    let (index, steps) = (case.device.worst().step.unwrap_or(0), &case.device.steps);
    let step = steps.iter().rfind(|step| step.index <= index);
    case.device.cache.as_ref().is_some_and(|cache| {
        cache.is_partial
            || (case.device.oom.is_none() && step.is_some_and(|step| step.kind != Decode))
    })
}
