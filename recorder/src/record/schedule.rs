//! When to search for holders, and to sample graphs and inputs: often at first, then ever more rarely.

use whyoom_trace::{Device, Occasion};

use crate::sys::interpreter;

/// A peak below this many bytes is not worth a search.
const SMALLEST_PEAK: u64 = 256 << 10;
/// The inputs of this many calls in a row show which of their dimensions vary.
const FIRST_CALLS: u64 = 16;
/// Bounds the trace's size where new call sites keep appearing.
const MOST_SAMPLED_CALLS: u64 = 256;

/// Of the scheduled searches with no change since the one before, all but one in this many are left out.
const UNCHANGED_SEARCHES: u64 = 3;
/// After this many backward calls, a graph is sampled only if there has been a change.
const ALWAYS_SAMPLED: u64 = 64;

#[derive(Default)]
pub struct Schedule {
    /// Counts the signs that the run does not just repeat itself: a new site, a higher peak, a step
    /// with more alive than any before it, or another reading of the host's memory.
    changes: u64,
    /// The most that any step has found alive, and how often either figure has risen.
    most_blocks: usize,
    most_bytes: u64,
    rises: u64,
    /// That count at the last scheduled search, and how many have been due since with the same.
    searched_at: (u64, u64),
    /// The same count at the last two samples of a graph.
    sampled_at: [u64; 2],
    allocations: u64,
    /// The count of allocations at which to search next. Each gap is half as long as the run so
    /// far.
    next_search: u64,
    calls: u64,
    sampled_calls: u64,
    inputs_are_due: bool,
    /// By [`Device::index`].
    peaks: Vec<Peak>,
    backwards: u64,
    batches: u64,
    /// How many garbage collections have freed a tensor.
    fruitful_collections: u64,
    garbage_is_due: bool,
    due: Option<Occasion>,
    /// Whether Python already has a pending call of ours.
    queued: bool,
}

#[derive(Clone, Copy, Default)]
struct Peak {
    bytes: u64,
    /// The count of allocations when the peak was set.
    set_at: u64,
    /// The peak as it was at the last search on the way up, and at the last one on returning to it.
    searched_rising: u64,
    searched_returning: u64,
}

impl Schedule {
    /// Returns whether the peak has risen markedly.
    #[inline]
    pub fn allocated(&mut self, device: Device, bytes: u64) -> bool {
        self.allocations += 1;
        if self.allocations >= self.next_search {
            self.search_on_schedule();
        }
        if self.peaks.len() <= device.index() {
            self.peaks.resize(device.index() + 1, Peak::default());
            // A new device gets a search at once, which checks the hooks' totals against torch's
            // own.
            self.request(Occasion::Schedule);
        }
        let is_higher = self.peaks[device.index()].deserves_search(bytes, self.allocations);
        if is_higher {
            self.request(Occasion::Peak);
        }
        is_higher
    }

    #[cold]
    fn search_on_schedule(&mut self) {
        self.next_search = self.allocations + self.allocations / 2 + 16;
        let (changes, unchanged) = self.searched_at;
        self.searched_at = (self.changes, if changes == self.changes { unchanged + 1 } else { 0 });
        let is_routine = self.calls.max(self.backwards) > FIRST_CALLS;
        if !is_routine || self.searched_at.1.is_multiple_of(UNCHANGED_SEARCHES) {
            self.request(Occasion::Schedule);
        }
    }

    pub fn note_change(&mut self) {
        self.changes += 1;
    }

    /// Call it once a step, with what is alive. A leak that begins late, below an earlier peak, shows
    /// only here.
    pub fn count_alive(&mut self, blocks: usize, bytes: u64) {
        if blocks > self.most_blocks || bytes > self.most_bytes {
            self.most_blocks = self.most_blocks.max(blocks);
            self.most_bytes = self.most_bytes.max(bytes);
            self.rises += 1;
            self.changes += 1;
            if self.rises >= FIRST_CALLS && self.rises.is_power_of_two() {
                self.request(Occasion::Schedule);
            }
        }
    }

    pub fn changes(&self) -> u64 {
        self.changes
    }

