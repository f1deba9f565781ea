//! The page's first screen: the label above the headline, and the run at a glance.

use whyoom_model::digest::{DeviceDigest, Digest};

use crate::{
    report::{Report, Verdict},
    words::{self, number, plain, size},
};

/// Such as "Problem · graph-retained · ran out of memory · measured".
pub fn tag(digest: &Digest, device: Option<&DeviceDigest>, report: &Report) -> String {
    let verdict = match report.verdict {
        Verdict::Problem => "Problem",
        _ if digest.has_failed() => "Did not finish",
        Verdict::Healthy => "Healthy",
        Verdict::Unknown => "Unknown",
    };
    let problem = report.main_problem();
    let kind = problem.map(|problem| words::kind(problem.kind));
    let ran_out = device.is_some_and(DeviceDigest::ran_out);
    let parts = [
        Some(verdict),
        kind.as_deref(),
        Some(if ran_out { "ran out of memory" } else { "no OOM in this run" }),
        problem.map(|problem| if problem.is_measured() { "measured" } else { "inferred" }),
        digest.devices.iter().any(|device| device.is_virtual).then_some("virtual GPU"),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
}

/// The run's main figures, each with its label. Those that the trace lacks are left out.
pub fn glance(
    digest: &Digest,
    device: Option<&DeviceDigest>,
    capacity: Option<u64>,
) -> Vec<(&'static str, String)> {
    let known = |text: &str| Some(plain(text)).filter(|text| !text.is_empty());
    let needed = device
        .map(|device| device.needed.as_ref().map_or("unknown".into(), |needed| size(needed.bytes)));
    let gpu = device.filter(|device| device.peak_reserved > 0);
    let host = digest.host.as_ref().map(|host| match host.peak.limit {
        Some(limit) => format!("{} of {}", size(host.peak.used), size(limit)),
        None => size(host.peak.used),
    });
    let input = device
        .and_then(|device| device.usual.as_ref()?.inputs.first().map(ToString::to_string))
        .or(digest.input_dims.first().map(|dims| format!("{dims:?}")));
    let lines = [
        ("Peak", device.map(|device| size(device.peak_allocated))),
        ("Needed", needed),
        ("Reserved", gpu.map(|gpu| size(gpu.peak_reserved))),
        ("Capacity", capacity.map(size)),
        ("Device", device.map(|device| known(&device.gpu).unwrap_or(device.device.to_string()))),
        ("Host", host),
        ("Batch", digest.axes.batch_size.map(number)),
        ("Input", input.map(|shape| words::code(&shape))),
        ("Steps", Some(number(digest.steps))),
        ("torch", known(&digest.environment.torch)),
        ("Python", known(&digest.environment.python)),
    ];
    lines.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
}
