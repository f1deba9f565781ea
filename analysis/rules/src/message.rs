//! Finds the cause in a pasted error message, by the same thresholds as the rules use on a trace.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::ratio;
use whyoom_trace::import::message::{Figures, Message, Source};

use crate::{
    finding::PROBLEM_SHARE,
    kinds::{fragmentation::is_stranded, outside_pytorch::is_large},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    RequestTooLarge,
    /// The program's own limit on PyTorch's memory was reached.
    Limit,
    OutsidePytorch,
    PrivatePools,
    Fragmentation,
    /// The device is simply full of tensors.
    Full,
    /// More is allocated than the device has, so the driver has put the rest in the host's memory.
    Spilled,
    /// A request of NCCL, cuBLAS or cuDNN failed.
    Library,
    /// vLLM or SGLang has no room for its key-value cache.
    KvCache,
    HostMemory,
    SharedMemory,
    Unknown,
}

/// Up to this much may be reported as free and still serve no request, since the allocator asks the
/// driver for whole segments.
const UNUSABLE_BYTES: u64 = 64 << 20;

pub fn judge(message: &Message) -> Cause {
    let figures = &message.figures;
    match message.source {
        Source::Nccl | Source::Cublas | Source::Cudnn => Cause::Library,
        Source::ServerCache => Cause::KvCache,
        Source::VllmStart => Cause::OutsidePytorch,
        Source::Host | Source::KilledWorker | Source::Killed(_) => Cause::HostMemory,
        Source::SharedMemory => Cause::SharedMemory,
        Source::Gpu | Source::AsyncPool if has_spilled(figures) => Cause::Spilled,
        source => by_figures(source, figures).unwrap_or(Cause::Unknown),
    }
}

fn has_spilled(figures: &Figures) -> bool {
    let both = figures.allocated.zip(figures.capacity);
    both.is_some_and(|(allocated, capacity)| allocated > capacity) && !figures.is_overcounted()
}

/// Whether the message's own figures say that the request should have succeeded.
pub fn should_have_fitted(figures: &Figures) -> bool {
    let both = figures.free.zip(figures.requested);
    both.is_some_and(|(free, requested)| free >= requested + UNUSABLE_BYTES)
}

/// `None` if a figure that the answer turns on is missing, or if the figures show no shortage.
fn by_figures(source: Source, figures: &Figures) -> Option<Cause> {
    let (requested, capacity) = (figures.requested?, figures.capacity?);
    if requested > capacity {
        return Some(Cause::RequestTooLarge);
    }
    // With room on the device, only the limit can have refused the request, and it counts the cache.
    let counted = figures.reserved.filter(|_| should_have_fitted(figures)).or(figures.allocated);
    let limit = figures.allowed.filter(|&allowed| allowed < capacity);
    if limit.zip(counted).is_some_and(|(limit, counted)| counted + requested > limit) {
        return Some(Cause::Limit);
    }
    if should_have_fitted(figures) {
        return None;
    }
    // From here, each of these is the least that the message shows there to be.
    let [cached, outside, free] =
        [figures.cached(), figures.outside(), figures.free].map(Option::unwrap_or_default);
    if is_large(outside, capacity) && outside + free + cached >= requested {
        return Some(Cause::OutsidePytorch);
    }
    let allocated = figures.allocated?;
    let reserved = allocated + cached;
    if figures.in_private_pools.is_some_and(|bytes| ratio(bytes, reserved) >= PROBLEM_SHARE) {
        return Some(Cause::PrivatePools);
    }
    let needed_the_cache = cached + free >= requested && free < requested.max(cached);
    if needed_the_cache && is_stranded(cached, reserved) {
        return Some(Cause::Fragmentation);
    }
    // Memory that is in use and that the message does not account for may be the real cause.
    let unaccounted = capacity.saturating_sub(reserved + outside + free);
    let may_be_the_cause = match source {
        Source::AsyncPool => unaccounted > allocated,
        _ => is_stranded(unaccounted, allocated + unaccounted),
    };
    if figures.free.is_some() && may_be_the_cause && unaccounted + free >= requested {
        return None;
    }
    let is_short = reserved + outside + requested > capacity
        || figures.free.is_some_and(|free| free + cached < requested);
    is_short.then_some(if requested > allocated { Cause::RequestTooLarge } else { Cause::Full })
}

#[cfg(test)]
mod tests {
    use whyoom_trace::import::message::parse;

    use super::*;

    /// The sizes are in GiB: requested, free, allocated and cached, on a card of 16.
    fn error([requested, free, allocated, cached]: [f64; 4], processes: &str) -> String {
        format!(
            "CUDA out of memory. Tried to allocate {requested} GiB. GPU 0 has a total capacity of \
             16.00 GiB of which {free} GiB is free. {processes} Of the allocated memory \
             {allocated} GiB is allocated by PyTorch, and {cached} GiB is reserved by PyTorch but \
             unallocated."
        )
    }

    fn cause(text: &str) -> Cause {
        judge(&parse(text).unwrap())
    }

    #[test]
    fn more_than_the_card_has_is_spilled_unless_the_driver_denies_it() {
        let sizes = [1.0, 0.0, 21.0, 5.0];
        assert_eq!(cause(&error(sizes, "")), Cause::Spilled);
        assert_eq!(cause(&error([1.0, 0.0, 21.0, 0.1], "This process has 15.9 GiB.")), Cause::Full);
    }

    #[test]
    fn a_cut_message_gets_only_the_cause_that_its_figures_prove() {
        let cut = |text: String, at: &str| cause(&text[..text.find(at).unwrap()]);
        let fragmented = || error([2.0, 1.0, 9.0, 5.5], "Process 7 has 15 GiB memory in use.");
        assert_eq!(cause(&fragmented()), Cause::Fragmentation);
        for at in [", and", "Of the", "Process", "of which"] {
            assert_eq!(cut(fragmented(), at), Cause::Unknown, "{at}");
        }
        assert_eq!(cut(error([2.0, 0.5, 15.0, 0.1], ""), ", and"), Cause::Full);
        let shared = error([2.0, 0.5, 3.0, 0.1], "This process has 3.5 GiB memory in use.");
        assert_eq!(cut(shared, "Of the"), Cause::OutsidePytorch);
    }

    #[test]
    fn a_limit_counts_the_cache() {
        assert_eq!(cause(&error([1.0, 8.0, 6.0, 1.5], "8.00 GiB allowed;")), Cause::Limit);
    }
}
