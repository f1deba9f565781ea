//! One file for each remedy, and the list of them.

use crate::remedy::Remedy;

pub mod accumulate;
pub mod allocator;
pub mod batch_size;
pub mod checkpoint;
pub mod chunked_loss;
pub mod chunked_prefill;
pub mod clear_results;
pub mod compute_less;
pub mod dataset_scale;
pub mod evaluation_batch;
pub mod fewer_predictions;
pub mod fix;
pub mod fused_attention;
pub mod gpus;
pub mod in_place;
pub mod input_size;
pub mod lora;
pub mod mixed_precision;
pub mod narrow_type;
pub mod no_cache;
pub mod no_layer_outputs;
pub mod offload;
pub mod optimizer;
pub mod pieces;
pub mod scoped;
pub mod smaller_cache;
pub mod smaller_units;
pub mod sync_gradients;
pub mod weights;

/// Estimates are applied in this order, which is the order in which a program's changes act on each
/// other: the input, the model's operators, their types, what is saved, and last the training state.
pub const REMEDIES: [&Remedy; 36] = [
    &input_size::SCALE,
    &input_size::SEQUENCE,
    &input_size::IMAGE,
    &dataset_scale::REMEDY,
    &fix::REMEDY,
    &scoped::REMEDY,
    &in_place::REMEDY,
    &fused_attention::REMEDY,
    &weights::REMEDY,
    &lora::REMEDY,
    &mixed_precision::REMEDY,
    &chunked_loss::REMEDY,
    &checkpoint::REMEDY,
    &optimizer::REMEDY,
    &accumulate::REMEDY,
    &batch_size::REMEDY,
    &gpus::STAGE,
    &gpus::REMEDY,
    &allocator::REMEDY,
    // These have no estimate.
    &evaluation_batch::REMEDY,
    &chunked_prefill::REMEDY,
    &smaller_cache::REMEDY,
    &smaller_units::REMEDY,
    &fewer_predictions::REMEDY,
    &clear_results::REMEDY,
    &compute_less::REMEDY,
    &no_cache::REMEDY,
    &no_layer_outputs::REMEDY,
    &narrow_type::REMEDY,
    &sync_gradients::REMEDY,
    &offload::MODELS,
    &offload::BLOCKS,
    &offload::ACTIVATIONS,
    &pieces::SPLIT,
    &pieces::SLICING,
    &pieces::TILING,
];

impl Remedy {
    pub fn called(id: &str) -> Option<&'static Remedy> {
        REMEDIES.into_iter().find(|remedy| remedy.id == id)
    }
}

/// What most remedies' files use.
mod prelude {
    pub(super) use whyoom_model::digest::Role;
    pub(super) use whyoom_projection::*;
    pub(super) use whyoom_rules::Kind;
    pub(super) use whyoom_semantics::Framework::*;
    pub(super) use whyoom_trace::{Dtype, Feature, Phase};

    pub(super) use crate::{facts::*, remedy::*};

    /// Of an estimate: `Err` says why there is none.
    pub(super) type Applied = Result<(), String>;
}
