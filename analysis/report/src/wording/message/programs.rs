//! Each program's own settings for needing less of the GPU, the likeliest first.
//!
//! A traceback shows neither the card nor the model, so a setting that suits only some says which.

use whyoom_semantics::{Context, Program, Stage};
use whyoom_trace::import::message::{Message, Source};

type Ways = Vec<&'static str>;

/// A length of request that is enough for chat, and whose cache fits beside most models.
pub const MODEST_TOKENS: u64 = 4096;
pub const SMALLER_SERVED_MODEL: &str = "Serve a smaller or a quantized (AWQ, GPTQ or FP8) model, \
    or spread it over several GPUs with `--tensor-parallel-size`.";
const SMALLER_IMAGES: &str = "Lower the width and height, the batch size, or the number of frames.";
const SMALLER_MODEL: &str = "Use a smaller model, or a quantized version of this one.";
const LORA: &str = "Train a LoRA adapter in place of every weight, with the `peft` package. This \
    changes what is trained.";
const NO_GRAD: &str = "If you are not training, run the model under `with torch.no_grad():`, so \
    that it keeps nothing for a backward pass.";
const SMALLER_BATCH: &str =
    "Halve the batch size. If it is 1 already, use smaller images or shorter sequences.";
const HUB_ATTENTION: &str = "Pass `attn_implementation=\"sdpa\"` to `from_pretrained`, if the \
    model supports it. On a T4 or V100, that saves memory in float16 but not in bfloat16.";

pub fn ways_to_need_less(message: &Message) -> Ways {
    let Context { program, stage, is_training, .. } = message.context;
    // A Mac's GPU shares the computer's memory, so moving weights to the CPU gains nothing there.
    let is_mac = message.source == Source::Mps;
    match program {
        Some(Program::Comfyui) => comfyui(stage, is_mac),
        Some(Program::Automatic1111) => automatic1111(stage, is_mac),
        Some(Program::Forge) if !is_mac => forge(stage),
        Some(Program::Forge | Program::ImageApp) => vec![SMALLER_IMAGES, SMALLER_MODEL],
        Some(Program::Kohya) => kohya(stage),
        Some(Program::Ultralytics) => ultralytics(is_training),
        Some(Program::Vllm) => vllm(stage),
        Some(Program::Sglang) => sglang(stage),
        Some(Program::Trainer | Program::Trl | Program::TrlGrpo) => {
            trainer(&message.context, is_mac)
        }
        Some(Program::Lightning) => lightning(&message.context, is_mac),
        Some(Program::Diffusers) if !is_training => diffusers(stage, is_mac),
        Some(Program::Transformers) => transformers(&message.context, is_mac),
        Some(Program::Diffusers) | None => plain(&message.context, is_mac),
    }
}

