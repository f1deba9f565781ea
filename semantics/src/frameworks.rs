//! The libraries whose own settings a fix can be given in.

use crate::is_library;

/// Traces store these numbers, so they never change. Where several ran, the first counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

use Framework::*;

/// Two parts of a library file's path: files that run only if the program uses that framework, and
/// not just imports it or its tokenizers. The first match counts.
const FILES: [(&str, &str, Framework); 8] = [
    ("/torchmetrics/", "/metric.py", Torchmetrics),
    ("/transformers/", "/trainer.py", Trainer),
    ("lightning/", "/trainer/trainer.py", Lightning),
    ("/torch/", "/distributed/fsdp/", Fsdp),
    ("/peft/", "/peft_model.py", Peft),
    ("/transformers/", "/modeling_", Transformers),
    ("/accelerate/", "/accelerator.py", Accelerate),
    ("/torch/", "/nn/parallel/parallel_apply.py", DataParallel),
];

impl Framework {
    pub fn of_frame(file: &str, function: &str) -> Option<Self> {
        let path = file.replace('\\', "/");
        let row =
            FILES.iter().find(|(package, name, _)| path.contains(package) && path.contains(name));
        row.filter(|_| is_library(file) && function != "<module>").map(|row| row.2)
    }

    /// Its bit in a set of them.
    pub fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// Whether a library file is PyTorch's own.
pub fn is_torch(file: &str) -> bool {
    format!("/{}", file.replace('\\', "/")).contains("/torch/")
}

/// How many tensors like a parameter an optimizer keeps for it, at least. `None` for an optimizer
/// whose state is smaller than that, or not known.
pub fn state_per_parameter(optimizer: &str) -> Option<u64> {
    match optimizer {
        "Adam" | "AdamW" | "Adamax" | "NAdam" | "RAdam" | "Adadelta" | "Rprop" | "FusedAdam" => {
            Some(2)
        }
        "RMSprop" | "Adagrad" | "ASGD" | "Lion" | "Muon" => Some(1),
        _ => None,
    }
}

/// The functions in which optimizers make their state.
pub const STATE_MAKERS: [&str; 2] = ["_init_group", "init_state"];

/// Packages that anyone can install, whose names say nothing of who runs them.
pub fn is_public_package(name: &str) -> bool {
    const PACKAGES: [&str; 30] = [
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
