//! Changes to a program other than its batch size.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::Digest;
use whyoom_rules::Kind;
use whyoom_trace::Capability;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Optimizer {
    Sgd,
    Momentum,
    Adam,
}

/// In the order in which they combine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lever {
    Fix(Kind),
    Scope,
    InPlace,
    /// A factor on the dataset's size.
    Dataset(f64),
    /// A factor on an image's side, or a sequence's length.
    Input(f64),
    /// Module names. With none, each top-level part of the model.
    Checkpoint(Vec<String>),
    MixedPrecision,
    Optimizer(Optimizer),
    /// As in `PYTORCH_CUDA_ALLOC_CONF`.
    Allocator(String),
}

impl Lever {
    /// `None` if a projection cannot tell what fixing that kind of finding would do.
    pub fn fixing(kind: Kind) -> Option<Lever> {
        (kind.is_growth() || matches!(kind, Kind::GradInEval | Kind::CarryOver))
            .then_some(Lever::Fix(kind))
    }

    pub(crate) fn worth_trying(digest: &Digest) -> Vec<Lever> {
        let found = whyoom_rules::find(digest, None);
        let kinds: std::collections::BTreeSet<Kind> =
            found.iter().filter(|one| one.is_problem()).map(|one| one.kind()).collect();
        let has_shapes = digest.environment.has(Capability::Shapes);
        let with_shapes = [
            Lever::InPlace,
            Lever::Input(0.5),
            Lever::Checkpoint(Vec::new()),
            Lever::MixedPrecision,
        ];
        let always = [Lever::Scope, Lever::Dataset(0.5), Lever::Optimizer(Optimizer::Sgd)];
        let expandable = Lever::Allocator("expandable_segments:True".into());
        kinds
            .into_iter()
            .filter_map(Lever::fixing)
            .chain(with_shapes.into_iter().filter(|_| has_shapes))
            .chain(always)
            .chain(digest.can_expand_segments().then_some(expandable))
            .collect()
    }

    /// The share of the peak by which it may be off: above the worst measured against real
    /// reruns, which `docs/what-if.md` lists.
    pub fn error(&self) -> f64 {
        match self {
            Lever::Allocator(_) => 0.0,
            Lever::Scope
            | Lever::InPlace
            | Lever::Dataset(_)
            | Lever::Optimizer(_)
            | Lever::Input(_) => 0.05,
            Lever::Fix(_) | Lever::Checkpoint(_) => 0.10,
            Lever::MixedPrecision => 0.15,
        }
    }

    pub(crate) fn order(&self) -> u8 {
        match self {
            Lever::Checkpoint(_) => 2,
            Lever::MixedPrecision => 1,
            _ => 0,
        }
    }
}
