//! The plan that ends the report of a run that does not fit.

use serde_json::{Value, json};
use whyoom_model::digest::Digest;
use whyoom_projection::{
    CHUNKS, Lever, Optimizer, Proposal, Weights, gpus, has_bfloat16, trains_all_weights,
};
use whyoom_semantics::Framework::*;

use crate::{
    document::Document,
    words::{self, code, number, size},
};

fn split(plan: &Proposal) -> Option<(u64, u64)> {
    let (recorded, batch) = plan.recorded_batch_size.zip(plan.batch_size)?;
    (batch < recorded).then_some((batch, recorded / batch.max(1)))
}

fn accumulation(digest: &Digest, plan: &Proposal) -> String {
    let (batch, times) = split(plan).unwrap_or((1, 1));
    // The program may accumulate already.
    let already =
        (digest.training_steps as f64 / digest.optimizer_steps.max(1) as f64).floor() as u64;
    let is_known = digest.optimizer_steps > 0;
    let steps = times * if is_known { already.max(1) } else { 1 };
    let how = match () {
        () if digest.uses(Trainer) => format!(
            "Set `per_device_train_batch_size={}` and `gradient_accumulation_steps={steps}`.",
            batch / digest.replicas()
        ),
        () if digest.uses(Lightning) => format!(
            "Give the DataLoader `batch_size={batch}`, and the Trainer `accumulate_grad_batches={steps}`."
        ),
        () if digest.uses(Accelerate) => format!(
            "Give the DataLoader `batch_size={batch}`, use `Accelerator(gradient_accumulation_steps={steps})`, and run each step inside `with accelerator.accumulate(model):`, with `zero_grad()` after the optimizer's `step()`."
        ),
        () => format!(
            "Use a batch size of {batch}, divide the loss by {steps}, and step the optimizer once in {steps} batches."
        ),
    };
    let more = if is_known {
        String::new()
    } else {
        format!(" If you accumulate already, multiply your number by {times}.")
    };
    let norm = if plan.normalizes_batch {
        " Batch normalisation will see the smaller batches."
    } else {
        ""
    };
    let pairs = if plan.compares_samples {
        " The program seems to compare the samples of a batch with each other, as a contrastive loss does, so each will meet fewer others."
    } else if plan.normalizes_batch || digest.uses(Trainer) {
        ""
    } else {
        " This gives the same gradients if your loss is a mean over the samples."
    };
    format!("{how}{more}{norm}{pairs}")
}

/// In the words of the framework that ran.
fn instruction(digest: &Digest, plan: &Proposal, lever: &Lever) -> String {
    let (trainer, transformers) = (digest.uses(Trainer), digest.uses(Transformers));
    // float16 works on every card. Weights that are trained cannot be in it, as `caution` says.
    let uses_float16 = has_bfloat16(digest, plan.other_gpu.as_deref()) != Some(true);
    let (half, dtype, precision) = if uses_float16 {
        ("fp16", "float16", "16-mixed")
    } else {
        ("bf16", "bfloat16", "bf16-mixed")
    };
    match lever {
        Lever::Fix(kind) => format!("Fix {}, as that finding says.", words::kind(*kind)),
        Lever::Allocator(settings) => format!("Set {}.", code(&format!("PYTORCH_CUDA_ALLOC_CONF={settings}"))),
        Lever::Accumulation => accumulation(digest, plan),
        Lever::Checkpoint(_) if trainer => "Set `gradient_checkpointing=True`.".into(),
        Lever::Checkpoint(_) if transformers => "Call `model.gradient_checkpointing_enable()`.".into(),
        Lever::Checkpoint(_) => "Call each of the model's blocks through `torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)`.".into(),
        Lever::FusedAttention if transformers => "Load the model with `attn_implementation=\"sdpa\"`.".into(),
        Lever::FusedAttention => "Attend with `torch.nn.functional.scaled_dot_product_attention`.".into(),
        Lever::ChunkedLoss => format!("Compute the last layer and the loss on {CHUNKS} chunks of the tokens, each under `checkpoint`."),
        Lever::MixedPrecision if trainer => format!("Set `{half}=True`."),
        Lever::MixedPrecision if digest.uses(Lightning) => format!("Use `Trainer(precision=\"{precision}\")`."),
        Lever::MixedPrecision => format!("Run the forward pass under `torch.autocast(\"cuda\", torch.{dtype})`{}.", if uses_float16 { ", with a `GradScaler`" } else { "" }),
        Lever::Optimizer(Optimizer::Adam8bit) if trainer => "Set `optim=\"adamw_bnb_8bit\"`, which needs bitsandbytes.".into(),
        Lever::Optimizer(Optimizer::Adam8bit) => "Use `bitsandbytes.optim.AdamW8bit`.".into(),
        Lever::Lora(rank) => format!("Train adapters only: `peft.get_peft_model(model, LoraConfig(r={rank}, target_modules=\"all-linear\"))`."),
        Lever::Weights(Weights::Bf16) if trains_all_weights(digest, &plan.levers) && transformers => "Load the model with `dtype=torch.bfloat16`.".into(),
        Lever::Weights(Weights::Bf16) if trains_all_weights(digest, &plan.levers) => "Convert the model and its inputs with `.to(torch.bfloat16)`.".into(),
        Lever::Weights(Weights::Bf16) if transformers => format!("Load the model with `dtype=torch.{dtype}`."),
        Lever::Weights(Weights::Bf16) if digest.training_steps > 0 => format!("Before you add the adapters, convert the model and its inputs with `.to(torch.{dtype})`."),
        Lever::Weights(Weights::Bf16) => format!("Convert the model and its inputs with `.to(torch.{dtype})`."),
        Lever::Weights(Weights::Int8) if transformers => "Load the model with `quantization_config=BitsAndBytesConfig(load_in_8bit=True)`.".into(),
        Lever::Weights(Weights::Nf4) if transformers => format!("Load the model with `quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=\"nf4\", bnb_4bit_compute_dtype=torch.{dtype})`."),
        other => format!("Use {}.", words::lever(other)),
    }
}

