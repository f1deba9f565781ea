//! The page's first screen: the label above the headline, and the run at a glance.

use whyoom_model::digest::{DeviceDigest, Digest};

use crate::{
    report::{Report, Verdict},
    wording::host,
    words::{self, number, plain, size},
};

/// Such as "Problem · graph-retained · ran out of memory · measured".
pub fn tag(digest: &Digest, report: &Report) -> String {
    let verdict = match report.verdict {
        Verdict::Problem => "Problem",
        _ if digest.has_failed() => "Did not finish",
        Verdict::Healthy => "Healthy",
        Verdict::Unknown => "Unknown",
    };
    let problem = report.main_problem();
    let kind = problem.map(|problem| words::kind(problem.kind));
    let ending = match () {
        () if digest.devices.iter().any(DeviceDigest::ran_out) => Some("ran out of memory"),
        () if host::ending(digest).is_some() => Some("ran out of the host's memory"),
        () if digest.has_failed() => problem.map(|_| "did not finish"),
        () if digest.is_moment => None,
        () => Some("no OOM in this run"),
    };
    let parts = [
        Some(verdict),
        kind.as_deref(),
        ending,
        problem.map(|problem| if problem.is_measured() { "measured" } else { "inferred" }),
        digest.devices.iter().any(|device| device.is_virtual).then_some("virtual GPU"),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
}

/// What the sampled part of a long trace shows: a label, a headline, and lines with their labels.
/// It advises nothing, as the rest may change it.
pub fn first_look(report: &Report, share: f64) -> (String, String, Vec<(&'static str, String)>) {
    let tag = format!("A first look, at {:.0}% of the run", (100.0 * share).max(1.0));
    let Some(problem) = report.main_problem() else {
        let headline = match report.verdict {
            Verdict::Healthy => "No problem in the part that was read so far".into(),
            _ => report.headline.clone(),
        };
        return (tag, headline, Vec::new());
    };
    (tag, report.headline.clone(), problem.whereabouts())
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
