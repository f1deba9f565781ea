//! What happened and why: the headline and the first paragraph.

use whyoom_rules::message::{Cause, should_have_fitted};
use whyoom_semantics::Stage;
use whyoom_trace::import::message::{Figures, Killer, Message, Source};

use crate::words::{number, percent, size};

const NOT_THE_GPU: &str = "This is the computer's main memory (RAM), and not the GPU's.";
const HELD_BY_OTHERS: &str = "Something else holds much of the GPU";

/// A headline and a summary.
pub fn describe(cause: Cause, message: &Message) -> (&'static str, String) {
    let figures = &message.figures;
    let (headline, summary) = match message.source {
        Source::Gpu | Source::Mps | Source::AsyncPool => allocator(cause, message),
        Source::Nccl | Source::Cublas | Source::Cudnn => library(message),
        Source::ServerCache => ("The server has no room for its key-value cache", cache(figures)),
        Source::VllmStart => (HELD_BY_OTHERS, server_start(figures)),
        Source::SharedMemory => (
            "Shared memory is full",
            "A DataLoader's workers pass their batches through `/dev/shm`, and it is too small. \
             This is not the GPU's memory."
                .into(),
        ),
        Source::KilledWorker => (
            "A DataLoader's worker died, probably for lack of RAM",
            format!(
                "Linux kills a process when memory runs out, and each worker has its own batches \
                 and its own copy of the dataset. {NOT_THE_GPU} A crash in the dataset's code \
                 can look the same."
            ),
        ),
        Source::Killed(killer) => kill(killer, figures),
        Source::Host => {
            let asked = request(figures);
            (
                "The computer ran out of RAM",
                format!("{asked}, and the system refused. {NOT_THE_GPU}"),
            )
        }
    };
    let stage = message.context.stage.map(|stage| format!(" It happened {}.", during(stage)));
    (headline, summary + &stage.unwrap_or_default())
}

fn during(stage: Stage) -> &'static str {
    match stage {
        Stage::Loading => "while weights were being loaded, which no smaller batch helps",
        Stage::Vae => "in the VAE, which works on images at their full size",
        Stage::Denoising => "in a denoising step",
        Stage::Attention => "in attention, which needs more the longer or larger the input is",
        Stage::Loss => "while the loss was being computed",
        Stage::Backward => "in the backward pass, which holds both activations and gradients",
        Stage::Optimizer => "in the optimizer's step, which no smaller batch helps",
        Stage::Generation => "while text was being generated",
        Stage::Evaluation => "during evaluation",
        Stage::Forward => "in the model's forward pass",
    }
}

fn request(figures: &Figures) -> String {
    format!("The program asked for {}", figures.requested.map_or("more memory".into(), size))
}

/// A figure that the cause was found from, and so is known.
fn known(bytes: Option<u64>) -> String {
    bytes.map_or("an unknown amount".into(), size)
}

fn allocator(cause: Cause, message: &Message) -> (&'static str, String) {
    let figures = &message.figures;
    let (whole, held) = (known(figures.capacity), known(figures.allocated));
    let asked = request(figures);
    let refused = match figures.free {
        Some(0) => format!("{asked}, and nothing was free."),
        Some(free) => format!("{asked}, and only {} was free.", size(free)),
        None => format!("{asked}, and there was no room."),
    };
    match cause {
        Cause::Spilled => (
            "The program needs more than the GPU has, and has spilled into RAM",
            format!(
                "Its tensors take {held}, and the GPU has {whole}. On Windows and WSL, the driver \
                 puts the rest in the computer's RAM, which is far slower. {asked}, and by then \
                 that room had run out too."
            ),
        ),
        Cause::RequestTooLarge if figures.requested > figures.capacity => (
            "One tensor is larger than the whole GPU",
            format!(
                "{asked} at once, and the GPU has {whole}. Freeing memory cannot help: that tensor \
                 must be smaller."
            ),
        ),
        Cause::RequestTooLarge => (
            "One tensor is too large for the room that is left",
            format!(
                "{refused} That one tensor is larger than all its others together, which take \
                 {held} of the GPU's {whole}."
            ),
        ),
        Cause::Limit => (
            "The program reached its own limit",
            format!(
                "{asked} with {} already taken, and it has limited itself to {} of the GPU's \
                 {whole}.",
                known(figures.reserved.or(figures.allocated)),
                known(figures.allowed)
            ),
        ),
        Cause::OutsidePytorch => (HELD_BY_OTHERS, format!("{refused} {}", outside(message))),
        Cause::PrivatePools => (
            "Private pools hold much of the GPU",
            format!(
                "{refused} Of the GPU's {whole}, {} is in private pools, which lend nothing to \
                 other tensors. CUDA graphs use such pools, as do vLLM and `torch.compile`.",
                known(figures.in_private_pools)
            ),
        ),
        Cause::Fragmentation => (
            "The GPU's spare memory is in pieces that are too small",
            format!(
                "{refused} PyTorch holds another {} that it is not using, but no single piece of \
                 it is large enough. This is called fragmentation.",
                known(figures.cached())
            ),
        ),
        Cause::Full if figures.is_overcounted() => (
            "The GPU is full",
            format!("{refused} It holds {} of the GPU's {whole}.", known(figures.this_process)),
        ),
        Cause::Full => (
            "The GPU is full",
            format!("{refused} Its tensors already take {held} of the GPU's {whole}."),
        ),
        _ => unknown(message, refused),
    }
}

