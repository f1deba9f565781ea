//! A rare step needs far more than the usual one.

use whyoom_trace::Phase;

use super::{Case, Finding, Kind, MARKED_BYTES, MARKED_SHARE, Severity, locations, path};
use crate::words::{self, code, count, list, size};

/// A spike is this many times what the step would have needed as one of the higher usual ones.
const SPIKE_RATIO: f64 = 1.5;
/// For a step that died, whose true height is unknown.
const FATAL_SPIKE_RATIO: f64 = 1.2;
/// More such steps than this share are the run's normal state.
const RARE_SHARE: f64 = 0.34;

pub fn find(case: &Case, found: &[Finding]) -> Vec<Finding> {
    let device = case.device;
    let (Some(usual), Some(high)) = (&device.usual, &device.unusual) else { return Vec::new() };
    let expected = usual.expected_peak(&high.step);
    let extra = high.step.peak.saturating_sub(expected);
    let died = device.oom.as_ref().is_some_and(|oom| oom.moment.step == Some(high.step.index));
    let is_spike = words::ratio(high.step.peak, expected)
        >= if died { FATAL_SPIKE_RATIO } else { SPIKE_RATIO }
        && extra >= MARKED_BYTES / 4
        && words::ratio(extra, device.peak_allocated) >= MARKED_SHARE / 2.0
        && words::ratio(high.like_it, case.digest.steps) <= RARE_SHARE;
    // The optimizer's first step makes its state, and under gradient accumulation its steps are rare.
    let is_routine = high.step.peak_phase == Phase::Optimizer
        || (high.step.index == 0 && high.inputs == usual.inputs);
    let explains = |one: &Finding| {
        one.severity == Severity::Problem
            && matches!(one.kind, Kind::GradInEval | Kind::Workspace | Kind::Fragmentation)
    };
    let joins_a_pile =
        device.growths.iter().any(|growth| growth.concatenates && growth.bytes >= extra / 2);
    // Nothing was larger than usual but the request that failed, which is another finding.
    let is_one_request = died && high.changes.is_empty();
    if !is_spike || is_one_request || is_routine || joins_a_pile || found.iter().any(explains) {
        return Vec::new();
    }
    let shapes = |inputs: &[String]| list(inputs.iter().map(|shape| code(shape)));
    let same_inputs = high.inputs == usual.inputs || high.inputs.is_empty();
    let cause = match () {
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
    let from_to = |before, after| format!("from {} to {}", size(before), size(after));
    let mut jumps =
        format!("It is allocated memory that jumps, {}.", from_to(usual.step.peak, high.step.peak));
    if high.step.reserved > 0 {
        jumps +=
            &format!(" Reserved follows it, {}.", from_to(usual.step.reserved, high.step.reserved));
    }
    if let Some(least) = device.least_outside {
        jumps += &format!(" Memory outside PyTorch goes {}.", from_to(least, case.outside()));
    }
    let mut evidence = vec![jumps];
    evidence.extend(high.changes.iter().take(3).map(|(now, usually)| {
        let before = if usually.blocks == 0 {
            "nothing".into()
        } else {
            format!("{} {}", size(usually.bytes), code(&usually.shape))
        };
        format!(
            "{} makes {} {}, usually {before}.",
            code(&now.place.label()),
            size(now.bytes),
            code(&now.shape)
        )
    }));
    if high.step.nodes_made > 0 && high.step.nodes_made <= usual.step.nodes_made {
        evidence.push(format!(
            "Its graph is no larger than the usual {}, so the network is not being copied.",
            count(usual.step.nodes_made, "node")
        ));
    }
    let largest = high.changes.first().map(|(now, _)| now);
    let fix = match same_inputs {
        true => "Bound the size of what these lines make, or process it in pieces.",
        false => {
            "Cap the size of an input by cropping or truncating, or put fewer of the large ones in a batch."
        }
    };
    vec![Finding {
        bytes: extra,
        holder: high.moment.holders.first().and_then(|share| path(&share.holder)),
        locations: locations(largest.iter().flat_map(|share| {
            share.place.innermost().into_iter().chain(share.place.outside_model())
        })),
        summary: format!(
            "{} needs {}{}, where the usual step needs {}. {} like it in {}.{cause}",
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
        ),
        fix: fix.into(),
        saves: Some(extra),
        evidence,
        position: Some(high.step.peak_at),
        ..case.finding(
            Kind::Spike,
            Severity::Problem,
            "A rare step needs far more memory than the others",
        )
    }]
}
