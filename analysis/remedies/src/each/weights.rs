use super::prelude::*;
use crate::precision::{self, HALF};

const NAMES: &[&[&str]] = &[&["bf16", "fp16"], &["int8"], &["nf4", "int4"]];
/// Half a byte, and a float32 scale for each 64 elements.
const NF4_BYTES: f64 = 0.5 + 4.0 / 64.0;

pub const REMEDY: Remedy = Remedy {
    id: "weights",
    label: "{} weights",
    summary: "Store the weights in this type: bf16, or bitsandbytes' int8 or nf4",
    value: Some(Value {
        name: "TYPE",
        parse: |text| one_of(text, NAMES),
        offered: &["bf16", "int8", "nf4"],
    }),
    takes_several: true,
    needs: &[
        SHAPES,
        WEIGHTS,
        // bitsandbytes' int8 layers keep their inputs until the graph is dropped, and a trace does
        // not show when that is.
        Condition {
            text: "a run that does not train, if it is int8 (nf4 suits training)",
            holds: |it, name| name != "int8" || !it.trains(),
        },
        Condition {
            text: "frozen weights, unless it is bf16; add LoRA",
            holds: |it, name| name == "bf16" || !trains_all(it),
        },
    ],
    conditions: &[
        OWN_CODE,
        Condition {
            text: "float32 weights, if it is bf16",
            holds: |it, name| name != "bf16" || it.has_float32_weights(),
        },
        // In float16, Adam's first step makes most weights NaN.
        Condition {
            text: "a card with bfloat16, to train 16-bit weights",
            holds: |it, _| !trains_all(it) || it.has_bfloat16() == Some(true),
        },
        Condition {
            text: "a model of transformers that is neither quantised nor in a pipeline of diffusers, unless it is bf16",
            holds: |it, name| {
                name == "bf16"
                    || it.uses(Transformers)
                        && !it.uses(Diffusers)
                        && it.device.worst().parameters.quantised == 0
            },
        },
    ],
    results: Results::Changed,
    shrinks: &[Role::Parameters],
    plan: Some((Cost::Quality, &["bf16", "int8", "nf4"])),
    words,
    estimate: by_dataflow(0.08, apply),
    run_time: Some(RunTime {
        value: "TYPE",
        parse: |text| one_of(text, NAMES),
        does: "`from_pretrained` loads weights in 16 bits (`bf16`), or quantises them (`int8`, `nf4`)",
        edit: None,
    }),
    ..Remedy::DEFAULT
};

fn trains_all(facts: &Facts) -> bool {
    facts.trains() && !facts.has_frozen_weights()
}

fn words(facts: &Facts, name: &str) -> String {
    let half = facts.half();
    match name {
        "int8" => "Load the model with `quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True)`.".into(),
        "nf4" => format!("Load the model with `quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=\"nf4\", bnb_4bit_compute_dtype=torch.{half})`."),
        _ if facts.uses(Transformers) && !facts.uses(Diffusers) => format!("Load the model with `dtype=torch.{half}`."),
        _ if facts.trains() && !trains_all(facts) => format!("Convert the frozen weights and the inputs with `.to(torch.{half})`, before they go to the GPU."),
        _ => format!("Convert the model and its inputs with `.to(torch.{half})`, before they go to the GPU."),
    }
}

fn apply(workload: &Workload, draft: &mut Draft, facts: &Facts, name: &str) -> Applied {
    if name != "bf16" {
        quantise(workload, draft, name == "int8");
        return Ok(());
    }
    // Adapters beside frozen weights stay in float32, and so do their gradients and state.
    let keeps_trained =
        facts.trains() && Facts { chosen: Vec::new(), ..facts.clone() }.has_frozen_weights();
    for block in draft.blocks.iter_mut().filter(|it| it.dtype == Dtype::FLOAT32) {
        let is_weight = block.role.is_state() && block.role != Role::Workspaces;
        let follows_weight =
            is_weight || block.is_weights_gradient() || block.origin.phase == Phase::Optimizer;
        let is_batch = block.origin.step.is_none() && block.follows_batch();
        if block.is(Trait::IsFrozen) || (follows_weight && !keeps_trained) || is_batch {
            block.set_dtype(HALF);
        }
    }
    if workload.weights().any(|(id, it)| it.dims().len() > 1 && it.dtype != draft.blocks[id].dtype)
    {
        // Inferred calls show no casts. Transformers' models widen about what autocast would.
        let widens =
            facts.uses(Transformers) && workload.steps.iter().any(|step| step.has_inferred_calls);
        precision::propagate(workload, draft, facts.digest.program.autocasts || widens, true);
    } else {
        draft.blocks.clone_from(&workload.blocks);
    }
    Ok(())
}

/// As bitsandbytes' CUDA kernels do it. A 4-bit weight is unpacked while it is used.
fn quantise(workload: &Workload, draft: &mut Draft, is_int8: bool) {
    // PEFT's adapters are linear layers too, and are left as they are.
    let has_frozen =
        workload.weights().any(|(_, it)| it.is(Trait::IsFrozen) && it.dims().len() > 1);
    for (id, weight) in workload.inner_linear_layers() {
        let (call, old) = (&workload.calls[id], &workload.blocks[weight]);
        let Some(result) = workload.result(call).filter(|_| old.is(Trait::IsFrozen) || !has_frozen)
        else {
            continue;
        };
        let bytes = product(old.dims()) * if is_int8 { 1.0 } else { NF4_BYTES };
        draft.blocks[weight] =
            Block { bytes: bytes.min(old.bytes), dtype: Dtype::UINT8, ..old.clone() };
        draft.calls[id].origin.traits.remove(Trait::RunsInHalf);
        let result = &workload.blocks[result];
        let mut scratch = Block {
            origin: call.origin,
            ..if is_int8 { result } else { old }.temporary(call.end - 1, call.end)
        };
        scratch.bytes = if is_int8 {
            int8_scratch(old, result)
        } else {
            product(old.dims()) * result.dtype.bytes().unwrap_or(4) as f64
        };
        draft.add(scratch);
    }
}

/// The most that an 8-bit layer holds beside its input and its result.
fn int8_scratch(weight: &Block, result: &Block) -> f64 {
    let (written, width) = (result.elements(), result.dims().last().map_or(1.0, |&it| it as f64));
    let read = written * product(weight.dims()) / (width * width);
    // Its kernels work in float16, so a model of another type needs copies.
    let copy = if result.dtype == Dtype::FLOAT16 { 0.0 } else { 2.0 };
    // The input in int8, its absolute values in float16, and the mask of its outliers.
    let to_quantise = (4.0 + copy) * read - result.bytes;
    // The int8 input, and the int32 product.
    to_quantise.max(read + (4.0 + copy) * written)
}
