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
    Adam8bit,
    Adafactor,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Weights {
    Bf16,
    Int8,
    Nf4,
}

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
    /// The longest sequence's length, or an image's longer side.
    Tokens(u64),
    Side(u64),
    Weights(Weights),
    /// With the adapters' rank.
    Lora(u64),
    ChunkedLoss,
    FusedAttention,
    /// ZeRO's stage 1 shards the optimizer's state, 2 the gradients too, and 3 the weights.
    Shard {
        gpus: u64,
        stage: u8,
    },
    /// Gradients are summed over several steps.
    Accumulation,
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
            Lever::FusedAttention,
            Lever::ChunkedLoss,
            Lever::Weights(Weights::Bf16),
            Lever::Weights(Weights::Int8),
            Lever::Weights(Weights::Nf4),
            Lever::Lora(16),
            Lever::Shard { gpus: 8, stage: 3 },
        ];
        let optimizers =
            [Optimizer::Sgd, Optimizer::Adam8bit, Optimizer::Adafactor].map(Lever::Optimizer);
        let always = [Lever::Scope, Lever::Dataset(0.5)].into_iter().chain(optimizers);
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
    /// reruns, which `docs/benchmarks.md` lists.
    pub fn error(&self) -> f64 {
        use Lever::*;
        match self {
            Allocator(_) => 0.0,
            Accumulation => 0.02,
            Scope | InPlace | Dataset(_) | Optimizer(_) | Input(_) | Tokens(_) | Side(_) => 0.05,
            Fix(_) | Checkpoint(_) => 0.10,
            MixedPrecision | FusedAttention | ChunkedLoss | Weights(_) | Lora(_) | Shard { .. } => {
                0.15
            }
        }
    }

    /// Levers that read the recorded sizes and lifetimes come before those that change them.
    pub(crate) fn order(&self) -> u8 {
        match self {
            Lever::Input(_) | Lever::Tokens(_) | Lever::Side(_) => 1,
            Lever::Lora(_) => 2,
            Lever::Weights(Weights::Bf16) | Lever::MixedPrecision => 3,
            Lever::Weights(_) | Lever::FusedAttention | Lever::ChunkedLoss => 4,
            Lever::Optimizer(_) | Lever::Checkpoint(_) => 5,
            Lever::Accumulation => 6,
            Lever::Shard { .. } => 7,
            _ => 0,
        }
    }
}
