//! cuDNN's or cuBLAS's scratch memory sets the peak.

use super::{Case, Finding, Kind, Severity, locations};
use crate::{
    categories::Category,
    words::{self, code, percent, size},
};

/// cuBLAS always takes a few dozen MiB, which dominates only runs too small to matter.
const SMALLEST: u64 = 256 << 20;
const MARKED_SHARE_OF_PEAK: f64 = 0.3;

pub fn find(case: &Case, _: &[Finding]) -> Vec<Finding> {
    let peak = &case.device.peak;
    let bytes = peak.breakdown[Category::Workspaces as usize];
    let largest = peak.sites.iter().find(|share| share.category == Category::Workspaces);
    let Some(largest) = largest.filter(|_| {
        bytes >= SMALLEST && words::ratio(bytes, peak.allocated) >= MARKED_SHARE_OF_PEAK
    }) else {
        return Vec::new();
    };
    let only_at_first = peak.step == Some(0)
        && case
            .device
            .usual
            .as_ref()
            .is_some_and(|usual| usual.step.peak + bytes / 2 < peak.allocated);
    let (why, fix) = match only_at_first {
        true => (
            " Only the first step needs it, which is how `cudnn.benchmark` tries its algorithms.",
            "Set `torch.backends.cudnn.benchmark = False`, or call `torch.cuda.empty_cache()` once after the first step.",
        ),
        false => (
            "",
            "Limit cuDNN's workspace with `CUDNN_CONV_WSCAP_DBG` (in MiB), and turn `torch.backends.cudnn.benchmark` off.",
        ),
    };
    vec![Finding {
        bytes,
        holder: Some(format!("workspace of {}", largest.place.label())),
        locations: locations(&largest.place.frames),
        summary: format!(
            "{} of the peak ({}) is a library's scratch memory, and no tensor of yours.{why}",
            size(bytes),
            percent(bytes, peak.allocated)
        ),
        fix: fix.into(),
        saves: Some(bytes),
        evidence: vec![format!(
            "{} took {} {}.",
            code(&largest.place.label()),
            size(largest.bytes),
            words::when(case.digest, peak)
        )],
        position: Some(peak.position),
        ..case.finding(Kind::Workspace, Severity::Problem, "A workspace sets the peak")
    }]
}
