//! Forward passes build graphs that no backward uses.

use super::{Case, Finding, Kind, Severity, edits, locations, path};
use crate::words::{self, code, size};

/// Without a graph, a layer still needs its input, its output, and often a skip connection.
const BLOCKS_WITHOUT_GRAPH: u64 = 3;

pub fn find(case: &Case, found: &[Finding]) -> Vec<Finding> {
    let (device, Some(unused)) = (case.device, &case.device.unused_graph) else {
        return Vec::new();
    };
    let wasted = unused.share.bytes.saturating_sub(BLOCKS_WITHOUT_GRAPH * unused.largest_block);
    let is_the_peak = unused.allocated == device.peak_allocated;
    let in_training_step = unused.training_peak == device.peak_allocated;
    let is_kept = device.growths.iter().any(|growth| growth.has_unused_graph());
    // The peak cannot fall below training's, unless that too is made of these graphs.
    let floor = if in_training_step || is_kept { 0 } else { unused.training_peak };
    let saves = if is_the_peak || is_kept {
        wasted.min(device.peak_allocated.saturating_sub(floor))
    } else {
        0
    };
    let validates =
        case.digest.training_steps > 0 && case.digest.training_steps < case.digest.steps;
    let has_leak = found.iter().any(|one| one.kind == Kind::GraphRetained);
    let severity = match case.severity_of(saves) {
        // Keeping such graphs is the leak's finding. Making them in validation is a second fault.
        _ if is_kept && has_leak && !validates => return Vec::new(),
        _ if is_kept && has_leak => Severity::Problem,
        Some(severity) => severity,
        None if case.severity_of(wasted).is_some() => Severity::Advice,
        None => return Vec::new(),
    };
    let (place, holder) = (&unused.share.place, &unused.share.holder);
    let writes = holder.iter().flat_map(|holder| holder.writes.first());
    let lines = locations(place.outside_model().into_iter().chain(writes).chain(&place.frames));
    let kept_by = holder
        .as_ref()
        .map_or(String::new(), |holder| format!(", which {} keeps alive", code(&holder.path)));
    let mut evidence = vec![format!(
        "No backward call ran any node made here. The graphs are largest in {}.",
        words::step(unused.step)
    )];
    if floor > 0 {
        evidence.push(format!(
            "That step peaks at {}, and training at {}.",
            size(unused.allocated),
            size(floor)
        ));
    }
    vec![Finding {
        bytes: unused.share.bytes,
        holder: path(holder),
        summary: format!(
            "This forward pass runs with gradients on, but backward is never called on it. Autograd saves {} \
             of activations for nothing{kept_by}. `model.eval()` does not turn that off.",
            size(unused.share.bytes)
        ),
        fix: "Run it under `torch.no_grad()`.".into(),
        edit: edits::under_no_grad(lines.first()),
        locations: lines,
        saves: Some(saves),
        evidence,
        ..case.finding(Kind::GradInEval, severity, "Graphs are built that no backward pass uses")
    }]
}