/// Leaves out what a Mac cannot use.
fn unless(is_mac: bool, way: &'static str) -> Option<&'static str> {
    (!is_mac).then_some(way)
}

fn some<const N: usize>(ways: [Option<&'static str>; N]) -> Ways {
    ways.into_iter().flatten().collect()
}

fn comfyui(stage: Option<Stage>, is_mac: bool) -> Ways {
    let offload = unless(
        is_mac,
        "Start ComfyUI with `--reserve-vram 2`, or else `--lowvram`, so that more of the model \
         waits in RAM. It will be slower.",
    );
    let weights = match is_mac {
        true => SMALLER_MODEL,
        false => {
            "Use an fp8 or GGUF version of the model, or set `weight_dtype` to `fp8_e4m3fn` \
            in the Load Diffusion Model node."
        }
    };
    let smaller = "Lower `width`, `height` and `batch_size`, and a video's `length`, in the node \
        that makes the latent. Scale down any large input image.";
    match stage {
        Some(Stage::Vae) => some([
            Some(
                "Use the VAE Decode (Tiled) or VAE Encode (Tiled) node. If you already do, lower \
                 its `tile_size`, and for video its `temporal_size`.",
            ),
            Some(smaller),
            unless(
                is_mac,
                "Start ComfyUI with `--cpu-vae`, which is slow but needs no room on the GPU.",
            ),
        ]),
        Some(Stage::Loading) => some([Some(weights), offload]),
        _ => some([Some(smaller), offload, Some(weights)]),
    }
}

fn automatic1111(stage: Option<Stage>, is_mac: bool) -> Ways {
    let offload = "Add `--medvram` to `COMMANDLINE_ARGS` in `webui-user.bat` or `webui-user.sh`. \
        If that is not enough, use `--lowvram`.";
    let smaller = "Lower Width, Height and Batch size, and turn off Hires. fix or lower its scale.";
    let attention = match is_mac {
        true => "Add `--opt-sub-quad-attention` to `COMMANDLINE_ARGS`.",
        false => {
            "Add `--opt-sdp-attention` to `COMMANDLINE_ARGS`, or on an NVIDIA card, `--xformers`."
        }
    };
    match stage {
        Some(Stage::Loading) => vec![offload, SMALLER_MODEL],
        Some(Stage::Attention) => vec![attention, smaller, offload],
        Some(Stage::Vae) => vec![
            smaller,
            "In Settings, set \"VAE type for decode\" to TAESD, which loses some detail.",
            offload,
        ],
        _ => vec![smaller, offload, attention],
    }
}

fn forge(stage: Option<Stage>) -> Ways {
    let weights = "Lower \"GPU Weights (MB)\" at the top of the page, to leave room for the work.";
    let never = match stage {
        Some(Stage::Vae) => {
            "Under \"Never OOM Integrated\", tick \"Enabled for VAE (always tiled)\"."
        }
        _ => "Under \"Never OOM Integrated\", tick \"Enabled for UNet\". It will be slower.",
    };
    match stage {
        Some(Stage::Vae) => vec![never, SMALLER_IMAGES, weights],
        Some(Stage::Loading) => vec![weights, never, SMALLER_MODEL],
        _ => vec![weights, SMALLER_IMAGES, never],
    }
}

fn kohya(stage: Option<Stage>) -> Ways {
    let batch = "Lower `--train_batch_size`, and then `--resolution`.";
    let optimizer =
        "Use `--optimizer_type AdamW8bit` or `Adafactor`, which keep less for each weight.";
    let weights = "For a LoRA, add `--fp8_base`, which stores the base model in 8 bits.";
    match stage {
        Some(Stage::Loading) => vec![weights, SMALLER_MODEL],
        Some(Stage::Optimizer) => vec![optimizer, "Train a LoRA in place of the whole model."],
        Some(Stage::Vae) => vec!["Add `--cache_latents` with `--vae_batch_size 1`.", batch],
        _ => vec!["Add `--gradient_checkpointing` and `--sdpa`.", batch, optimizer],
    }
}

fn ultralytics(is_training: bool) -> Ways {
    let first = match is_training {
        true => {
            "Lower `batch`, as in `batch=4`. On one NVIDIA GPU, `batch=-1` finds a size that fits."
        }
        false => {
            "Lower `batch`. To predict on a video or many images, pass `stream=True`, so that \
            the results are not all kept."
        }
    };
    vec![
        first,
        "Lower `imgsz`, as in `imgsz=480`.",
        "Use a smaller model, such as the `n` or `s` size.",
    ]
}

fn vllm(stage: Option<Stage>) -> Ways {
    match stage {
        Some(Stage::Loading) => vec![
            SMALLER_SERVED_MODEL,
            "Keep some of the weights in RAM with `--cpu-offload-gb`. It will be slower.",
        ],
        _ => vec![
            "Lower `--max-model-len` and `--max-num-seqs`, as in `--max-model-len 4096` and \
             `--max-num-seqs 32`. In Python, they are `max_model_len` and `max_num_seqs`.",
            "Lower `--gpu-memory-utilization` to 0.8, which leaves more room beside the cache.",
            "Add `--enforce-eager`, which saves the memory of CUDA graphs.",
        ],
    }
}

fn sglang(stage: Option<Stage>) -> Ways {
    match stage {
        Some(Stage::Loading) => vec![SMALLER_SERVED_MODEL],
        _ => vec![
            "Lower `--mem-fraction-static` to 0.7, which leaves more room beside the cache.",
            "For long prompts, use `--chunked-prefill-size 2048`.",
            "For many requests at once, lower `--max-running-requests`.",
        ],
    }
}

/// transformers' Trainer, and TRL's trainers, which are built on it.
fn trainer(context: &Context, is_mac: bool) -> Ways {
    let batch = "Halve `per_device_train_batch_size`, and double `gradient_accumulation_steps` to \
        make up for it.";
    let checkpoint = "Set `gradient_checkpointing=True`, if it is off and the model supports it. \
        Training will be somewhat slower.";
    let shorter = match context.program {
        Some(Program::TrlGrpo) => {
            "Lower `max_completion_length`. If vLLM shares the GPU, lower \
            `vllm_gpu_memory_utilization` too."
        }
        Some(Program::Trl) => {
            "Lower `max_length` in the trainer's config. Longer samples are then cut."
        }
        _ => "Use shorter sequences or smaller images, as with the tokenizer's `max_length`.",
    };
    let optimizer = match is_mac {
        true => "Set `optim=\"adafactor\"`, which keeps far less for each weight than AdamW.",
        false => {
            "Set `optim=\"adamw_bnb_8bit\"`, which needs `bitsandbytes`, or `optim=\"adafactor\"`. \
            Both keep far less for each weight than AdamW."
        }
    };
    match context.stage {
        Some(Stage::Loading) => hub_weights(true, is_mac),
        Some(Stage::Optimizer) => vec![optimizer, LORA],
        Some(Stage::Evaluation) => vec![
            "Set `eval_accumulation_steps=1`, so that predictions move to RAM and do not pile up on \
             the GPU.",
            "Lower `per_device_eval_batch_size`, which is 8 unless you set it.",
            "Pass the Trainer a `preprocess_logits_for_metrics` that keeps only what the metric needs.",
        ],
        Some(Stage::Attention) => vec![HUB_ATTENTION, shorter, batch],
        Some(Stage::Generation) => vec![shorter, batch],
        Some(Stage::Loss) => some([
            Some(batch),
            unless(
                is_mac,
                "For a language model that `liger-kernel` supports, set `use_liger_kernel=True`. It \
                 computes the loss without holding all the logits.",
            ),
            Some(shorter),
        ]),
        _ => vec![batch, checkpoint, shorter],
    }
}

/// For a model that transformers loads. Training all of it in float16 would give NaNs.
fn hub_weights(is_training: bool, is_mac: bool) -> Ways {
    let four_bits = match is_training {
        true => {
            "Load it in 4 bits, with `quantization_config=BitsAndBytesConfig(load_in_4bit=True)`, \
            and train a LoRA adapter on it with `peft`."
        }
        false => {
            "Load it in 4 bits, with `quantization_config=BitsAndBytesConfig(load_in_4bit=True)`. \
            Its answers will change a little."
        }
    };
    let half = "If you only run the model, pass `torch_dtype=\"auto\"` to `from_pretrained`. Older \
        versions otherwise load it in float32, at twice the size.";
    let spread = "Pass `device_map=\"auto\"` in place of `.to(\"cuda\")`. It puts what does not fit \
        on other GPUs or in RAM.";
    some([
        (!is_training).then_some(half),
        unless(is_mac, four_bits),
        unless(is_mac || is_training, spread),
        Some("Use a smaller model."),
    ])
}

fn transformers(context: &Context, is_mac: bool) -> Ways {
    let prompts =
        "Pass fewer or shorter prompts at a time, and lower `max_new_tokens` and `num_beams`.";
    match context.stage {
        Some(Stage::Loading) => hub_weights(context.is_training, is_mac),
        Some(Stage::Attention) => vec![HUB_ATTENTION, SMALLER_BATCH],
        Some(Stage::Generation) => vec![
            prompts,
            "For one long prompt, pass `prefill_chunk_size=2048` to `generate`, which then reads it \
             in pieces.",
            SMALLER_MODEL,
        ],
        Some(Stage::Forward | Stage::Backward) if context.is_training => vec![
            SMALLER_BATCH,
            "Call `model.gradient_checkpointing_enable()`, if the model supports it.",
            LORA,
        ],
        _ => plain(context, is_mac),
    }
}

fn lightning(context: &Context, is_mac: bool) -> Ways {
    match context.stage {
        Some(Stage::Loading | Stage::Optimizer | Stage::Attention) => plain(context, is_mac),
        Some(Stage::Evaluation) => vec![
            "Lower the `batch_size` of the validation DataLoader.",
            "If `validation_step` keeps its outputs in a list, keep them with `.cpu()`, and clear the \
             list after each epoch.",
        ],
        _ => some([
            Some(
                "Halve the DataLoader's `batch_size`. Unless you step the optimizer yourself, \
                 `Trainer(accumulate_grad_batches=2)` makes up for it.",
            ),
            unless(
                is_mac,
                "Pass `precision=\"16-mixed\"` to the Trainer. Results change slightly.",
            ),
            Some("Use smaller images or shorter sequences."),
        ]),
    }
}

fn diffusers(stage: Option<Stage>, is_mac: bool) -> Ways {
    let offload = unless(
        is_mac,
        "Call `pipe.enable_model_cpu_offload()` in place of `pipe.to(\"cuda\")`. If that is not \
         enough, `pipe.enable_sequential_cpu_offload()` needs less but is slow.",
    );
    let half = Some(
        "Pass `torch_dtype=torch.float16` to `from_pretrained`, or `torch.bfloat16` if the model's \
         page says so. The default is float32, at twice the size.",
    );
    let smaller = Some("Lower `height`, `width`, `num_images_per_prompt` or `num_frames`.");
    let slices = is_mac.then_some("Call `pipe.enable_attention_slicing()`.");
    match stage {
        Some(Stage::Vae) => some([
            Some(
                "Call `pipe.vae.enable_tiling()`, which works on an image piece by piece, and for \
                 several images, `pipe.vae.enable_slicing()`.",
            ),
            offload,
            smaller,
        ]),
        Some(Stage::Loading) => some([half, offload, Some(SMALLER_MODEL)]),
        Some(Stage::Attention) => some([slices, smaller, offload, half]),
        _ => some([offload, smaller, half, slices]),
    }
}

/// For code that uses PyTorch directly, or a paste that names no program.
fn plain(context: &Context, is_mac: bool) -> Ways {
    let precision = unless(
        is_mac,
        "Turn on mixed precision. The program may call it `--amp` or `--fp16`; in your own loop, use \
         `torch.autocast` with a `GradScaler`.",
    );
    let checkpoint = Some(
        "Turn on gradient checkpointing, which computes activations again in place of keeping them. \
         In your own model, use `torch.utils.checkpoint`.",
    );
    let growth = Some(
        "If it fails only after many steps, look for tensors that are kept from each one: write \
         `total += loss.item()`, and not `total += loss`.",
    );
    let (batch, no_grad) = (Some(SMALLER_BATCH), (!context.is_training).then_some(NO_GRAD));
    match context.stage {
        Some(Stage::Loading) => some([
            Some(
                "Keep one copy of the weights on the GPU: read checkpoints with \
                 `map_location=\"cpu\"`, and `del` earlier models or restart the notebook.",
            ),
            (!context.is_training).then_some(
                "If you only run the model, call `model.half()` before it moves to the GPU, which \
                 halves float32 weights.",
            ),
            Some(SMALLER_MODEL),
        ]),
        Some(Stage::Optimizer) => some([
            Some("Pass `foreach=False` to the optimizer, so that it updates one weight at a time."),
            unless(
                is_mac,
                "Use an optimizer that keeps less, such as `bitsandbytes.optim.AdamW8bit`.",
            ),
            Some("Train fewer weights: freeze some layers, or train a LoRA adapter."),
        ]),
        Some(Stage::Attention) => some([
            batch,
            Some(
                "If the code builds the matrix of scores itself, use \
                 `F.scaled_dot_product_attention`, which can do without it.",
            ),
            no_grad,
        ]),
        Some(Stage::Vae) => some([
            Some(
                "Give the VAE fewer images or frames at a time. Turn on its tiling, if it has any.",
            ),
            Some(SMALLER_IMAGES),
            no_grad,
        ]),
        Some(Stage::Evaluation) => vec![
            "Evaluate under `with torch.no_grad():`. `model.eval()` alone still keeps everything \
             for a backward pass.",
            "Lower the evaluation's batch size, and keep its predictions with `.cpu()`.",
        ],
        Some(Stage::Loss) => {
            some([batch, Some("Compute the loss on a part of the outputs at a time."), growth])
        }
        Some(Stage::Backward) => some([batch, precision, checkpoint]),
        Some(Stage::Denoising) => vec![SMALLER_IMAGES, NO_GRAD, SMALLER_MODEL],
        _ if context.is_training => some([batch, precision, growth]),
        Some(_) => some([batch, no_grad, growth]),
        None => some([batch, no_grad, Some(SMALLER_MODEL)]),
    }
}
