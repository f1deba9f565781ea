//! The libraries that whyoom knows: frameworks, whose own settings a fix can name, optimizers, and
//! public packages.

use enumset::{EnumSet, EnumSetType};
use serde::Deserialize;

use crate::is_library;

/// A library that runs the program's model or training loop. Traces store these numbers, so they
/// never change.
#[derive(Debug, Deserialize, EnumSetType)]
#[enumset(serialize_repr = "u32")]
pub enum Framework {
    Torchmetrics = 0,
    Trainer = 1,
    Lightning = 2,
    Fsdp = 3,
    Peft = 4,
    Transformers = 5,
    Accelerate = 6,
    /// `nn.DataParallel` on several GPUs, in one process.
    DataParallel = 7,
    /// A pipeline or a model of diffusers.
    Diffusers = 8,
    Ultralytics = 9,
    /// A web framework calls the program's code, once for each request.
    Server = 10,
}

/// A set of frameworks. It is stored as a number with one bit for each. Bits that a later release
/// has added are ignored when it is read.
pub type Frameworks = EnumSet<Framework>;

use Framework::*;

/// Files that run only if the program uses a framework, and not if it only imports it or its
/// tokenizers. A file matches a row if its path contains both parts. The first match counts.
const FILES: [(&str, &str, Framework); 17] = [
    ("/torchmetrics/", "/metric.py", Torchmetrics),
    ("/transformers/", "/trainer.py", Trainer),
    ("lightning/", "/trainer/trainer.py", Lightning),
    ("/torch/", "/distributed/fsdp/", Fsdp),
    ("/peft/", "/peft_model.py", Peft),
    ("/diffusers/", "/diffusers/pipelines/", Diffusers),
    ("/diffusers/", "/diffusers/models/", Diffusers),
    ("/ultralytics/", "/ultralytics/engine/", Ultralytics),
    ("/ultralytics/", "/ultralytics/nn/", Ultralytics),
    ("/transformers/", "/modeling_", Transformers),
    ("/accelerate/", "/accelerator.py", Accelerate),
    ("/torch/", "/nn/parallel/parallel_apply.py", DataParallel),
    ("/starlette/", "/routing.py", Server),
    // FastAPI and Gradio run a plain function in one of anyio's threads.
    ("/anyio/", "/_backends/", Server),
    ("/flask/", "/app.py", Server),
    ("/django/", "/handlers/", Server),
    ("/http/", "/server.py", Server),
];

impl Framework {
    pub fn of_frame(file: &str, function: &str) -> Option<Self> {
        let path = file.replace('\\', "/");
        let row =
            FILES.iter().find(|(package, name, _)| path.contains(package) && path.contains(name));
        row.filter(|_| is_library(file) && function != "<module>").map(|row| row.2)
    }
}

/// Whether a library file is PyTorch's own.
pub fn is_torch(file: &str) -> bool {
    format!("/{}", file.replace('\\', "/")).contains("/torch/")
}

/// The least number of tensors of a parameter's size that an optimizer keeps for each parameter.
/// `None` if that may be none, as for SGD, or is not known.
pub fn state_per_parameter(optimizer: &str) -> Option<u64> {
    match optimizer {
        "Adam" | "AdamW" | "Adamax" | "NAdam" | "RAdam" | "Adadelta" | "Rprop" | "FusedAdam" => {
            Some(2)
        }
        "RMSprop" | "Adagrad" | "ASGD" | "Lion" | "Muon" => Some(1),
        _ => None,
    }
}

/// Whether an optimizer's class is a well-known one, whose name says nothing about the user.
pub fn is_public_optimizer(name: &str) -> bool {
    name == "SGD" || state_per_parameter(name).is_some()
}

/// The same for the largest of a program's optimizers. With none known, it is Adam's.
pub fn most_state_per_parameter<'a>(optimizers: impl Iterator<Item = &'a str>) -> u64 {
    // SGD has a momentum buffer, or nothing.
    let of = |name| state_per_parameter(name).unwrap_or(u64::from(name == "SGD"));
    optimizers.map(of).max().unwrap_or(2)
}

/// The functions in which optimizers make their state.
pub const STATE_MAKERS: [&str; 2] = ["_init_group", "init_state"];

/// Packages that anyone can install, whose names say nothing of who runs them.
pub fn is_public_package(name: &str) -> bool {
    const PACKAGES: [&str; 31] = [
        "torch",
        "torchvision",
        "torchaudio",
        "torchmetrics",
        "torch_geometric",
        "triton",
        "functorch",
        "numpy",
        "scipy",
        "sklearn",
        "pandas",
        "transformers",
        "tokenizers",
        "datasets",
        "accelerate",
        "peft",
        "trl",
        "diffusers",
        "safetensors",
        "timm",
        "ultralytics",
        "lightning",
        "pytorch_lightning",
        "lightning_fabric",
        "deepspeed",
        "bitsandbytes",
        "einops",
        "vllm",
        "IPython",
        "ipykernel",
        "tqdm",
    ];
    PACKAGES.contains(&name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_framework_counts_when_its_models_run_and_not_when_it_is_imported() {
        let of = |file, function| Framework::of_frame(&format!("site-packages/{file}"), function);
        assert_eq!(of("diffusers/pipelines/flux/pipeline_flux.py", "__call__"), Some(Diffusers));
        assert_eq!(of("diffusers/models/transformers/modeling_x.py", "forward"), Some(Diffusers));
        assert_eq!(of("diffusers/models/attention.py", "<module>"), None);
        assert_eq!(of("diffusers/optimization.py", "get_scheduler"), None);
        assert_eq!(of("ultralytics/engine/trainer.py", "_do_train"), Some(Ultralytics));
    }
}
