//! What survives step after step, and whether that is a leak.

use whyoom_trace::{Link, open_enum, records};

use crate::{evidence::Evidence, group::Group, holders::Holder, numbers::ratio};

/// Growth is large from this share of the usual step's peak.
const LEAK_SHARE: f64 = 0.1;
/// It is also large at this rate, which looks harmless in a short recording and fills a GPU in a
/// day.
const LEAK_BYTES_PER_STEP: u64 = 256 << 10;
/// Less than this in all is never large, whatever its share or rate.
const SMALLEST_LEAK: u64 = 128 << 10;
/// This much in all is large, whatever its share or rate.
const ALWAYS_LARGE: u64 = 64 << 20;
/// Views that keep this many times their size alive are a mistake, bounded or not.
const PINNING_RATIO: f64 = 4.0;

open_enum! {
    /// When the program reads what it has kept from earlier steps.
    pub enum Usage {
        Unknown,
        Never,
        /// In one step, as when a list is joined after the loop.
        AtTheEnd,
        /// In several steps, as a replay buffer is.
        Repeated,
        /// Again and again, but only in steps that do not train, and the container is never
        /// cleared.
        InEvaluation,
    }
}

records! {
    /// Blocks that survive step after step under one holder.
    pub struct Growth {
        pub holder: Option<Holder>,
        pub bytes: u64,
        pub blocks: u64,
        pub bytes_per_step: u64,
        /// The number of steps that `bytes_per_step` is averaged over.
        pub steps: u64,
        pub first_step: u64,
        pub last_step: u64,
        /// The autograd nodes that the holder keeps alive.
        pub nodes: u64,
        /// The growth is mainly autograd graphs. If it is mainly the stored tensors themselves,
        /// this is false even though they may carry some `nodes`.
        pub has_graph: bool,
        /// What is left of `bytes` once the stored tensors are detached.
        pub left_after_detach: u64,
        /// A later backward call runs the graphs, or was about to.
        pub graph_is_used_later: bool,
        /// It is a key-value cache.
        pub is_cache: bool,
        /// It is the evaluation results that Hugging Face's Trainer concatenates.
        pub is_predictions: bool,
        /// No backward call ever runs the graphs.
        pub graph_is_unused: bool,
        /// Only the garbage collector frees it.
        pub is_garbage: bool,
        /// How often it was released after growing, as a list is that is cleared in each epoch.
        pub resets: u64,
        /// It stopped growing long before the run ended, or before it was released.
        pub levelled_off: bool,
        /// The `maxlen` of the deque that holds it.
        pub max_length: Option<u64>,
        pub usage: Usage,
        /// Measured if the growth, when large, is known to be more than the program needs. Inferred
        /// if it may be set-up, or data that is used.
        pub evidence: Evidence,
        /// It is one tensor that is replaced with ever larger ones.
        pub concatenates: bool,
        /// For views: how many times their own size they keep alive.
        pub pinned_ratio: f64,
        pub sites: Vec<Group>,
    }
}

/// The sizes that a growth is compared with, to judge whether it is a leak.
#[derive(Clone, Copy)]
pub struct LeakScale {
    /// The peak of the usual step. The run's peak could be a spike, which would hide a leak.
    pub usual_peak: u64,
    pub peak_if_ran_out: Option<u64>,
}

impl Growth {
    /// Whether it would go on growing until the device is full.
    pub fn lasts(&self) -> bool {
        self.goes_on() && self.max_length.is_none()
    }

    /// Whether it has been neither released nor seen to stop.
    pub fn goes_on(&self) -> bool {
        self.resets == 0 && !self.levelled_off
    }

    /// For a deque with a limit: the earliest step in which it is full, which is if each block is an item.
    pub fn reaches_limit_at(&self) -> Option<u64> {
        let steps = self.max_length?.saturating_mul(self.steps) / self.blocks.max(1);
        Some(self.first_step.saturating_add(steps))
    }

    pub fn has_unused_graph(&self) -> bool {
        self.has_graph && self.graph_is_unused && !self.graph_is_used_later
    }

    /// Whether only a hook on a graph leads to the tensors that keep that graph alive.
    pub fn is_hook_cycle(&self) -> bool {
        self.nodes > 0 && self.holder.as_ref().is_some_and(|holder| holder.path.has(Link::Hook))
    }

    /// Whether it is small views that keep much larger tensors alive.
    pub fn pins_storage(&self) -> bool {
        self.pinned_ratio >= PINNING_RATIO
    }

    pub fn is_large(&self, usual_peak: u64) -> bool {
        self.bytes >= SMALLEST_LEAK
            && (ratio(self.bytes, usual_peak) >= LEAK_SHARE
                || self.bytes_per_step >= LEAK_BYTES_PER_STEP
                || self.bytes >= ALWAYS_LARGE)
    }

    /// Large garbage is a leak, and so are graphs that are large or have a known holder.
    ///
    /// Large data is a leak unless it has a bound or stays in use. So a list of predictions that
    /// nothing reads is a leak. A replay buffer that is sampled is not, unless the device ran out
    /// and the buffer was half of the peak.
    pub fn is_leak(&self, scale: LeakScale) -> bool {
        let large = self.is_large(scale.usual_peak);
        let is_meant =
            self.levelled_off || self.max_length.is_some() || self.usage == Usage::Repeated;
        let caused_oom = scale.peak_if_ran_out.is_some_and(|peak| 2 * self.bytes >= peak);
        let is_cache_in_use = self.is_cache && !self.has_graph && self.usage == Usage::Repeated;
        if self.evidence != Evidence::Measured || is_cache_in_use {
            false
        } else if self.is_garbage {
            large
        } else if self.has_graph {
            self.holder.is_some() || large
        } else {
            large && (self.pins_storage() || !is_meant || caused_oom)
        }
    }
}
