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
    /// The step in which a DataLoader last asked whether to end its epoch.
    asked_in_step: Option<u64>,
    /// That loader's batches differ in size. It will see to the largest, so steps need not repeat.
    batches_vary: bool,
}

impl Settling {
    /// `total` is all that the device has allocated, with this request.
    #[inline]
    pub fn allocated(&mut self, requested: u64, total: u64) {
        self.requested = self.requested.wrapping_add(requested);
        self.peak = self.peak.max(total);
    }

    fn is_settled(&self) -> bool {
        self.repeats >= REPEATS && self.steps >= FEWEST_STEPS && self.steps_after_updates > 0
    }

    /// For a DataLoader, which ends its epoch once the steps have settled. For as long as one asks,
    /// the program is left running, so that it reaches what follows the epoch.
    pub fn may_end_epoch(&mut self, batches_vary: bool) -> bool {
        self.asked_in_step = Some(self.steps);
        self.batches_vary |= batches_vary;
        self.is_settled()
    }

    /// Call this as a backward pass begins, with the number of optimizer steps so far. If it returns
    /// a verdict, the current step is to be the last.
    pub fn step(&mut self, updates: u64) -> Option<RemarkKind> {
        let is_repeat = !self.earlier_sums.insert(std::mem::take(&mut self.requested));
        let is_level = self.peak - self.peak_before_this_step <= self.peak / LEVEL_WITHIN;
        self.repeats =
            if (is_repeat || self.batches_vary) && is_level { self.repeats + 1 } else { 0 };
        self.peak_before_this_step = self.peak;
        self.steps += 1;
        self.steps_after_updates += u64::from(updates >= FEWEST_UPDATES);
        // A framework may fetch all the batches of one update at its start.
        let steps_per_update = self.steps.div_ceil(updates.max(1));
        let has_loader =
            self.asked_in_step.is_some_and(|at| self.steps - at <= steps_per_update + 1);
        let is_overdue =
            self.steps_after_updates >= MOST_STEPS_AFTER_UPDATES || self.steps >= MOST_STEPS;
        if self.is_settled() && (is_overdue || !has_loader) {
            return Some(RemarkKind::Settled);
        }
        is_overdue.then_some(RemarkKind::Unsettled)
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
    fn a_loader_that_asks_keeps_the_program_running_and_its_batches_need_not_recur() {
        let mut settling = Settling::default();
        let mut step = |number: u64, asks: bool| {
            let may_end = asks && settling.may_end_epoch(true);
            settling.allocated(GIB + number, GIB);
            (may_end, settling.step(number - 1))
        };
        (1..=6).for_each(|number| assert_eq!(step(number, true), (false, None)));
        assert_eq!(step(7, true), (true, None));
        assert_eq!((8..20).find(|&number| step(number, false).1 == Some(Settled)), Some(10));
    }

    #[test]
    fn a_leak_or_a_run_with_no_update_is_given_up_on() {
        assert_eq!(ending(1, |step| (GIB, step * GIB)), Some((62, Unsettled)));
        assert_eq!(ending(u64::MAX, |_| (GIB, GIB)), Some((300, Unsettled)));
    }
}
