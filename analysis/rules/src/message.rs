//! The cause that a pasted error shows, by the tests that a trace's rules use.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::ratio;
use whyoom_trace::import::message::{Message, Source};

use crate::{
    finding::MARKED_SHARE,
    kinds::{fragmentation::is_stranded, outside_pytorch::is_marked},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    RequestTooLarge,
    Limit,
    OutsidePytorch,
    PrivatePools,
    Fragmentation,
    Full,
    Library,
    KvCache,
    HostMemory,
    SharedMemory,
    Unknown,
}

/// The driver calls its last pieces free, and the allocator asks for whole segments.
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
    match () {
        () if requested > capacity => Cause::RequestTooLarge,
        () if message
            .allowed
            .is_some_and(|allowed| allowed < capacity && allocated + requested > allowed) =>
        {
            Cause::Limit
        }
        () if free >= requested + UNUSABLE_BYTES => Cause::Unknown,
        () if is_marked(outside, capacity) && outside + free + cached >= requested => {
            Cause::OutsidePytorch
        }
        () if message
            .in_private_pools
            .is_some_and(|bytes| ratio(bytes, allocated + cached) >= MARKED_SHARE) =>
        {
            Cause::PrivatePools
        }
        () if cached + free >= requested
            && free < requested.max(cached)
            && is_stranded(cached, allocated + cached) =>
        {
            Cause::Fragmentation
        }
        () if is_short && requested > allocated => Cause::RequestTooLarge,
        () if is_short => Cause::Full,
        () => Cause::Unknown,
    }
}
