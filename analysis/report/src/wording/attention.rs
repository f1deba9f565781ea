//! The words for attention that makes its matrices, and for why no fused kernel ran.

use whyoom_model::digest::{Attention, AttentionSource, Fallback};
use whyoom_remedies::{Facts, each::fused_attention};
use whyoom_rules::Case;
use whyoom_semantics::Framework;

use super::avoidable::made;
use crate::{finding::Finding, words::size};

pub fn describe(found: Finding, case: Case, attention: &Attention) -> Finding {
    let facts = Facts::at(case, &attention.matrices.place);
    let (why, fix) = match attention.source {
        AttentionSource::Written => ("A fused kernel gives the same result without them.", fused_attention::REMEDY.text(&facts)),
        AttentionSource::Weights => (
            "`nn.MultiheadAttention` makes them only in order to return them.",
            "Call `nn.MultiheadAttention` with `need_weights=False`, unless you use the weights that it returns.".into(),
        ),
        AttentionSource::Fallback => fallback(attention.fallback, &Facts::of(case.digest, case.device)),
    };
    Finding {
        title: "Attention makes whole matrices".into(),
        summary: format!(
            "Attention compares each token with every other, and the matrices of those scores take {}. {why}",
            size(attention.matrices.bytes)
        ),
        fix,
        evidence: vec![made(&attention.matrices)],
        ..found
    }
}

/// Why PyTorch's fused kernels, which make no matrices, did not run, and what would let them.
fn fallback(reason: Fallback, facts: &Facts) -> (&'static str, String) {
    const REPEAT_KEYS: &str = "Give each head its own keys and values with `repeat_interleave`, in place of `enable_gqa=True`. `whyoom run --with fused-attention` does so with no edit.";
    const FIND_OUT: &str = "Call `.contiguous()` on each argument. If that does not help, run it under `torch.nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)`, which uses that kernel or says why not.";
    let (why, fix) = match reason {
        Fallback::Card => {
            let words = [
                (
                    Framework::Trainer,
                    "Use float16: set `fp16=True` in place of `bf16=True` (on a command line, `--fp16`).",
                ),
                (Framework::Lightning, "Use float16: give the Trainer `precision=\"16-mixed\"`."),
            ];
            let loading = match (facts.uses(Framework::Trainer), facts.has_frozen_weights()) {
                (false, _) => "",
                (true, true) => {
                    " Where the model is loaded, change `torch.bfloat16` to `torch.float16`."
                }
                (true, false) => {
                    " The trained weights must be float32 for that, so load the model with `dtype=torch.float32`."
                }
            };
            let plain = match facts.trains() {
                true => {
                    "Use `torch.float16` in place of `torch.bfloat16`, under autocast and with a `GradScaler`. Keep the trained weights in float32."
                }
                false => {
                    "Use `torch.float16` in place of `torch.bfloat16`. If the results are then not finite, use `torch.float32`."
                }
            };
            return (
                "PyTorch's fused kernels make none, but this card is too old to run them in bfloat16.",
                facts.pick(&words, plain) + loading,
            );
        }
        Fallback::Float64 => (
            "PyTorch's fused kernels make none, but they do not take float64.",
            "Convert the model and its inputs to `torch.float32`.",
        ),
        Fallback::Dimensions => (
            "PyTorch's fused kernels make none, but they take only inputs of four dimensions.",
            "Shape the query, key and value as `[batch, heads, length, head size]`. Fold any further dimension into the batch, as with `.flatten(0, 1)`.",
        ),
        Fallback::HeadSize => (
            "PyTorch's fused kernels make none, but here they need a head size that is a multiple of 8.",
            "Choose such a head size. `whyoom run --with fused-attention` pads the heads with no edit.",
        ),
        Fallback::SharedKeysWithMask => (
            "Heads share their keys here, and the only fused kernel for that takes no mask.",
            REPEAT_KEYS,
        ),
        Fallback::SharedKeys => (
            "Heads share their keys here, and the only fused kernel for that needs 16 bits and an Ampere card or newer.",
            REPEAT_KEYS,
        ),
        Fallback::Mask => (
            "PyTorch's fused kernels make none, and did not run. The types and sizes suit them, so the mask or an input is probably not contiguous, or the kernels are switched off.",
            FIND_OUT,
        ),
        Fallback::Unknown => (
            "PyTorch's fused kernels make none, and did not run. The types and sizes suit them, so an input is probably not contiguous, or the kernels are switched off.",
            FIND_OUT,
        ),
    };
    (why, fix.into())
}
