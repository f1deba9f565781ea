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
}

use Framework::*;

/// Part of a library file's path. The first match counts.
const FILES: [(&str, Framework); 8] = [
    ("/torchmetrics/", Torchmetrics),
    ("/transformers/trainer.py", Trainer),
    ("/lightning/pytorch/trainer/", Lightning),
    ("/pytorch_lightning/trainer/", Lightning),
    ("/torch/distributed/fsdp/", Fsdp),
    ("/peft/", Peft),
    ("/transformers/", Transformers),
    ("/accelerate/accelerator.py", Accelerate),
];

impl Framework {
    pub fn of_file(file: &str) -> Option<Self> {
        let path = file.replace('\\', "/");
        FILES.iter().find(|(place, _)| path.contains(place) && is_library(file)).map(|row| row.1)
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
