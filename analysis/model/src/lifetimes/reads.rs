//! When blocks were last read, in the windows in which the recorder watched.
//!
//! Time is counted in allocations here. A block is dead at every allocation from its last read on.

use rustc_hash::FxHashMap;
use whyoom_trace::{Block, BlockId, Device, Ending, Position};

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
pub struct Window {
    pub start: Position,
    pub end: Position,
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

#[derive(Default)]
pub struct Reads {
    pub windows: Vec<Window>,
    pub sites: Vec<SiteReads>,
    /// Blocks that were dead at their device's peak, and were freed in the same window.
    pub freed_after_peak: FxHashMap<Device, Vec<Idle>>,
}

pub struct ReadWatcher<'a> {
    catalog: &'a Catalog,
    steps: &'a Steps,
    /// The recorder's listings of live blocks and their last reads, as a stack with the next on
    /// top. One window may have several, each longer than the one before.
    listings: Vec<&'a whyoom_trace::Reads>,
    /// Where a window next opens, or a listing is next due.
    next_position: Position,
    window: Option<Window>,
    /// The first block of the open window.
    first_block: BlockId,
    /// From this block on, the window ends too soon to show which of the live blocks are read
    /// again. These later moments do not count towards the needed peak.
    last_judged: BlockId,
    /// By device: the block that set its peak so far.
    peaks: Vec<BlockId>,
    reads: Reads,
}

impl<'a> ReadWatcher<'a> {
    pub fn new(catalog: &'a Catalog, steps: &'a Steps) -> Self {
        let mut listings: Vec<_> = facts!(catalog, Reads).collect();
        listings.sort_by_key(|listing| (listing.start, listing.end));
        listings.reverse();
        ReadWatcher {
            catalog,
            steps,
            listings,
            next_position: 0,
            window: None,
            first_block: BlockId(0),
            last_judged: BlockId(0),
            peaks: vec![BlockId(0); Device::COUNT],
            reads: Reads {
                sites: vec![SiteReads::default(); catalog.tables().sites.len()],
                ..Reads::default()
            },
        }
    }

    #[inline(always)]
    pub fn alloc(&mut self, block: &Block, is_peak: bool, ledger: &Ledger) {
        if is_peak {
            self.peaks[ledger.device(block).index()] = block.id;
            self.reads.freed_after_peak.remove(&ledger.device(block));
        }
        if let Some(window) = self.window.as_mut().filter(|_| block.id < self.last_judged) {
            let device = ledger.device(block);
            window
                .highs
                .entry(device)
                .or_default()
                .add_point(block.id.0, ledger.totals(device).allocated);
        }
    }

    #[inline(always)]
    pub fn free(&mut self, block: &Block, idle: u64, clock: &Clock, ledger: &Ledger) {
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
        if block.id < clock.first_young && self.first_block <= clock.first_young {
            self.count(block, since, true);
        }
    }

    /// Counts a block of an earlier step as read or unread since then. Unless it `is_settled`, a
    /// read may still come, and it is not counted as unread.
    fn count(&mut self, block: &Block, since: BlockId, is_settled: bool) {
        let site = &mut self.reads.sites[block.site.index()];
        let read_in = self
            .steps
            .index_of(BlockId(since.0.saturating_sub(1)))
            .filter(|_| since > self.first_block);
        let made_in = self.steps.index_of(block.id);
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
    pub fn reached(&mut self, position: Position, clock: &Clock, ledger: &Ledger) {
        if position >= self.next_position {
            self.advance_windows(position, clock, ledger);
        }
    }

    #[cold]
    fn advance_windows(&mut self, position: Position, clock: &Clock, ledger: &Ledger) {
        while let Some(&listing) = self.listings.last() {
            self.next_position = if self.window.is_some() { listing.end } else { listing.start };
            if position < self.next_position {
                return;
            } else if self.window.is_none() {
                self.open(listing);
            } else {
                self.listings.pop();
                self.take_listing(listing, clock, ledger);
            }
        }
        self.next_position = Position::MAX;
    }

    fn open(&mut self, first: &whyoom_trace::Reads) {
        let same = self.listings.iter().rev().take_while(|listing| listing.start == first.start);
        let last = same.last().copied().unwrap_or(first);
        let two_steps_before = self.steps.up_to(last.next_block).iter().rev().nth(1);
        self.last_judged = match last.end >= self.catalog.trace.end() {
            true => BlockId(u64::MAX),
            false => two_steps_before.map_or(BlockId(0), |boundary| boundary.time.next_block),
        };
        self.first_block = first.first_block;
        self.window = Some(Window {
            start: first.start,
            end: last.end,
            highs: FxHashMap::default(),
            alive: Vec::new(),
        });
    }

    /// Counts the listed blocks, and closes the window if this is its last listing.
    fn take_listing(&mut self, listing: &whyoom_trace::Reads, clock: &Clock, ledger: &Ledger) {
        let is_open =
            listing.end < self.catalog.trace.end() || !self.catalog.ended(Ending::Finished);
        let alive = listing.blocks.iter().zip(&listing.idle).filter_map(|(id, &idle)| {
            let since = BlockId(listing.next_block.0.saturating_sub(idle));
            Some(Idle { block: *ledger.get(id)?, since, until: listing.next_block, is_open })
        });
        let mut alive: Vec<Idle> = alive.collect();
        // What has gone unread for less than a whole step may just be waiting for its turn.
        let is_settled = |idle: &Idle| !is_open || idle.since <= clock.first_of_last_step;
        for idle in alive.iter().filter(|idle| idle.block.id < clock.first_young) {
            self.count(&idle.block, idle.since, is_settled(idle));
        }
        if self.listings.last().is_none_or(|next| next.start != listing.start) {
            alive.retain(is_settled);
            self.reads.windows.extend(self.window.take().map(|window| Window { alive, ..window }));
        }
    }

    pub fn finish(self) -> Reads {
        self.reads
    }
}
