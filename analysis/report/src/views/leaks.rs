//! The Leaks view: how fast each holder grows, and when that fills the device.

use whyoom_model::digest::{DeviceDigest, Digest, Growth};

use crate::{
    report::Report,
    words::{self, count, size},
};

/// When the device ran out of memory, or else when a finding expects it to.
pub fn when_full(
    digest: &Digest,
    device: &DeviceDigest,
    report: &Report,
    capacity: Option<u64>,
) -> Option<String> {
    if let Some(oom) = &device.oom {
        return Some(format!("The device filled {}.", words::when(digest, &oom.moment)));
    }
    let forecast = report.findings.iter().find_map(|finding| finding.forecast)?;
    Some(words::forecast(digest, forecast, capacity?))
}

/// A growth's rate, steps, reads and graphs, each with its label.
pub fn particulars(growth: &Growth) -> Vec<(&'static str, String)> {
    let ending = if growth.levelled_off {
        "It levels off.".into()
    } else if growth.resets > 0 {
        format!("It is released {}.", count(growth.resets, "time"))
    } else {
        "It is still growing at the end.".into()
    };
    let (rate, total) = (size(growth.bytes_per_step), size(growth.bytes));
    let (first, last) = (words::step(growth.first_step), words::step(growth.last_step));
    let mut lines = vec![
        ("Growth", format!("{rate} a step, {total} in all. {ending}")),
        ("When", format!("From {first} to {last}.")),
    ];
    lines.extend(words::usage(growth.usage).map(|usage| ("Reads", usage.into())));
    if growth.has_graph {
        let nodes = count(growth.nodes, "node");
        lines.push(("Graph", format!("It holds autograd graphs: {nodes} were counted.")));
    }
    lines
}

/// How much of a growth comes from other call sites than those that it lists.
pub fn unlisted(growth: &Growth) -> Option<String> {
    crate::memory::remainder(growth.bytes, &growth.sites)
}
