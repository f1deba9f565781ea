//! When blocks were last read, in the windows in which the recorder watched.
//!
//! Time is counted in allocations here. A block is dead at every allocation from its last read on.

use std::ops::Range;

use rustc_hash::FxHashMap;
use whyoom_trace::{Block, BlockId, Device, Ending, Position, Reads as Listing};

use super::{clock::Clock, highs::Highs};
use crate::{catalog::Catalog, facts, ledger::Ledger, steps::Steps};

/// A block that was seen not to be read for a while.
#[derive(Clone, Copy)]
pub struct Idle {
    pub block: Block,
    /// The first allocation after its last read, or the window's first if it was not read in the
    /// window.
    pub since: BlockId,
    /// The first allocation after its free, or after the window.
    pub until: BlockId,
    /// The block was still alive when the window ended, and may have been read later.
    pub is_open: bool,
}

/// A stretch of the run in which every read was seen.
#[derive(Clone, Default)]
pub struct Window {
    pub start: Position,
    pub end: Position,
    /// The ids of its first block, and of the first one after it.
    blocks: Range<BlockId>,
    /// Each device's needed peak, counting the blocks of `alive` as needed throughout.
    pub highs: FxHashMap<Device, Highs>,
    /// The blocks that were alive at the window's end, and had gone unread for long enough to
    /// judge.
    pub alive: Vec<Idle>,
}

/// How many of a site's blocks were read after the step that made them, and how many were not.
#[derive(Clone, Copy, Default)]
pub struct SiteReads {
    pub unread: u64,
    pub read: u64,
    /// The most steps between a block's allocation and a read of it.
    pub longest_wait: u64,
    /// The first and the last step that read a block from two or more steps before.
    pub late_steps: Option<(u64, u64)>,
}

#[derive(Clone, Default)]
pub struct Reads {
    pub windows: Vec<Window>,
    pub sites: Vec<SiteReads>,
    /// Blocks that were dead at their device's peak, and were freed in the same window.
    pub freed_after_peak: FxHashMap<Device, Vec<Idle>>,
}

/// The recorder's listings of live blocks and their last reads. One window may have several, each
/// longer than the one before.
pub fn listings(catalog: &Catalog) -> Vec<&Listing> {
    let mut listings: Vec<_> = facts!(catalog, Reads).collect();
    listings.sort_by_key(|listing| (listing.start, listing.end));
    listings
}

/// What the watcher reads beside the events.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub catalog: &'a Catalog,
    pub steps: &'a Steps,
    pub listings: &'a [&'a Listing],
}

#[derive(Clone, Default)]
pub struct ReadWatcher {
    /// How many of the listings it has passed.
    passed: usize,
    /// Where a window next opens, or a listing is next due.
    next_position: Position,
    window: Option<Window>,
    /// By device: the block that set its peak so far.
    peaks: Vec<BlockId>,
    reads: Reads,
    /// In a run that goes on, only the next listing tells whether a window ended with its last one.
    /// Until then the watcher goes on as if it had not, and this is the result if it had.
    if_ended: Option<Reads>,
}

impl ReadWatcher {
    pub fn catch_up(&mut self, Context { catalog, listings, .. }: Context) {
        if let Some(next) = listings.get(self.passed)
            && let Some(if_ended) = self.if_ended.take()
            && self.window.take_if(|window| window.start != next.start).is_some()
        {
            self.reads = if_ended;
        }
        for reads in [&mut self.reads].into_iter().chain(&mut self.if_ended) {
            reads.sites.resize(catalog.tables().sites.len(), SiteReads::default());
        }
        self.peaks.resize(Device::COUNT, BlockId(0));
        self.next_position = 0;
    }

    #[inline(always)]
    pub fn alloc(&mut self, block: &Block, is_peak: bool, ledger: &Ledger) {
        if is_peak {
            self.peaks[ledger.device(block).index()] = block.id;
            for reads in [&mut self.reads].into_iter().chain(&mut self.if_ended) {
                reads.freed_after_peak.remove(&ledger.device(block));
            }
        }
        if let Some(window) = &mut self.window {
            let device = ledger.device(block);
            window
                .highs
                .entry(device)
                .or_default()
                .add_point(block.id.0, ledger.totals(device).allocated);
        }
    }