fn caution(digest: &Digest, plan: &Proposal, lever: &Lever) -> &'static str {
    let is_card_unknown = has_bfloat16(digest, plan.other_gpu.as_deref()).is_none();
    match lever {
        Lever::Checkpoint(_) if plan.normalizes_batch => {
            " Batch normalisation will update its running statistics twice in each step."
        }
        Lever::Weights(Weights::Bf16)
            if is_card_unknown && trains_all_weights(digest, &plan.levers) =>
        {
            " Do so only on a card that has bfloat16, such as an RTX 30 or an A100, or later. Weights in float16 cannot be trained."
        }
        _ => "",
    }
}

struct Change {
    name: String,
    instruction: String,
    keeps_results: bool,
}

fn changes(digest: &Digest, plan: &Proposal) -> Vec<Change> {
    let change = |lever: &Lever| Change {
        name: words::lever(lever),
        instruction: instruction(digest, plan, lever) + caution(digest, plan, lever),
        keeps_results: !plan.changing_results.contains(lever),
    };
    let smaller =
        split(plan).filter(|_| !plan.levers.contains(&Lever::Accumulation)).map(|(batch, _)| {
            Change {
                name: "smaller batch".into(),
                instruction: format!("Use a batch size of {}.", number(batch)),
                keeps_results: digest.training_steps == 0,
            }
        });
    let mut all: Vec<Change> = smaller.into_iter().chain(plan.levers.iter().map(change)).collect();
    all.sort_by_key(|change| !change.keeps_results);
    all
}

fn command(digest: &Digest, plan: &Proposal) -> String {
    let recorded = digest.devices.first().and_then(|device| gpus::named(&device.gpu));
    let nearest = gpus::GPUS.into_iter().min_by_key(|gpu| gpu.capacity.abs_diff(plan.capacity));
    let gpu = plan
        .other_gpu
        .as_deref()
        .and_then(gpus::named)
        .or(recorded)
        .or(nearest)
        .unwrap_or(gpus::GPUS[0]);
    let is_its_size =
        plan.other_gpu.is_some() || gpu.capacity.abs_diff(plan.capacity) < plan.capacity / 50;
    let outside = digest.devices.first().and_then(|device| device.outside);
    let context = outside.map_or(0, |reading| reading.outside());
    let capacity = match is_its_size {
        true => String::new(),
        false => format!(" --capacity {}MiB --context {}MiB", plan.capacity >> 20, context >> 20),
    };
    let script =
        digest.environment.script.rsplit(['/', '\\']).next().filter(|name| !name.is_empty());
    let more = if digest.environment.arguments.is_empty() { "" } else { " YOUR-ARGUMENTS" };
    format!("whyoom rehearse --gpu {}{capacity} {}{more}", gpu.name, script.unwrap_or("train.py"))
}

pub fn document(digest: &Digest, plan: &Proposal) -> Document {
    let (mut out, capacity) = (Document::default(), size(plan.capacity));
    if plan.is_hopeless {
        out.heading(format!("No plan fits {capacity}, or any one GPU"));
        out.text(
            "The model has to be sharded over several. `whyoom whatif --gpus N` projects that.",
        );
        return out;
    }
    out.heading(match &plan.other_gpu {
        Some(gpu) => {
            format!("No plan fits {capacity}. The smallest GPU that would do is the {gpu}")
        }
        None => format!("A plan that fits {capacity}"),
    });
    let mark = |change: Change| {
        format!(
            "{}{}",
            if change.keeps_results { "" } else { "Changes the results: " },
            change.instruction
        )
    };
    out.bullets(changes(digest, plan).into_iter().map(mark).collect());
    let peak = match plan.is_guessed {
        true => format!(
            "The run died before its largest step had ended, so the rest is a cautious guess: {} at most.",
            size(plan.peak_allocated)
        ),
        false => format!("The peak would be about {}.", size(plan.peak_allocated)),
    };
    out.text(format!(
        "{peak} Make the changes, and check them with no GPU: {}",
        code(&command(digest, plan))
    ));
    out
}

pub(crate) fn json(digest: &Digest, plan: &Proposal) -> Value {
    let change = |change: Change| json!({ "lever": change.name, "instruction": change.instruction, "changes_results": !change.keeps_results });
    json!({
        "fits": plan.other_gpu.is_none() && !plan.is_hopeless,
        "smallest_gpu": plan.other_gpu,
        "changes": changes(digest, plan).into_iter().map(change).collect::<Value>(),
        "batch_size": plan.batch_size,
        "peak_allocated": plan.peak_allocated,
        "is_guessed": plan.is_guessed,
        "command": (!plan.is_hopeless).then(|| command(digest, plan)),
    })
}
