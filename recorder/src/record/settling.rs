//! Tells when a rehearsal has seen enough: its steps repeat, and its peak no longer rises.

use rustc_hash::FxHashSet;
use whyoom_trace::RemarkKind;

/// The report needs five steps to rule growth out.
const FEWEST_STEPS: u64 = 6;
const REPEATS: u64 = 3;
/// The second step is the first to run beside the optimizer's state.
const FEWEST_UPDATES: u64 = 2;
/// Steps after which it gives up, from the second update; and from the start, if there is none.
const PATIENCE: u64 = 60;
const MOST_STEPS: u64 = 300;
/// A peak that rises by less than this part, as a list of losses makes it, is level.
const LEVEL: u64 = 10_000;

#[derive(Default)]
pub struct Settling {
    steps: u64,
    steps_with_state: u64,
    /// All that this step has asked for, which is the same in steps of the same shapes.
    volume: u64,
    volumes: FxHashSet<u64>,
    peak: u64,
    last_peak: u64,
    repeats: u64,
}

impl Settling {
    #[inline]
    pub fn allocated(&mut self, requested: u64, total: u64) {
        self.volume = self.volume.wrapping_add(requested);
        self.peak = self.peak.max(total);
    }

    /// A backward pass begins. With a verdict, its step is the last.
    pub fn step(&mut self, updates: u64) -> Option<RemarkKind> {
        let is_repeat = !self.volumes.insert(std::mem::take(&mut self.volume));
        let is_level = self.peak - self.last_peak <= self.peak / LEVEL;
        self.repeats = if is_repeat && is_level { self.repeats + 1 } else { 0 };
        self.last_peak = self.peak;
        self.steps += 1;
        self.steps_with_state += u64::from(updates >= FEWEST_UPDATES);
        let is_settled = self.repeats >= REPEATS && self.steps >= FEWEST_STEPS;
        match self.steps_with_state {
            1.. if is_settled => Some(RemarkKind::Settled),
            PATIENCE.. => Some(RemarkKind::Unsettled),
            _ => (self.steps >= MOST_STEPS).then_some(RemarkKind::Unsettled),
        }
    }
}
