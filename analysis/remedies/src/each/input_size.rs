//! Three ways to give another size of input.

use super::prelude::*;
use crate::lengths;

pub const IDS: [&str; 3] = ["input-scale", "seq-len", "image-side"];

const ONLY_SIZE: Condition = Condition {
    text: "no other size of input",
    holds: |facts, _| facts.chosen.iter().filter(|it| IDS[1..].contains(&it.0)).count() < 2,
};
const ERROR: f64 = 0.03;

pub const SCALE: Remedy = Remedy {
    id: IDS[0],
    label: "{}× the image side or sequence length",
    summary: "Multiply an image's side or a sequence's length",
    value: Some(Value { name: "FACTOR", parse: factor, offered: &["0.5"] }),
    needs: &[
        SHAPES,
        Condition { text: "an input with a length or sides", holds: |facts, _| sides(facts) > 0 },
    ],
    results: Results::Changed,
    words: |facts, factor| match sides(facts) {
        1 => format!("Make the sequences {factor} times as long."),
        _ => format!("Make each side of the model's input {factor} times as long."),
    },
    estimate: by_dataflow(ERROR, |workload, draft, facts, value| {
        lengths::resize(workload, draft, &facts.digest.axes, number(value))
    }),
    ..Remedy::DEFAULT
};

pub const SEQUENCE: Remedy = Remedy {
    id: IDS[1],
    label: "sequences of {} tokens",
    summary: "Give the longest sequence this many tokens",
    value: Some(Value { name: "N", parse: |text| whole_number(text, 1, u32::MAX), offered: &[] }),
    needs: &[
        SHAPES,
        ONLY_SIZE,
        Condition { text: "an input that is a sequence", holds: |facts, _| sides(facts) == 1 },
    ],
    words: |_, tokens| format!("Cut sequences to {tokens} tokens."),
    estimate: by_dataflow(ERROR, to_size),
    ..SCALE
};

pub const IMAGE: Remedy = Remedy {
    id: IDS[2],
    label: "an image side of {}",
    summary: "Give an image's longer side this many pixels",
    needs: &[
        SHAPES,
        ONLY_SIZE,
        Condition { text: "an input that is an image", holds: |facts, _| sides(facts) > 1 },
    ],
    words: |_, pixels| format!("Resize images to {pixels} pixels."),
    ..SEQUENCE
};

fn sides(facts: &Facts) -> usize {
    facts.digest.axes.lengths().len()
}

fn to_size(workload: &Workload, draft: &mut Draft, facts: &Facts, value: &str) -> Applied {
    let longest = facts.digest.axes.lengths().into_iter().max().unwrap_or(1).max(1);
    lengths::resize(workload, draft, &facts.digest.axes, number(value) / longest as f64)
}
