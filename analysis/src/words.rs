//! Small pieces of the report's sentences.

use whyoom_trace::{Bytes, Phase, text::printable};

use crate::digest::{Digest, Moment};

/// Text from the trace, as inline code. Renderers rely on all such text going through here.
pub fn code(text: &str) -> String {
    const LONGEST: usize = 160;
    let short: String = text.chars().take(LONGEST).collect();
    let more = if short.len() < text.len() { "…" } else { "" };
    format!(
        "`{}{more}`",
        if short.trim().is_empty() { "?".into() } else { printable(&short).replace('`', "'") }
    )
}

/// A version or a GPU's name from the trace, cut down to what no renderer treats specially.
pub fn plain(text: &str) -> String {
    text.chars()
        .take(60)
        .filter(|c| c.is_ascii_alphanumeric() || " .+-_".contains(*c))
        .collect::<String>()
        .replace("www.", "")
}

pub fn size(bytes: u64) -> String {
    Bytes(bytes).to_string()
}

/// With separators: `12,345`.
pub fn number(value: u64) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `1 step`, `2 steps`.
pub fn count(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

pub fn ratio(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * ratio(part, whole))
}

/// With its sign: `+3.00 MiB`.
pub fn change(before: u64, after: u64) -> String {
    match before.cmp(&after) {
        std::cmp::Ordering::Less => format!("+{}", size(after - before)),
        std::cmp::Ordering::Equal => "same".into(),
        std::cmp::Ordering::Greater => format!("-{}", size(before - after)),
    }
}

/// `a, b and c`.
pub fn list(items: impl IntoIterator<Item = String>) -> String {
    let mut items: Vec<String> = items.into_iter().collect();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}

pub fn phase(phase: Phase) -> &'static str {
    match phase {
        Phase::Forward => "the forward pass",
        Phase::Backward => "the backward pass",
        Phase::Optimizer => "the optimizer step",
        Phase::DataLoader => "data loading",
        Phase::Earlier => "what ran before the recording",
    }
}

/// People count steps from 1.
pub fn step(index: u64) -> String {
    format!("step {}", number(index.saturating_add(1)))
}

/// Such as `in the forward pass of step 12 (epoch 2)`.
pub fn when(digest: &Digest, moment: &Moment) -> String {
    match moment.step {
        None if digest.steps > 0 => "before the first step".into(),
        None => format!("at event {}", number(moment.position)),
        Some(index) if digest.epochs > 1 => format!(
            "in {} of {} (epoch {})",
            phase(moment.phase),
            step(index),
            moment.epoch.saturating_add(1)
        ),
        Some(index) => format!("in {} of {}", phase(moment.phase), step(index)),
    }
}

pub fn capitalized(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().map(|first| first.to_uppercase().chain(letters).collect()).unwrap_or_default()
}
