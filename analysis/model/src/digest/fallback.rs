//! Why `scaled_dot_product_attention` took no fused kernel.
//!
//! The flash kernel needs an Ampere card or newer, 16 bits and no mask. The memory-efficient kernel
//! takes the rest, within the limits below. They are those of ATen's `sdp_utils.cpp`.

use whyoom_trace::{Block, Dtype, ShapeId, open_enum};

use crate::{facts, lifetimes::Call, stages::Stages};

/// The major compute capability of the first cards with bfloat16 and the flash kernel.
pub const AMPERE: u32 = 8;
/// A head's row must be a multiple of this many bytes.
const HEAD_ALIGNMENT: u64 = 16;

open_enum! {
    pub enum Fallback {
        /// The arguments show no reason. The program may have switched the kernels off.
        Unknown,
        /// The card has no kernel for bfloat16.
        Card,
        Float64,
        /// The inputs do not have four dimensions.
        Dimensions,
        HeadSize,
        /// Heads share their keys, which only the flash kernel takes, and there is a mask.
        SharedKeysWithMask,
        /// The same, and the type or the card rules the flash kernel out.
        SharedKeys,
        /// Nothing else is amiss, and there is a mask, whose layout is not recorded.
        Mask,
    }
}

pub(super) fn reason(stages: &Stages, call: &Call) -> Fallback {
    let tables = stages.catalog.tables();
    let dims = |shape: ShapeId| tables.shape(shape).dims.as_deref().unwrap_or_default();
    let [(block, query), (_, key), _, mask @ ..] = &call.inputs[..] else {
        return Fallback::Unknown;
    };
    // Autocast converts the inputs inside the call, and the fallback widens them again.
    let dtype_of = |block: &Block| tables.shape(block.shape).dtype;
    let half = call.made.iter().chain([block]).map(dtype_of).find(|dtype| dtype.is_half());
    let dtype = half.unwrap_or(dtype_of(block));
    let device = tables.site(block.site).device;
    let card = facts!(stages.catalog, Generation).find(|it| it.device == device);
    let is_old_card = card.is_some_and(|it| it.major < AMPERE);
    let (&[_, heads, _, head_size], &[_, key_heads, _, _]) = (dims(*query), dims(*key)) else {
        return Fallback::Dimensions;
    };
    let row_bytes = head_size.saturating_mul(dtype.bytes().unwrap_or(0));
    match dtype {
        Dtype::FLOAT64 => Fallback::Float64,
        Dtype::BFLOAT16 if is_old_card => Fallback::Card,
        _ if !row_bytes.is_multiple_of(HEAD_ALIGNMENT) => Fallback::HeadSize,
        _ if heads != key_heads && (is_old_card || half.is_none()) => Fallback::SharedKeys,
        _ if mask.is_empty() => Fallback::Unknown,
        _ if heads != key_heads => Fallback::SharedKeysWithMask,
        _ => Fallback::Mask,
    }
}
