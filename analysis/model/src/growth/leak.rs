//! What survives step after step, and whether that is a leak.

use whyoom_trace::{open_enum, records};

use crate::{evidence::Evidence, group::Group, holders::Holder, numbers::ratio};

/// Detached tensors are a leak from this share of the usual peak, or at this rate: a rate that looks
/// harmless in a short recording fills a GPU in a day.
const LEAK_SHARE: f64 = 0.1;
const LEAK_BYTES_PER_STEP: u64 = 256 << 10;
const SMALLEST_LEAK: u64 = 128 << 10;
const ALWAYS_A_LEAK: u64 = 64 << 20;
/// Views that keep this many times their size alive are a mistake, bounded or not.
const PINNING_RATIO: f64 = 4.0;

open_enum! {
    /// When the program reads what it has kept from earlier steps.
    pub enum Usage {
        Unknown,
        Never,
        /// In one step, as when a list is joined after the loop.
        AtTheEnd,
        Repeated,
        /// Again and again, but never in training, and it is never cleared.
        InEvaluation,
    }
}

records! {
    pub struct Growth {
        pub holder: Option<Holder>,
        pub bytes: u64,
        pub blocks: u64,
        pub bytes_per_step: u64,
        /// Those that the rate is over.
        pub steps: u64,
        pub first_step: u64,
        pub last_step: u64,
        pub nodes: u64,
        /// Graphs are what it keeps, and not mainly its own tensors, which may carry some `nodes` too.
        pub has_graph: bool,
        /// What is left of `bytes` once the stored tensors are detached.
        pub left_after_detach: u64,
        /// A later backward call runs the graphs, or was about to.
        pub graph_is_used_later: bool,
        pub is_cache: bool,
        /// The Trainer joins its evaluation's results.
        pub is_predictions: bool,
        /// No backward call ever runs the graphs.
        pub graph_is_unused: bool,
        /// Only the garbage collector frees it.
        pub is_garbage: bool,
        pub resets: u64,
        pub levelled_off: bool,
        pub max_length: Option<u64>,
        pub usage: Usage,
        /// Whether it is more than the program needs, if it is large.
        pub evidence: Evidence,
        pub concatenates: bool,
        /// For views: how many times their own size they keep alive.
        pub pinned_ratio: f64,
        pub sites: Vec<Group>,
    }
}

/// What a growth is measured against.
#[derive(Clone, Copy)]
pub struct Yardstick {
    /// The usual step's, so that a spike does not hide a leak.
    pub usual_peak: u64,
    pub peak_if_ran_out: Option<u64>,
}

impl Growth {
    /// Whether it goes on until the device is full.
    pub fn lasts(&self) -> bool {
        self.resets == 0 && !self.levelled_off && self.max_length.is_none()
    }

    pub fn has_unused_graph(&self) -> bool {
        self.has_graph && self.graph_is_unused && !self.graph_is_used_later
    }

    pub fn pins_storage(&self) -> bool {
        self.pinned_ratio >= PINNING_RATIO
    }

    pub fn is_large(&self, usual_peak: u64) -> bool {
        self.bytes >= SMALLEST_LEAK
            && (ratio(self.bytes, usual_peak) >= LEAK_SHARE
                || self.bytes_per_step >= LEAK_BYTES_PER_STEP
                || self.bytes >= ALWAYS_A_LEAK)
    }

    /// Graphs and garbage are leaks. Data is one unless it has a bound or stays in use: a list of
    /// predictions that nothing reads is a leak, and a replay buffer that is sampled is none, until
    /// it is half of what ran out.
    pub fn is_leak(&self, against: Yardstick) -> bool {
        let large = self.is_large(against.usual_peak);
        let is_meant =
            self.levelled_off || self.max_length.is_some() || self.usage == Usage::Repeated;
        let ran_out = against.peak_if_ran_out.is_some_and(|peak| 2 * self.bytes >= peak);
        match () {
            () if self.evidence != Evidence::Measured => false,
            () if self.is_cache && !self.has_graph && self.usage == Usage::Repeated => false,
            () if self.is_garbage => large,
            () if self.has_graph => self.holder.is_some() || large,
            () => large && (self.pins_storage() || !is_meant || ran_out),
        }
    }
}
