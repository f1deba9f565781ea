//! Which change of the source `whyoom fix` is to try for a finding.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::{AttentionSource, Frame};
use whyoom_rules::{Accumulation, Cause, Leftover};
use whyoom_trace::{Code, Link};

use crate::words;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    /// Such as `train.py:12`.
    pub at: String,
    pub before: String,
    pub after: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum EditKind {
    /// Of what is stored in the holder.
    Detach,
    Clone,
    MoveToHost,
    /// Of the holder's variable, after its last use.
    Delete,
    Freeze,
    NoGrad,
    /// For graphs that seem to be kept on purpose. It is offered only where the source proves that
    /// no backward call can reach them.
    NoGradIfSafe,
    NoRetainedGraph,
    NoAttentionWeights,
    /// Of the variables that a caught exception's traceback keeps.
    ClearFrames,
    /// Of the input whose `.grad` holds a graph.
    ResetGradient,
}

pub fn kind_for(found: &whyoom_rules::Finding) -> Option<EditKind> {
    let mut path = found.holder.iter().flat_map(|holder| &holder.path.parts);
    let is_in_traceback = path.any(|part| part.link == Link::Raised);
    Some(match found.cause {
        Cause::Growth(..) if is_in_traceback => EditKind::ClearFrames,
        Cause::Growth(growth, Accumulation::Graphs)
            if growth.has_unused_graph() && found.holder.is_none() =>
        {
            EditKind::NoGrad
        }
        Cause::Growth(_, Accumulation::Graphs) => EditKind::Detach,
        Cause::Growth(_, Accumulation::GraphsInUse) => EditKind::NoGradIfSafe,
        Cause::Growth(_, Accumulation::GraphsInGradients) => EditKind::ResetGradient,
        Cause::Growth(_, Accumulation::PinningViews) => EditKind::Clone,
        Cause::Growth(_, Accumulation::Tensors) if !found.device().is_host() => {
            EditKind::MoveToHost
        }
        Cause::Growth(_, Accumulation::Garbage) => EditKind::Delete,
        Cause::GradInEval(_) => EditKind::NoGrad,
        Cause::CarryOver(Leftover::RetainedGraph(_), _) => EditKind::NoRetainedGraph,
        Cause::CarryOver(Leftover::Traceback, _) => EditKind::ClearFrames,
        Cause::CarryOver(Leftover::Gradients, _) => return None,
        Cause::CarryOver(..) => EditKind::Delete,
        Cause::FrozenModelGrad(_) => EditKind::Freeze,
        Cause::EagerAttention(attention) if attention.source == AttentionSource::Weights => {
            EditKind::NoAttentionWeights
        }
        _ => return None,
    })
}

pub fn callers(found: &whyoom_rules::Finding) -> Vec<Frame> {
    let group = match found.cause {
        Cause::Growth(growth, _) => growth.sites.first(),
        Cause::GradInEval(unused) => Some(&unused.group),
        _ => None,
    };
    group.map(|group| group.place.frames.clone()).unwrap_or_default()
}

/// The edit that was shown to be safe when the run was recorded.
pub fn recorded(found: &whyoom_rules::Finding) -> Option<Edit> {
    let (first, kind) = (found.locations.first()?, words::kind(found.kind()));
    let mut all = found.case.digest.safe_edits.iter();
    let edit =
        all.find(|it| *it.kind == *kind && first.is_same_line(&Frame::from(&it.finding_at)))?;
    let text = |lines: &[Code]| lines.iter().map(|line| &**line).collect::<Vec<_>>().join("\n");
    let (at, before, after) =
        (Frame::from(&edit.at).label(), text(&edit.before), text(&edit.after));
    // A shared trace may have no source.
    (!after.trim().is_empty() && before != after).then_some(Edit { at, before, after })
}