    pub fn model_is_called(&mut self, is_new_site: bool) {
        self.calls += 1;
        if self.calls == 1 {
            self.request(Occasion::Schedule);
        }
        let is_sample = is_new_site || self.calls <= FIRST_CALLS || self.calls.is_power_of_two();
        if is_sample && self.sampled_calls < MOST_SAMPLED_CALLS {
            (self.inputs_are_due, self.sampled_calls) = (true, self.sampled_calls + 1);
            self.queue();
        }
    }

    pub fn take_inputs_are_due(&mut self) -> bool {
        std::mem::take(&mut self.inputs_are_due)
    }

    /// How often an outermost model has been called, and how many backward calls there have been.
    pub fn calls_and_backwards(&self) -> (u64, u64) {
        (self.calls, self.backwards)
    }

    pub fn has_seen_model(&self) -> bool {
        self.calls > 0
    }

    pub fn has_seen_loader(&self) -> bool {
        self.batches > 0
    }

    pub fn has_seen_backward(&self) -> bool {
        self.backwards > 0
    }

    /// The first fetch gets a search, as the DataLoader's frames are the one sure place to find its
    /// batch size.
    pub fn batch_is_loading(&mut self) {
        self.batches += 1;
        if self.batches == 1 {
            self.request(Occasion::Schedule);
        }
    }

    /// Whether to sample this backward call's graph: at a new site, and at calls 2 and 3, 8 and 9,
    /// 32 and 33 and so on. They come in pairs, so that a program with two backward calls a step
    /// shows both.
    pub fn wants_graph(&mut self, new_site: bool) -> bool {
        self.backwards += 1;
        let is_sample = |call: u64| call.is_power_of_two() && call.ilog2() % 2 == 1;
        let is_due = is_sample(self.backwards) || is_sample(self.backwards - 1);
        let is_news = self.backwards <= ALWAYS_SAMPLED || self.sampled_at[0] != self.changes;
        if is_due {
            self.sampled_at = [self.sampled_at[1], self.changes];
        }
        new_site || (is_due && is_news)
    }

    pub fn collection_freed(&mut self) {
        self.fruitful_collections += 1;
        self.garbage_is_due = self.fruitful_collections.is_power_of_two();
    }

    pub fn wants_garbage(&mut self) -> bool {
        std::mem::take(&mut self.garbage_is_due)
    }

    /// Asks for a search at the next safe point. Of several requests, the most urgent one counts.
    #[cold]
    pub fn request(&mut self, occasion: Occasion) {
        let urgency = |occasion| match occasion {
            Occasion::Schedule => 0,
            Occasion::OutOfMemory => 2,
            Occasion::End => 3,
            _ => 1,
        };
        if self.due.is_none_or(|due| urgency(due) < urgency(occasion)) {
            self.due = Some(occasion);
        }
        self.queue();
    }

    fn queue(&mut self) {
        self.queued = self.queued || interpreter::request_safe_point();
    }

    pub fn take_due(&mut self) -> Option<Occasion> {
        self.queued = false;
        self.due.take()
    }

    pub fn is_due(&self) -> bool {
        self.due.is_some()
    }
}

impl Peak {
    /// The true peak is known only once it has passed. So there is a search on the way up, at each
    /// marked rise, and once more when a later step comes back to the top.
    #[inline]
    fn deserves_search(&mut self, bytes: u64, now: u64) -> bool {
        /// Within this many allocations of the peak, memory has not yet left the top.
        const ALLOCATIONS_IN_PASSING: u64 = 8;
        /// Memory is at the top within one part in this many of the peak.
        const NEAR_THE_TOP: u64 = 32;
        /// A search is repeated once the peak has risen by one part in this many.
        const MARKED_ON_THE_WAY_UP: u64 = 4;
        const MARKED_ON_RETURNING: u64 = 16;
        if bytes < SMALLEST_PEAK.max(self.bytes - self.bytes / NEAR_THE_TOP) {
            return false;
        }
        let (searched, by) = if bytes > self.bytes {
            (self.bytes, self.set_at) = (bytes, now);
            (&mut self.searched_rising, MARKED_ON_THE_WAY_UP)
        } else if now > self.set_at + ALLOCATIONS_IN_PASSING {
            (&mut self.searched_returning, MARKED_ON_RETURNING)
        } else {
            return false;
        };
        let markedly_higher = self.bytes > *searched + *searched / by;
        if markedly_higher {
            *searched = self.bytes;
        }
        markedly_higher
    }
}
