//! How much of the program a rehearsal has run, and what it left out.

use serde_json::{Value, json};
use whyoom_model::digest::Digest;
use whyoom_trace::{RemarkKind::*, ShortLoop};

use super::remarks::{lines, place};
use crate::words::{code, count, list, number, size};

/// The loops that the report describes. The JSON has more.
const MOST_LOOPS: usize = 4;

/// Whether the program ran from its start to its end, with no step left out.
pub fn is_whole(digest: &Digest) -> bool {
    let was_ended = [Settled, Unsettled, Limited, OutOfTime, FailedAfterShortLoop];
    digest.ran_well()
        && digest.short_loops.is_empty()
        && !was_ended.into_iter().any(|kind| digest.has_remark(kind))
}

/// The kinds of work that the rehearsal has seen.
pub fn activities(digest: &Digest) -> Vec<&'static str> {
    let trains = digest.training_steps > 0;
    let generates = digest.decode_steps > 0 || digest.has_remark(Generated);
    let has_other_steps = digest.steps > digest.training_steps;
    let evaluates =
        digest.short_loops.iter().any(|it| !it.trains) || (has_other_steps && !generates);
    let all = [
        (trains, "training"),
        (evaluates, if trains { "evaluation" } else { "inference" }),
        (generates, "generation"),
        (digest.has_remark(Saved), "saving"),
    ];
    all.into_iter().filter(|(is_seen, _)| *is_seen).map(|(_, name)| name).collect()
}

/// The sentences that limit a "fits", each followed by a space. Empty if nothing does.
pub fn in_brief(digest: &Digest) -> String {
    let reached = list(activities(digest).into_iter().map(String::from));
    let sentences = [
        (!is_whole(digest) && !reached.is_empty()).then(|| format!("The rehearsal covered {reached}, and not every step. ")),
        digest.failure_after_short_loop().map(|it| format!("It ended with {}, with and without the changes, perhaps only because a loop was cut short. ", code(it))),
        (digest.has_remark(Unsettled) || digest.has_remark(OutOfTime)).then(|| ending(digest)).flatten().map(|it| it + " "),
        lines(digest, Shape).map(|at| format!("Made-up values decided a shape at {at}, so a real run may need more. ")),
    ];
    sentences.into_iter().flatten().collect()
}

pub fn paragraphs(digest: &Digest) -> Vec<String> {
    let mut all: Vec<String> = Vec::new();
    for paragraph in digest.short_loops.iter().map(|it| short_loop(digest, it)) {
        if all.len() < MOST_LOOPS && !all.contains(&paragraph) {
            all.push(paragraph);
        }
    }
    all.extend(lines(digest, SkippedTokens).map(|at| {
        format!(
            "Generation at {at} was taken to its limit of tokens, and those in the middle were skipped. A real answer may end sooner."
        )
    }));
    all.extend(ending(digest));
    all
}

/// Why the rehearsal ended where it did, and what it may have missed.
fn ending(digest: &Digest) -> Option<String> {
    let steps = count(digest.training_steps, "training step");
    let why = if let Some(exception) = digest.failure_after_short_loop().map(code) {
        format!(
            "The program then failed with {exception}, perhaps only because a loop had been cut short."
        )
    } else if digest.has_remark(OutOfTime) {
        "That run did not end, and was stopped at whyoom's time limit.".into()
    } else if digest.has_remark(Settled) {
        format!("It stopped after {steps}, as they had begun to repeat.")
    } else if digest.has_remark(Unsettled) {
        format!("It stopped after {steps}, and the peak had not settled.")
    } else if digest.has_remark(Limited) {
        "It stopped where `--steps` said.".into()
    } else if digest.short_loops.is_empty() || !digest.ran_well() {
        return None;
    } else {
        return Some(
            "The program then ran to its end. What it does only at a later step, such as every thousandth, was not reached, and what it makes of all a loop's results was smaller. `--steps all` leaves nothing out.".into(),
        );
    };
    let has_seen_all_rows = digest.short_loops.iter().any(|it| it.trains && it.saw_all);
    let missed = [
        (digest.training_steps > 0 && digest.optimizer_steps == 0, "an optimizer's state"),
        (digest.optimizer_steps == 1, "an optimizer's second step"),
        (digest.training_steps == digest.steps, "validation"),
        (digest.axes.length_varies && !has_seen_all_rows, "a longer batch"),
    ];
    let missed = missed.into_iter().filter(|(is, _)| *is).map(|(_, what)| what.to_owned());
    let missed = Some(list(missed)).filter(|text| !text.is_empty());
    let example = missed.map(|what| format!(", such as {what}")).unwrap_or_default();
    let is_second = digest.devices.iter().any(|device| device.ran_out_before.is_some());
    let gpu = if is_second { " on a GPU that it fits" } else { "" };
    Some(format!("{why} `--steps all`{gpu} would reach the rest of the program{example}."))
}