fn outside(message: &Message) -> String {
    let figures = &message.figures;
    let [outside, capacity] = [figures.outside(), figures.capacity].map(Option::unwrap_or_default);
    let holder = match figures.other_processes {
        _ if message.source == Source::Mps => {
            " On a Mac that is Metal's own memory, such as a compiled graph for each new shape."
                .into()
        }
        Some(bytes) if bytes >= outside / 2 => format!(" Other processes hold {}.", size(bytes)),
        _ if super::memory::beside_pytorch(figures).is_some_and(|bytes| bytes >= outside / 2) => {
            " It is inside this process, where TensorFlow, JAX, ONNX Runtime or NCCL may hold it."
                .into()
        }
        _ => String::new(),
    };
    format!(
        "Of the GPU's {}, {} ({}) is held by something other than this program's tensors.{holder}",
        size(capacity),
        size(outside),
        percent(outside, capacity)
    )
}

fn unknown(message: &Message, refused: String) -> (&'static str, String) {
    let figures = &message.figures;
    let has_room_by_sum = figures.free.is_none() && figures.allocated.is_some();
    let reason = match (message.source, figures.requested, figures.capacity) {
        (Source::AsyncPool, None, None) => {
            "This error has no figures, so it does not show what filled the GPU.".into()
        }
        (Source::Gpu, None, None) => "This error has no figures, so it does not show what filled \
            the GPU. It may be this program, or another one."
            .into(),
        (_, None, _) => {
            "The message lacks the size that was asked for. Paste its whole line.".into()
        }
        _ if should_have_fitted(figures)
            || has_room_by_sum && (figures.reserved.is_some() || message.source == Source::Mps) =>
        {
            return (
                "The figures do not explain the failure",
                format!(
                    "{}, and by the message's own figures that should have fitted. The driver may \
                     limit one allocation, RAM may have run out, or another process may have come \
                     and gone.",
                    request(figures)
                ),
            );
        }
        (Source::AsyncPool, ..) => {
            format!("{refused} The message does not say what holds most of the GPU.")
        }
        _ if figures.reserved.is_some() && figures.free.is_some() => {
            format!("{refused} The figures point to no single cause.")
        }
        _ => format!(
            "{refused} The figures that would show why are missing. If you have the error's whole \
             line, paste that."
        ),
    };
    ("The GPU ran out of memory", reason)
}

fn library(message: &Message) -> (&'static str, String) {
    let what = match message.source {
        Source::Nccl => format!(
            "NCCL, which passes data between GPUs, asked for {} and did not get it.",
            message.figures.requested.map_or("memory".into(), size)
        ),
        Source::Cublas => "cuBLAS, which multiplies matrices, could not start. A full GPU is the \
            usual cause, and an earlier index out of range is another."
            .into(),
        _ => "cuDNN, which runs convolutions, found no way to run. A full GPU is the usual cause, \
            and an unsupported shape or a mismatched version is another."
            .to_owned(),
    };
    (
        "A CUDA library failed, probably because the GPU is full",
        format!("{what} It needs room beside what PyTorch holds."),
    )
}

fn cache(figures: &Figures) -> String {
    let sizes = figures.kv_needed.zip(figures.kv_available).map(|(needed, available)| {
        format!(" The longest request needs {}, and {} is left.", size(needed), size(available))
    });
    let wanted =
        figures.tokens_wanted.map(|it| format!(" Requests may have {} tokens.", number(it)));
    let fitting = figures.tokens_that_fit.map(|it| format!(" There is room for {}.", number(it)));
    let start = "The model's weights leave too little of the GPU for the cache that holds each \
        request's tokens.";
    [Some(start.into()), sizes, wanted, fitting].into_iter().flatten().collect()
}

fn server_start(figures: &Figures) -> String {
    match (figures.server_share, figures.free, figures.capacity) {
        (Some(share), Some(free), Some(whole)) => format!(
            "vLLM wants {} of the GPU's {}, but only {} was free when it started.",
            size(share),
            size(whole),
            size(free)
        ),
        _ => "When vLLM started, less of the GPU was free than the share that it wants.".into(),
    }
}

fn kill(killer: Killer, figures: &Figures) -> (&'static str, String) {
    let what = match killer {
        Killer::Unknown => {
            return (
                "The program was killed, probably for lack of RAM",
                format!(
                    "It was ended by signal 9, SIGKILL, which is how Linux ends a process when \
                     memory runs out. {NOT_THE_GPU} A person or a time limit can send the same \
                     signal, so this is likely and not sure."
                ),
            );
        }
        Killer::Kernel => {
            "Linux killed it, because the machine or its container ran out of memory."
        }
        Killer::Container => {
            "Its container used more memory than it is allowed, or than the machine has."
        }
        Killer::Slurm => "The job used more memory than it had asked SLURM for.",
        Killer::Lsf => "The job used more memory than it had asked LSF for.",
        Killer::Pbs => "The job used more memory than it had asked PBS for.",
        Killer::Condor => "The job used more memory than it had asked HTCondor for.",
        Killer::Ray => "Ray killed a worker, because its node had nearly run out of memory.",
        Killer::Notebook => "The notebook used all the memory of its session.",
    };
    let used = figures.host_used.map(|bytes| format!(" {} was in use.", size(bytes)));
    let limit = figures.host_limit.map(|bytes| format!(" The limit is {}.", size(bytes)));
    (
        "The program was killed for using too much RAM",
        format!("{what}{}{} {NOT_THE_GPU}", used.unwrap_or_default(), limit.unwrap_or_default()),
    )
}
