//! Finds the cause in a pasted error message, by the same thresholds as the rules use on a trace.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::ratio;
use whyoom_trace::import::message::{Message, Source};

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
    /// A request of NCCL, cuBLAS or cuDNN failed.
    Library,
    /// vLLM has no room for its key-value cache.
    KvCache,
    HostMemory,
    SharedMemory,
    Unknown,
}

/// Up to this much may be reported as free and still serve no request, since the allocator asks the
/// driver for whole segments.
const UNUSABLE_BYTES: u64 = 64 << 20;

pub fn judge(message: &Message) -> Cause {
    match message.source {
        Source::Nccl | Source::Cublas | Source::Cudnn => return Cause::Library,
        Source::VllmCache => return Cause::KvCache,
        Source::VllmStart => return Cause::OutsidePytorch,
        Source::Host | Source::KilledWorker => return Cause::HostMemory,
        Source::SharedMemory => return Cause::SharedMemory,
        Source::Gpu | Source::Mps | Source::AsyncPool => {}
    }
    let Some((requested, capacity)) = message.requested.zip(message.capacity) else {
        return Cause::Unknown;
    };
    let [allocated, cached, outside, free] =
        [message.allocated, message.cached(), message.outside(), message.free]
            .map(Option::unwrap_or_default);
    let is_short = allocated + requested + outside + cached > capacity
        || message.free.is_some_and(|free| free + cached < requested);
    let reserved = allocated + cached;
    let is_over_own_limit = message
        .allowed
        .is_some_and(|allowed| allowed < capacity && allocated + requested > allowed);
    let pools_hold_much =
        message.in_private_pools.is_some_and(|bytes| ratio(bytes, reserved) >= PROBLEM_SHARE);
    let needed_the_cache = cached + free >= requested && free < requested.max(cached);
    if requested > capacity {
        Cause::RequestTooLarge
    } else if is_over_own_limit {
        Cause::Limit
    } else if free >= requested + UNUSABLE_BYTES {
        // By the message's own figures, the request should have fitted.
        Cause::Unknown
    } else if is_large(outside, capacity) && outside + free + cached >= requested {
        Cause::OutsidePytorch
    } else if pools_hold_much {
        Cause::PrivatePools
    } else if needed_the_cache && is_stranded(cached, reserved) {
        Cause::Fragmentation
    } else if is_short && requested > allocated {
        Cause::RequestTooLarge
    } else if is_short {
        Cause::Full
    } else {
        Cause::Unknown
    }
}