/// `None` if the loader does not say how many rows a batch has.
fn rows_seen(it: &ShortLoop) -> Option<u64> {
    Some(it.batches_seen.saturating_mul(it.batch_size?).min(it.rows.unwrap_or(u64::MAX)))
}

/// Such as "all 2,000 rows" or "the first 96 batches".
fn seen(it: &ShortLoop) -> String {
    let (seen, all, noun) = match rows_seen(it) {
        Some(rows) => (rows, it.rows, "row"),
        None => (it.batches_seen, it.batches, "batch"),
    };
    match all.filter(|&all| all > seen).map(|all| count(all, noun)) {
        None if it.saw_all => format!("all {}", count(seen, noun)),
        None => format!("the first {}", count(seen, noun)),
        Some(all) if it.saw_all => format!("one epoch's {} of {all}", number(seen)),
        Some(all) if it.is_sampled => format!("a random {} of {all}", number(seen)),
        Some(all) => format!("the first {} of {all}", number(seen)),
    }
}

fn short_loop(digest: &Digest, it: &ShortLoop) -> String {
    let name = if it.trains { "The training loop" } else { "The loop" };
    let at = it.line.as_ref().map(|line| format!(" at {}", place(line))).unwrap_or_default();
    let ran = match it.batches.filter(|&all| all > it.batches_run) {
        Some(all) => format!("{} of its {}", number(it.batches_run), count(all, "batch")),
        None => count(it.batches_run, "batch"),
    };
    let mut text = format!("{name}{at} ran {ran}. whyoom looked at {}", seen(it));
    text += &match it.sizes_vary {
        true if it.largest.is_empty() => ", and ran the largest batch among them.".into(),
        true => format!(
            ", and ran the largest batch among them, {}.",
            code(&format!("{:?}", it.largest))
        ),
        false if it.trains && digest.axes.length_varies => {
            ", and their sizes do not vary. The model's inputs do, so a longer one may come.".into()
        }
        false => ", and their sizes do not vary.".into(),
    };
    if it.sizes_vary && !it.saw_all {
        text += " One of the others may be larger.";
    }
    if it.kept_per_batch > 0 {
        let left_out = it.batches.map(|all| all.saturating_sub(it.batches_run));
        let rest = left_out.map(|batches| size(it.kept_per_batch.saturating_mul(batches)));
        text += &format!(
            " Each batch leaves {} of tensors behind, on the GPU or the host, so the whole loop would need {}more than is counted here.",
            size(it.kept_per_batch),
            rest.map(|rest| format!("{rest} ")).unwrap_or_default()
        );
    }
    text
}

pub fn json(it: &ShortLoop) -> Value {
    json!({
        "file": it.line.as_ref().map(|at| &at.file), "line": it.line.as_ref().map(|at| at.line), "trains": it.trains,
        "batches_run": it.batches_run, "batches_seen": it.batches_seen, "batches": it.batches,
        "rows_seen": rows_seen(it), "rows": it.rows, "saw_all": it.saw_all, "sizes_vary": it.sizes_vary,
        "largest": it.largest, "kept_per_batch": it.kept_per_batch,
    })
}
