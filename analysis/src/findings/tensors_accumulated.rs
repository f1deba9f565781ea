//! Detached tensors pile up.

use whyoom_trace::Origin;

use super::{Case, Finding, Kind, Severity, edits, growth};
use crate::{digest::Growth, words::number};

pub fn find(case: &Case, _: &[Finding]) -> Vec<Finding> {
    let mut found: Vec<Finding> = growth::leaks(case, Kind::TensorsAccumulated)
        .map(|growth| describe(case, growth))
        .collect();
    // Growth towards a stated bound is no leak, but the user may not know where it ends.
    let filling =
        case.device.growths.iter().filter(|one| !one.levelled_off && !case.device.leaks(one));
    for (growth, bound) in filling.filter_map(|one| Some((one, one.max_length?))) {
        if case.severity_of(growth.bytes).is_some() {
            found.push(Finding {
                severity: Severity::Advice,
                summary: format!(
                    "{} is still filling up, towards its limit of {} items: {}.",
                    growth::holder_name(growth),
                    number(bound),
                    growth::rate(growth)
                ),
                fix: "Check that the full buffer fits, or keep it on the CPU.".into(),
                ..growth::finding(
                    case,
                    growth,
                    Kind::TensorsAccumulated,
                    "A bounded buffer is still growing",
                )
            });
        }
    }
    found
}

fn describe(case: &Case, growth: &Growth) -> Finding {
    let found =
        growth::finding(case, growth, Kind::TensorsAccumulated, "Tensors pile up, step after step");
    let (holder, rate) = (growth::holder_name(growth), growth::rate(growth));
    let (summary, fix, edit) = if case.digest.environment.origin != Origin::Hooks
        && growth.holder.is_none()
    {
        let summary = format!(
            "Blocks from the same lines survive step after step: {rate}. This file cannot tell what holds them, or whether it is a graph."
        );
        (
            summary,
            "Look for a list or a running sum that keeps these results. `whyoom run` would name it.",
            None,
        )
    } else if growth.pinned_ratio >= growth::PINNING_RATIO {
        let summary = format!(
            "{holder} collects small views, and each keeps its whole tensor alive, {:.0} times its own size: {rate}.",
            growth.pinned_ratio
        );
        (
            summary,
            "Store a copy of the view, with `.clone()`.",
            edits::call_on_added(found.locations.first(), "clone"),
        )
    } else if growth.concatenates {
        let summary = format!(
            "{holder} is joined into an ever larger tensor, and needs twice its size each time: {rate}."
        );
        (
            summary,
            "Reduce each batch first, say with `argmax` or a running metric, or move it to the CPU.",
            None,
        )
    } else {
        let on_gpu = case.device.device != whyoom_trace::Device::Cpu;
        let edit = edits::call_on_added(found.locations.first(), "cpu").filter(|_| on_gpu);
        let fix = "Keep only what you need: reduce it to a number, move it to the CPU, or clear the container once it has been used.";
        (format!("{holder} keeps tensors from every step: {rate}."), fix, edit)
    };
    Finding { summary, fix: fix.into(), edit, ..found }
}