    #[inline(always)]
    pub fn free(
        &mut self,
        steps: &Steps,
        block: &Block,
        idle: u64,
        clock: &Clock,
        ledger: &Ledger,
    ) {
        let Some(window) = &mut self.window else { return };
        let (device, until) = (ledger.device(block), ledger.next_block);
        let since = BlockId(until.0.saturating_sub(idle));
        if idle > 0 {
            window.highs.entry(device).or_default().lower(since.0, block.size);
            if since <= self.peaks[device.index()] {
                let dead = Idle { block: *block, since, until, is_open: false };
                self.reads.freed_after_peak.entry(device).or_default().push(dead);
            }
        }
        // Until the window has covered a step's start, an old block may have been read in this step
        // without being seen, so it is not counted.
        if block.id < clock.first_young && window.blocks.start <= clock.first_young {
            self.count(steps, block, since, true);
        }
    }

    /// Counts a block of an earlier step as read or unread since then. Unless it `is_settled`, a
    /// read may still come, and it is not counted as unread.
    fn count(&mut self, steps: &Steps, block: &Block, since: BlockId, is_settled: bool) {
        let site = &mut self.reads.sites[block.site.index()];
        let was_seen = self.window.as_ref().is_some_and(|window| since > window.blocks.start);
        let read_in = steps.index_of(BlockId(since.0.saturating_sub(1))).filter(|_| was_seen);
        let made_in = steps.index_of(block.id);
        let Some(step) = read_in.filter(|_| read_in > made_in) else {
            return site.unread += u64::from(is_settled);
        };
        let wait = step - made_in.unwrap_or(0);
        (site.read, site.longest_wait) = (site.read + 1, site.longest_wait.max(wait));
        if wait >= 2 {
            let (first, last) = site.late_steps.unwrap_or((step, step));
            site.late_steps = Some((first.min(step), last.max(step)));
        }
    }

    #[inline(always)]
    pub fn reached(
        &mut self,
        context: Context,
        position: Position,
        clock: &Clock,
        ledger: &Ledger,
    ) {
        if position >= self.next_position {
            self.advance_windows(context, position, clock, ledger);
        }
    }

    #[cold]
    fn advance_windows(
        &mut self,
        context: Context,
        position: Position,
        clock: &Clock,
        ledger: &Ledger,
    ) {
        while let Some(&listing) = context.listings.get(self.passed) {
            self.next_position = if self.window.is_some() { listing.end } else { listing.start };
            if position < self.next_position {
                return;
            } else if self.window.is_none() {
                let blocks = listing.first_block..listing.first_block;
                self.window = Some(Window { start: listing.start, blocks, ..Window::default() });
            } else {
                self.passed += 1;
                self.take_listing(context, listing, clock, ledger);
            }
        }
        self.next_position = Position::MAX;
    }

    /// Counts the listed blocks, and closes the window if this is its last listing.
    fn take_listing(
        &mut self,
        context: Context,
        listing: &Listing,
        clock: &Clock,
        ledger: &Ledger,
    ) {
        let Context { catalog, steps, listings } = context;
        let is_open = listing.end < catalog.trace.end() || !catalog.ended(Ending::Finished);
        let alive = listing.blocks.iter().zip(&listing.idle).filter_map(|(id, &idle)| {
            let since = BlockId(listing.next_block.0.saturating_sub(idle));
            Some(Idle { block: *ledger.get(id)?, since, until: listing.next_block, is_open })
        });
        let mut alive: Vec<Idle> = alive.collect();
        // What has gone unread for less than a whole step may just be waiting for its turn.
        let is_settled = |idle: &Idle| !is_open || idle.since <= clock.first_of_last_step;
        for idle in alive.iter().filter(|idle| idle.block.id < clock.first_young) {
            self.count(steps, &idle.block, idle.since, is_settled(idle));
        }
        alive.retain(is_settled);
        let close = |window: Window| {
            let blocks = window.blocks.start..listing.next_block;
            Window { end: listing.end, blocks, alive, ..window }
        };
        match listings.get(self.passed) {
            Some(next) if next.start == listing.start => {}
            None if catalog.end.is_none() => {
                let mut reads = self.reads.clone();
                reads.windows.extend(self.window.clone().map(close));
                self.if_ended = Some(reads);
            }
            _ => self.reads.windows.extend(self.window.take().map(close)),
        }
    }

    pub fn finish(self, catalog: &Catalog, steps: &Steps) -> Reads {
        let mut reads = self.if_ended.unwrap_or(self.reads);
        // In its last two steps, a window ends too soon to show which of the live blocks are read
        // again. Those moments do not count towards the needed peak.
        for window in reads.windows.iter_mut().filter(|window| window.end < catalog.trace.end()) {
            let two_steps_before = steps.up_to(window.blocks.end).iter().rev().nth(1);
            let unjudged = two_steps_before.map_or(0, |boundary| boundary.time.next_block.0);
            window.highs.values_mut().for_each(|highs| highs.truncate(unjudged));
        }
        reads
    }
}
