//! Decides when a program has run the steps that `--steps N` asks for.
//!
//! The recorder does not know where a step starts. But each step does the same things at the same
//! sites, so the first of them to happen for the N+1th time belongs to a step too many.

use rustc_hash::FxHashMap;
use whyoom_trace::{INTERNED, RemarkKind, SiteId};

use super::settling::Settling;

/// Something that a training loop does in each step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum StepAction {
    /// A DataLoader fetches a batch.
    Fetch,
    /// The outermost module is called.
    Call {
        grad_enabled: bool,
    },
    Backward,
    /// An optimizer takes a step.
    Optimize,
}

#[derive(Default)]
pub struct StepLimit {
    /// How many steps to run.
    wanted: Option<u64>,
    /// In a rehearsal without `--steps`, this sets `wanted` once it has seen enough.
    pub settling: Option<Settling>,
    verdict: Option<RemarkKind>,
    /// How often each action has happened at each site.
    counts: FxHashMap<(StepAction, SiteId), u64>,
    /// The highest count of any one site that calls backward, and of any one that fetches.
    backwards: u64,
    fetches: u64,
}

impl StepLimit {
    pub fn new(wanted: Option<u64>, ends_when_settled: bool) -> Self {
        let settling = ends_when_settled.then(Settling::default);
        StepLimit { wanted, settling, ..StepLimit::default() }
    }

    /// Why the program is ended, if [`Settling`] has decided that.
    pub fn verdict(&self) -> Option<RemarkKind> {
        self.verdict
    }

    /// How many steps the optimizer has taken. Of several, it is the one that has taken the fewest.
    pub fn updates(&self) -> u64 {
        let optimizers = self.counts.iter().filter(|((it, _), _)| *it == StepAction::Optimize);
        optimizers.map(|(_, &count)| count).min().unwrap_or(0)
    }

    pub fn backwards(&self) -> u64 {
        self.backwards
    }

    /// Tells [`Settling`] of a new step. If that has seen enough, this step becomes the last.
    fn settle(&mut self) {
        let updates = self.updates();
        self.verdict = self.settling.as_mut().and_then(|settling| settling.step(updates));
        self.wanted = self.verdict.map(|_| self.backwards);
    }

    /// Counts an action that is about to happen, and returns whether it belongs to a step too many.
    ///
    /// A recurrent cell is called many times in one step, and a loader may be read through before
    /// training starts. So while a backward call has come or may still come, the limit is passed only
    /// once there have been N of those.
    pub fn is_passed_by(&mut self, action: StepAction, site: SiteId) -> bool {
        if self.wanted.is_none() && self.settling.is_none() {
            return false;
        }
        let wanted = self.wanted.unwrap_or(u64::MAX);
        if self.counts.len() >= INTERNED {
            self.counts.retain(|(action, _), _| !matches!(action, StepAction::Call { .. }));
        }
        let count = self.counts.entry((action, site)).or_default();
        let is_inference = matches!(
            action,
            StepAction::Call { grad_enabled } if !grad_enabled || self.fetches > wanted
        );
        let is_passed =
            *count >= wanted && (self.backwards >= wanted || (self.backwards == 0 && is_inference));
        *count += 1;
        match action {
            StepAction::Backward if *count > self.backwards => {
                self.backwards = *count;
                if self.wanted.is_none() {
                    self.settle();
                }
            }
            StepAction::Fetch => self.fetches = self.fetches.max(*count),
            _ => {}
        }
        is_passed
    }
}

#[cfg(test)]
mod tests {
    use super::{StepAction::*, *};

    const TRAINS: StepAction = Call { grad_enabled: true };

    /// Repeats `step`, whose actions each have a site, and counts the whole steps before the limit.
    fn whole_steps(limit: &mut StepLimit, step: &[(StepAction, u32)]) -> Option<usize> {
        let mut actions = step.iter().cycle().take(1000 * step.len());
        let passed_at =
            actions.position(|&(action, site)| limit.is_passed_by(action, SiteId(site)))?;
        Some(passed_at / step.len())
    }

    fn five_steps() -> StepLimit {
        StepLimit::new(Some(5), false)
    }

    #[test]
    fn a_step_counts_once_however_many_calls_it_makes() {
        let plain = [(Fetch, 1), (TRAINS, 2), (Backward, 3), (Optimize, 4)];
        let two_models = [(TRAINS, 1), (Backward, 2), (TRAINS, 3), (Backward, 4)];
        let recurrent = [[(TRAINS, 1); 9].as_slice(), &[(Backward, 2)]].concat();
        for step in [plain.as_slice(), &two_models, &recurrent] {
            assert_eq!(whole_steps(&mut five_steps(), step), Some(5));
        }
    }

    #[test]
    fn reading_a_loader_through_is_no_step() {
        let mut limit = five_steps();
        assert_eq!(whole_steps(&mut limit, &[(Fetch, 1)]), None);
    }

    #[test]
    fn a_loop_without_backward_ends_only_if_it_is_plainly_inference() {
        let steps = |step: &[_]| whole_steps(&mut five_steps(), step);
        assert_eq!(steps(&[(Call { grad_enabled: false }, 1)]), Some(5));
        assert_eq!(steps(&[(Fetch, 1), (TRAINS, 2)]), Some(5));
        assert_eq!(steps(&[(TRAINS, 1)]), None);
    }

    #[test]
    fn a_rehearsal_ends_after_the_step_in_which_it_settles() {
        let step = [(TRAINS, 1), (Backward, 2), (Optimize, 3)];
        assert_eq!(whole_steps(&mut StepLimit::new(None, false), &step), None);
        let mut limit = StepLimit::new(None, true);
        assert_eq!(whole_steps(&mut limit, &step), Some(6));
        assert_eq!(limit.verdict(), Some(RemarkKind::Settled));
    }
}
