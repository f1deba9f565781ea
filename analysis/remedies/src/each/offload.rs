use whyoom_trace::Bytes;

use super::prelude::*;

pub const MODELS: Remedy = Remedy {
    id: "offload",
    label: "idle models on the host",
    summary: "Keep only the model that is running on the GPU",
    cures: |kind, _| kind == Kind::IdleModel,
    words: |facts, _| {
        let words = [(
            Diffusers,
            "For a pipeline, call `pipe.enable_model_cpu_offload()` in place of `pipe.to(\"cuda\")`.",
        )];
        let plain = "Move each model to the GPU just before its turn, and back with `model.cpu()` after it.";
        facts.pick(if facts.trains() { &[] } else { &words }, plain)
    },
    run_time: Some(switch(
        "A model's weights come to the GPU when it is called, and those of the others leave",
    )),
    ..Remedy::DEFAULT
};

pub const BLOCKS: Remedy = Remedy {
    id: "stream",
    label: "streamed weights",
    summary: "Keep only the block that is running on the GPU",
    words: |facts, _| {
        let words = [
            (
                Diffusers,
                "For a pipeline, call `pipe.enable_sequential_cpu_offload()` in place of `pipe.to(\"cuda\")`.",
            ),
            (
                Transformers,
                "Load the model with `device_map=\"auto\"`, and a `max_memory` that leaves room for its work.",
            ),
        ];
        match facts.trains() {
            true => String::new(),
            false => facts.pick(
                &words,
                "Call `accelerate.cpu_offload(model, \"cuda\")` in place of `model.to(\"cuda\")`.",
            ),
        }
    },
    run_time: Some(RunTime {
        value: "[SIZE]",
        parse: |text| {
            if text.is_empty() { Ok(String::new()) } else { size(text) }
        },
        does: "Each block's weights come to the GPU for its turn. The first SIZE of the running model stays there",
        edit: None,
    }),
    ..Remedy::DEFAULT
};

pub const ACTIVATIONS: Remedy = Remedy {
    id: "save-on-host",
    label: "saved tensors on the host",
    summary: "Keep what backward needs in the host's memory",
    words: |_, _| "Call the model inside `with torch.autograd.graph.save_on_cpu():`.".into(),
    run_time: Some(switch("What a model saves for backward waits on the host")),
    ..Remedy::DEFAULT
};

fn size(text: &str) -> Result<String, String> {
    match text.parse()? {
        Bytes(..0x10_0000) => Err("write a size of at least 1MiB, with its unit".into()),
        _ => Ok(text.into()),
    }
}
