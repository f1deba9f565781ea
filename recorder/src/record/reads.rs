//! Watches when blocks are read: all through a short run, and in windows of whole steps in a long
//! one.
//!
//! Watching costs time at every operator, so it has a budget, called the credit, which grows with
//! the run's own time. A run of large operators never uses it up, and is always watched. A run of
//! tiny operators is watched in ever rarer windows.

use std::time::Instant;

use whyoom_trace::Journal;

use super::dataflow::DataflowNotes;
use crate::sys::{hooks, observer::Storage};

/// Seconds that one operator's callbacks take, with torch's boxing of its arguments.
const COST: f64 = 1.2e-6;
/// Seconds of credit at the start, and at most.
const ALLOWANCE: f64 = 0.1;
/// A window may exceed the credit by this many seconds, in order to cover [`FEWEST_STEPS`].
const OVERDRAFT: f64 = 0.4;
/// The share of the run's time that is added to the credit.
const SHARE: f64 = 0.005;
/// A window opens only with at least this many seconds of credit.
const LEAST_CREDIT: f64 = 0.02;
/// A window's first and last steps are partial. It needs one whole step, and the step after that to
/// see whether the first one's blocks are read again.
const FEWEST_STEPS: u64 = 4;
/// A window also ends once this many steps in a row have brought no change, if it has cost
/// [`SPARING_FROM`] of the credit. The run then only repeats itself.
const UNCHANGED_STEPS: u64 = 16;
const SPARING_FROM: f64 = 0.2 * ALLOWANCE;
/// Allocations between two checks of the credit.
const CHECK_EVERY: u64 = 256;

/// A block that an operator is using, until that operator returns.
struct InUse {
    scope: usize,
    storage: Storage,
}

pub struct Reads {
    is_possible: bool,
    pub is_watching: bool,
    credit: f64,
    credited_at: Instant,
    operators: u64,
    steps: u64,
    /// The schedule's count of changes, and for how many of this window's steps it has stood.
    unchanged: (u64, u64),
    /// The ids of the blocks at which to list the live ones next, and to open a window.
    next_listing: u64,
    next_window: u64,
    in_use: Vec<InUse>,
    /// They come from the same callbacks, and so only while reads are watched.
    pub dataflow: DataflowNotes,
}

impl Reads {
    pub fn new(is_possible: bool) -> Self {
        Reads {
            is_possible,
            is_watching: false,
            credit: ALLOWANCE,
            credited_at: Instant::now(),
            operators: 0,
            steps: 0,
            unchanged: (0, 0),
            next_listing: CHECK_EVERY,
            next_window: 0,
            in_use: Vec::new(),
            dataflow: DataflowNotes::default(),
        }
    }

    #[inline]
    pub fn count_operator(&mut self) {
        self.operators += 1;
    }

    pub fn count_step(&mut self, changes: u64) {
        self.steps += 1;
        self.unchanged =
            (changes, if changes == self.unchanged.0 { self.unchanged.1 + 1 } else { 0 });
    }

    /// The program does something new, which deserves a window as soon as there is credit.
    pub fn want_window(&mut self) {
        self.next_window = 0;
    }

    #[inline]
    pub fn use_until(&mut self, scope: usize, storage: Storage) {
        if self.is_watching {
            self.in_use.push(InUse { scope, storage });
        }
    }

    /// Records the reads of an operator that returns. With `exports`, it has handed its blocks to
    /// code such as NumPy, which may read them unseen from now on.
    #[inline]
    pub fn operator_ends(&mut self, scope: usize, exports: bool, journal: &mut Journal) {
        let note = if exports { Journal::export } else { Journal::read };
        self.in_use.retain(|InUse { scope: its, storage }| {
            if *its == scope {
                note(journal, storage.device, storage.address);
            }
            *its != scope
        });
    }

    #[inline]
    pub fn allocated(&mut self, journal: &mut Journal) {
        if journal.next_block().0.is_multiple_of(CHECK_EVERY) {
            self.steer(journal);
        }
    }

    /// Updates the credit, and opens or closes a window accordingly.
    #[cold]
    pub fn steer(&mut self, journal: &mut Journal) {
        let seconds = std::mem::replace(&mut self.credited_at, Instant::now()).elapsed();
        let spent = COST * std::mem::take(&mut self.operators) as f64;
        self.credit = ALLOWANCE.min(self.credit + SHARE * seconds.as_secs_f64() - spent);
        let now = journal.next_block().0;
        if !self.is_watching {
            if self.is_possible && now >= self.next_window && self.credit >= LEAST_CREDIT {
                (self.is_watching, self.steps, self.unchanged.1) = (true, 0, 0);
                hooks::watch_ops(true);
                journal.start_watching();
            }
        } else if self.credit < if self.steps >= FEWEST_STEPS { 0.0 } else { -OVERDRAFT } {
            self.stop(journal);
            self.next_window = now + now / 2;
        } else if self.unchanged.1 >= UNCHANGED_STEPS && self.credit < ALLOWANCE - SPARING_FROM {
            self.stop(journal);
            self.next_window = 4 * now;
        } else if now >= self.next_listing {
            self.next_listing = 2 * now;
            self.list(journal);
        }
    }

    pub fn list(&mut self, journal: &mut Journal) {
        for InUse { storage, .. } in &self.in_use {
            journal.read(storage.device, storage.address);
        }
        journal.list_reads();
        self.dataflow.write(journal);
    }

    pub fn stop(&mut self, journal: &mut Journal) {
        self.list(journal);
        journal.stop_watching();
        self.in_use.clear();
        self.is_watching = false;
        hooks::watch_ops(false);
    }
}
