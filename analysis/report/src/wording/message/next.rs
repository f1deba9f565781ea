//! The command that would show more than the error does, on the machine that it came from.

use whyoom_rules::message::Cause;
use whyoom_semantics::Program;
use whyoom_trace::import::message::{Killer, Message, Source, Vendor};

use crate::words::code;

/// A longer name of a script would push a command past the end of its line.
const LONGEST_SCRIPT: usize = 40;

/// The script's name, if a shell would take it as one plain word.
pub fn script(message: &Message) -> &str {
    let is_plain = |name: &&str| {
        name.len() <= LONGEST_SCRIPT
            && !name.starts_with('-')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    message.context.script.as_deref().filter(is_plain).unwrap_or("your_script.py")
}

pub fn command(cause: Cause, message: &Message) -> Option<String> {
    let context = &message.context;
    let run = code(&format!("whyoom run {}", script(message)));
    // An app or a server is not started as one script that runs to its end.
    let is_app = context.program.is_some_and(|program| {
        program.is_image_app() || matches!(program, Program::Vllm | Program::Sglang)
    });
    let is_comfy = context.program == Some(Program::Comfyui);
    let sentence = match message.source {
        Source::SharedMemory => "Next, `df -h /dev/shm` shows its size.".into(),
        Source::Killed(Killer::Unknown) | Source::KilledWorker => format!(
            "To be sure, look for \"Out of memory\" in `sudo dmesg`. On Linux, {run} then shows \
             whether the memory in use keeps growing."
        ),
        Source::Host | Source::Killed(_) if is_app => return None,
        Source::Host | Source::Killed(_) => {
            format!("Next, {run} shows whether the memory in use keeps growing.")
        }
        _ if is_app && (message.source == Source::Mps || message.vendor == Vendor::Other) => {
            return None;
        }
        // The remedies have already named the command.
        _ if cause == Cause::OutsidePytorch => return None,
        Source::AsyncPool if is_comfy => "To see what fills the GPU, start ComfyUI as \
            `whyoom run main.py`, repeat what failed, and end it with Ctrl-C. With `--disable-cuda-malloc`, \
            its own error says more too."
            .into(),
        _ if is_app => format!(
            "Before you start it again, check with {} that nothing else holds the GPU.",
            monitor(message)
        ),
        _ if context.is_notebook => "To see which variables hold the memory, run `import whyoom` \
            and then `%whyoom` in this notebook, before you restart it."
            .into(),
        // Rehearsals need Linux and a CUDA build of torch 2.5 or later.
        _ if message.is_windows
            || cause == Cause::Spilled
            || message.is_old_torch
            || message.source == Source::Mps
            || message.vendor != Vendor::Nvidia =>
        {
            format!("To see what fills the GPU, run {run} with your usual arguments.")
        }
        _ => format!(
            "To see what fills the GPU, run {run} with your usual arguments. On Linux, {} tries \
             remedies until one fits; `whyoom gpus` lists the names.",
            code(&format!("whyoom solve --gpu NAME {}", script(message)))
        ),
    };
    Some(sentence)
}

/// The command that lists the processes on a GPU.
pub fn monitor(message: &Message) -> &'static str {
    match message.vendor {
        Vendor::Nvidia => "`nvidia-smi`",
        Vendor::Amd => "`rocm-smi --showpids`",
        Vendor::Other => "your GPU's monitor",
    }
}
