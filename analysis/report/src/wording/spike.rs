//! A rare step needs far more than the usual one.

use whyoom_model::digest::{SiteChange, Unusual, Usual};
use whyoom_remedies::{Facts, each::evaluation_batch};
use whyoom_rules::Case;
use whyoom_trace::Shape;

use crate::{
    finding::Finding,
    words::{self, code, count, list, size},
};

pub fn describe(found: Finding, case: Case, usual: &Usual, high: &Unusual, died: bool) -> Finding {
    let shapes = |inputs: &[Shape]| list(inputs.iter().map(|shape| code(&shape.to_string())));
    let same_inputs = high.inputs == usual.inputs || high.inputs.is_empty();
    let inputs = match () {
        () if high.inputs.is_empty() || usual.inputs.is_empty() => String::new(),
        () if same_inputs => format!(
            " Its inputs were the usual {}, so the sizes depend on the data's values or on a branch.",
            shapes(&usual.inputs)
        ),
        () => format!(
            " Its inputs were {}, against the usual {}.",
            shapes(&high.inputs),
            shapes(&usual.inputs)
        ),
    };
    let summary = format!(
        "{} needs {}{}, where the usual step needs {}. {} like it in {}.{inputs}",
        words::capitalized(&words::step(high.step.index)),
        if died { "at least " } else { "" },
        size(high.step.peak),
        size(usual.step.peak),
        if high.like_it == 1 {
            "There is no other".into()
        } else {
            format!("There are {}", words::number(high.like_it))
        },
        count(case.digest.steps, "step"),
    );
    let fix = match () {
        () if !high.step.trains() && usual.step.trains() => {
            &evaluation_batch::REMEDY.text(&Facts::of(case.digest, case.device))
        }
        () if same_inputs => "Bound the size of what these lines make, or process it in pieces.",
        () => {
            "Cap the size of an input by cropping or truncating, or put fewer of the large ones in a batch."
        }
    };
    let mut evidence = vec![what_jumps(case, usual, high, died)];
    evidence.extend(high.changes.iter().take(3).map(change));
    if high.step.nodes_made > 0 && high.step.nodes_made <= usual.step.nodes_made {
        evidence.push(format!(
            "Its graph is no larger than the usual {}, so the network is not being copied.",
            count(usual.step.nodes_made, "node")
        ));
    }
    Finding {
        title: "A rare step needs far more memory than the others".into(),
        summary,
        fix: fix.into(),
        evidence,
        ..found
    }
}

fn what_jumps(case: Case, usual: &Usual, high: &Unusual, died: bool) -> String {
    let from_to = |before, after| format!("from {} to {}", size(before), size(after));
    let allocated = if died { high.moment.allocated } else { high.step.peak };
    let mut text = match allocated > usual.step.peak {
        true => {
            format!("It is allocated memory that jumps, {}.", from_to(usual.step.peak, allocated))
        }
        false => format!("{} was allocated when the request failed.", size(allocated)),
    };
    if high.step.reserved > 0 {
        text += &format!(" Reserved goes {}.", from_to(usual.step.reserved, high.step.reserved));
    }
    if let Some(least) = case.device.least_outside {
        text += &format!(" Memory outside PyTorch goes {}.", from_to(least, case.outside()));
    }
    text
}

fn change(SiteChange { now, usually }: &SiteChange) -> String {
    let before = if usually.blocks == 0 { "nothing".into() } else { words::tensor(usually) };
    format!("{} makes {}, usually {before}.", code(&words::place(&now.place)), words::tensor(now))
}
