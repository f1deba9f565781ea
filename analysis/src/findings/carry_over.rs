//! Large tensors or a graph that nothing needs any more are alive at the peak, with no growth.

use super::{Case, Finding, Kind, Severity, edits, holder_then_place, locations, path};
use crate::{
    digest::Share,
    words::{code, size},
};

pub fn find(case: &Case, found: &[Finding]) -> Vec<Finding> {
    // The previous batch's unused graph is part of that finding.
    let is_unused_graph =
        found.iter().any(|one| one.kind == Kind::GradInEval && one.severity == Severity::Problem);
    let mut all: Vec<Finding> =
        case.device.loaded.first().and_then(|share| checkpoint(case, share)).into_iter().collect();
    all.extend(previous_step(case).filter(|_| !is_unused_graph));
    all
}

fn base(case: &Case, share: &Share, saves: u64, severity: Severity, title: &str) -> Finding {
    Finding {
        bytes: share.bytes,
        holder: path(&share.holder),
        locations: holder_then_place(&share.holder, Some(&share.place)),
        saves: Some(saves),
        position: Some(case.device.peak.position),
        ..case.finding(Kind::CarryOver, severity, title)
    }
}

fn name(share: &Share) -> String {
    share.holder.as_ref().map_or("A variable".into(), |holder| code(&holder.path))
}

fn checkpoint(case: &Case, share: &Share) -> Option<Finding> {
    // With Adam, a second copy of the weights is a sixth of the peak. It is never needed.
    let severity = case.severity_of(2 * share.bytes)?;
    Some(Finding {
        summary: format!("{} still holds the loaded checkpoint during training: {}, a second copy of the weights.", name(share), size(share.bytes)),
        fix: "Delete the variable after `load_state_dict()`, or load with `map_location=\"cpu\"`.".into(),
        evidence: vec!["These blocks were read from a file, have the sizes of the parameters, and are not the parameters.".into()],
        ..base(case, share, share.bytes, severity, "A loaded checkpoint is kept in memory")
    })
}

fn previous_step(case: &Case) -> Option<Finding> {
    let device = case.device;
    // An attribute or a container may be state that the next step reads. A plain variable or a
    // graph from the last step is not.
    let is_dead = |share: &&Share| {
        share
            .holder
            .as_ref()
            .is_some_and(|holder| holder.through_graph || !holder.path.contains(['.', '[']))
    };
    let dead: Vec<&Share> = device.carried.iter().filter(is_dead).collect();
    let (largest, bytes) = (*dead.first()?, dead.iter().map(|share| share.bytes).sum::<u64>());
    let saves = bytes.min(device.peak_allocated.saturating_sub(device.peak_without_carried));
    let found = Finding {
        bytes,
        evidence: dead
            .iter()
            .take(3)
            .map(|share| {
                format!(
                    "{} holds {} from an earlier step at the peak.",
                    name(share),
                    size(share.bytes)
                )
            })
            .collect(),
        ..base(
            case,
            largest,
            saves,
            case.severity_of(saves)?,
            "The previous step's memory is still alive in the next",
        )
    };
    let retaining =
        case.digest.autograd.calls.iter().rfind(|call| call.retain_graph && !call.create_graph);
    let through_graph = largest.holder.as_ref().is_some_and(|holder| holder.through_graph);
    Some(match retaining.filter(|_| through_graph) {
        Some(call) => Finding {
            summary: format!(
                "`retain_graph=True` stops backward from freeing the graph, so {} keeps {} of activations \
                 alive while the next step makes its own. Nothing grows, but the peak is {} higher.",
                name(largest), size(largest.bytes), size(saves)
            ),
            fix: "Remove `retain_graph=True` from the last backward call through a graph. If PyTorch then complains, \
                  `.detach()` the tensor that the two losses share."
                .into(),
            edit: edits::without_argument(call.place.innermost(), "retain_graph=True"),
            locations: locations(call.place.innermost().into_iter().chain(&found.locations)),
            ..found
        },
        None => Finding {
            summary: format!("{} keeps {} from the previous step alive until it is assigned again, which is after the peak.", name(largest), size(largest.bytes)),
            fix: "`del` it at the end of the step, or move the step into a function, so that its variables end with it.".into(),
            ..found
        },
    })
}
