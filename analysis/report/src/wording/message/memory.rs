//! Where the message says that the GPU's memory was, and what its figures leave out.

use whyoom_rules::message::Cause;
use whyoom_trace::import::message::{Figures, Message, Source};

use crate::{
    memory::{CACHED_MEANS, OUTSIDE_MEANS, Portion},
    words::{count, size},
};

/// A message rounds each figure to 0.01 GiB, so their sum can be off by about this much.
const ROUNDING_BYTES: u64 = 32 << 20;

/// What this process holds that PyTorch has not reserved.
pub fn beside_pytorch(figures: &Figures) -> Option<u64> {
    figures.this_process?.checked_sub(figures.reserved?)
}

/// Parts that do not overlap. If the message says what is free, they fill the device.
pub fn portions(message: &Message) -> Vec<Portion> {
    let figures = &message.figures;
    let is_split = figures.allocated.is_some() && !figures.is_overcounted();
    let outside = match is_split {
        true => figures.outside(),
        // The driver's figure for the whole process stands for PyTorch's, and includes the context.
        false => Figures { reserved: None, ..*figures }.outside(),
    };
    let rest = outside.map(|all| all - figures.other_processes.unwrap_or(0));
    let rest_means = match (message.source, figures.other_processes) {
        (Source::Mps, _) => "Metal's own memory.",
        (_, Some(_)) => "The CUDA context, other libraries and the driver.",
        _ => OUTSIDE_MEANS,
    };
    let parts = [
        ("allocated", "Tensors that the program holds.", figures.allocated.filter(|_| is_split)),
        ("cached", CACHED_MEANS, figures.cached().filter(|_| is_split)),
        (
            "this process",
            "Its tensors, cache and libraries.",
            figures.this_process.filter(|_| !is_split),
        ),
        ("other processes", "Other programs on the same GPU.", figures.other_processes),
        ("outside PyTorch", rest_means, rest.filter(|&bytes| bytes > 0)),
        ("free", "What the driver still had.", figures.free),
    ];
    let known: u64 = parts.iter().filter_map(|part| part.2).sum();
    let unknown = figures.capacity.and_then(|whole| whole.checked_sub(known));
    let means = match figures.free {
        Some(_) => "In use, but the message does not say by what.",
        None => "Free or in use: the message does not say.",
    };
    let unknown = ("unknown", means, unknown.filter(|&bytes| bytes > 0));
    let portion = |(name, meaning, bytes): (&str, &str, Option<u64>)| {
        Some(Portion { name: name.into(), meaning: meaning.into(), bytes: bytes? })
    };
    parts.into_iter().chain([unknown]).filter_map(portion).collect()
}

/// The figures that are in no portion, and how far the portions can be trusted.
pub fn notes(cause: Cause, message: &Message) -> Vec<String> {
    let figures = &message.figures;
    let sum: u64 = portions(message).iter().map(|part| part.bytes).sum();
    let excess = figures.capacity.filter(|whole| sum > whole + ROUNDING_BYTES).map(|whole| {
        let reason = match message.source {
            Source::Mps => "the limit on a Mac is not a hard one",
            _ if cause == Cause::Spilled || figures.free == Some(0) => {
                "the driver has put the rest in RAM"
            }
            _ => "the message counts some memory twice",
        };
        format!("That is {} more than the GPU's {}: {reason}.", size(sum - whole), size(whole))
    });
    let process = figures.this_process.zip(figures.allocated).map(|(all, allocated)| {
        let all = format!("This process holds {} in all.", size(all));
        match figures.is_overcounted() {
            true => format!(
                "{all} PyTorch counts {} in tensors, so some of them have no memory behind them, \
                 as when vLLM is asleep.",
                size(allocated)
            ),
            false => all,
        }
    });
    let cached = figures.cached().filter(|_| figures.is_overcounted());
    let cached = cached.map(|bytes| format!("It has {} cached.", size(bytes)));
    let pools = figures.in_private_pools.filter(|_| cause != Cause::PrivatePools);
    let pools =
        pools.map(|bytes| format!("Private pools have {} of what is allocated.", size(bytes)));
    let limit = figures.allowed.filter(|_| cause != Cause::Limit);
    let limit = limit.map(|bytes| format!("The program limits itself to {}.", size(bytes)));
    let cache = (cause == Cause::Full && figures.cached().is_some()).then(|| {
        "The cache is too small a part for `empty_cache()` or allocator settings to gain much."
            .into()
    });
    let ranks = match message.ranks[..] {
        [] => None,
        [rank] => Some(format!("Only rank {rank} is seen to run out here.")),
        _ => Some(format!(
            "{} ran out, and these are one's figures.",
            count(message.ranks.len() as u64, "rank")
        )),
    };
    [excess, process, cached, pools, limit, cache, ranks].into_iter().flatten().collect()
}
