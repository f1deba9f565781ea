//! Decides when a rehearsal has seen enough: its steps repeat, and its peak no longer rises.

use rustc_hash::FxHashSet;
use whyoom_trace::RemarkKind;

/// The report needs five whole steps to rule growth out.
const FEWEST_STEPS: u64 = 6;
/// This many steps in a row must each repeat an earlier one, with no new peak.
const REPEATS: u64 = 3;
/// The first update creates the optimizer's state. Only the second shows a whole cycle beside it.
const FEWEST_UPDATES: u64 = 2;
/// A rehearsal that has not settled this many steps after those updates is ended anyway.
const MOST_STEPS_AFTER_UPDATES: u64 = 60;
/// So is one that has run this many steps in all, as when it never updates.
const MOST_STEPS: u64 = 300;
/// A peak that rises by less than one part in this many counts as level. A list of losses does that.
const LEVEL_WITHIN: u64 = 10_000;

#[derive(Default)]
pub struct Settling {
    steps: u64,
    steps_after_updates: u64,
    /// The sum of this step's requests, in bytes. Steps with the same shapes have the same sum.
    requested: u64,
    earlier_sums: FxHashSet<u64>,
    peak: u64,
    peak_before_this_step: u64,
    repeats: u64,
}

impl Settling {
    /// `total` is all that the device has allocated, with this request.
    #[inline]
    pub fn allocated(&mut self, requested: u64, total: u64) {
        self.requested = self.requested.wrapping_add(requested);
        self.peak = self.peak.max(total);
    }

    /// Call this as a backward pass begins, with the number of optimizer steps so far. If it returns
    /// a verdict, the current step is to be the last.
    pub fn step(&mut self, updates: u64) -> Option<RemarkKind> {
        let is_repeat = !self.earlier_sums.insert(std::mem::take(&mut self.requested));
        let is_level = self.peak - self.peak_before_this_step <= self.peak / LEVEL_WITHIN;
        self.repeats = if is_repeat && is_level { self.repeats + 1 } else { 0 };
        self.peak_before_this_step = self.peak;
        self.steps += 1;
        self.steps_after_updates += u64::from(updates >= FEWEST_UPDATES);
        let is_settled = self.repeats >= REPEATS && self.steps >= FEWEST_STEPS;
        match self.steps_after_updates {
            1.. if is_settled => Some(RemarkKind::Settled),
            MOST_STEPS_AFTER_UPDATES.. => Some(RemarkKind::Unsettled),
            _ => (self.steps >= MOST_STEPS).then_some(RemarkKind::Unsettled),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{RemarkKind::*, *};

    const GIB: u64 = 1 << 30;

    /// The number of the last step, from 1, and the verdict. `memory` gives what a step requests,
    /// and its peak. The optimizer updates after every `accumulated` steps.
    fn ending(accumulated: u64, memory: impl Fn(u64) -> (u64, u64)) -> Option<(u64, RemarkKind)> {
        let mut settling = Settling::default();
        (1..1000).find_map(|step| {
            let (requested, peak) = memory(step);
            settling.allocated(requested, peak);
            Some((step, settling.step((step - 1) / accumulated)?))
        })
    }

    #[test]
    fn steady_steps_settle_even_beside_a_list_of_losses() {
        assert_eq!(ending(1, |_| (GIB, GIB)), Some((6, Settled)));
        assert_eq!(ending(1, |step| (GIB, GIB + 512 * step)), Some((6, Settled)));
    }

    #[test]
    fn accumulation_is_followed_past_its_second_update() {
        assert_eq!(ending(16, |_| (GIB, GIB)), Some((33, Settled)));
    }

    #[test]
    fn varying_shapes_settle_once_they_recur() {
        assert_eq!(ending(1, |step| (GIB + step % 10, GIB)), Some((13, Settled)));
    }

    #[test]
    fn a_leak_or_a_run_with_no_update_is_given_up_on() {
        assert_eq!(ending(1, |step| (GIB, step * GIB)), Some((62, Unsettled)));
        assert_eq!(ending(u64::MAX, |_| (GIB, GIB)), Some((300, Unsettled)));
    }
}
