//! The Autograd view: backward calls, and the graphs that outlive their steps.

use whyoom_model::digest::{BackwardCall, DeviceDigest, Digest, Growth};

use crate::words::{self, count, size};

fn growing_graphs(device: &DeviceDigest) -> impl Iterator<Item = &Growth> {
    device.growths.iter().filter(|growth| growth.has_graph)
}

/// For each of the device's steps, the bytes that earlier steps' graphs still keep at its start.
/// `None` if no graphs pile up.
pub fn retained_by_step(device: &DeviceDigest) -> Option<Vec<u64>> {
    let first_step = growing_graphs(device).map(|growth| growth.first_step).min()?;
    let total: u64 = growing_graphs(device).map(|growth| growth.bytes).sum();
    let before_growth = device.steps.iter().rfind(|step| step.index <= first_step);
    let base = before_growth.map_or(0, |step| step.at_start);
    Some(device.steps.iter().map(|step| step.at_start.saturating_sub(base).min(total)).collect())
}

/// A sentence for each holder of old graphs, then one on the current graph at the OOM or the peak.
pub fn retained(digest: &Digest, device: &DeviceDigest) -> Vec<String> {
    let old = growing_graphs(device).map(|growth| {
        let holder = growth
            .holder
            .as_ref()
            .map_or("Something unknown".into(), |holder| words::code(&words::path(&holder.path)));
        format!(
            "{holder} retains graphs of {}, with {}.",
            size(growth.bytes),
            count(growth.nodes, "node")
        )
    });
    let moment = device.worst();
    let name = if device.oom.is_some() { "At the OOM" } else { "At the peak" };
    let current = format!(
        "{name}, {}, that step's own graph has saved {}.",
        words::when(digest, moment),
        size(moment.breakdown.activations)
    );
    old.chain([current]).collect()
}

pub fn backward_call(call: &BackwardCall) -> String {
    let option = if call.create_graph {
        ", with `create_graph`"
    } else if call.retain_graph {
        ", with `retain_graph`"
    } else {
        ""
    };
    let line = call.place.innermost().map_or("Backward".into(), words::line);
    format!("{line} ran {}{option}.", count(call.count, "time"))
}
