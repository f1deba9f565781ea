//! Tells when `--steps N` have been run: something that each step does is done for the N+1th time.

use rustc_hash::FxHashMap;
use whyoom_trace::{INTERNED, RemarkKind, SiteId};

use super::settling::Settling;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Deed {
    Fetch,
    Call { grad_enabled: bool },
    Backward,
    Optimize,
}

#[derive(Default)]
pub struct StepLimit {
    wanted: Option<u64>,
    /// In a rehearsal, this decides how many are wanted.
    pub settling: Option<Settling>,
    verdict: Option<RemarkKind>,
    counts: FxHashMap<(Deed, SiteId), u64>,
    /// The highest count of any one site.
    backwards: u64,
    fetches: u64,
}

impl StepLimit {
    pub fn new(wanted: Option<u64>, ends_when_settled: bool) -> Self {
        StepLimit {
            wanted,
            settling: ends_when_settled.then(Settling::default),
            ..StepLimit::default()
        }
    }

    /// Why the program is ended, if [`Settling`] has decided that.
    pub fn verdict(&self) -> Option<RemarkKind> {
        self.verdict
    }

    fn settle(&mut self) {
        let optimizers = self.counts.iter().filter(|((deed, _), _)| *deed == Deed::Optimize);
        let updates = optimizers.map(|(_, &count)| count).min().unwrap_or(0);
        self.verdict = self.settling.as_mut().and_then(|settling| settling.step(updates));
        self.wanted = self.verdict.map(|_| self.backwards);
    }

    /// Counts a deed that is about to be done, and returns whether it belongs to a step too many.
    ///
    /// A recurrent cell is called many times in one step, and a loader may be read through before
    /// training. So once there is a backward call, or one may still come, those set the pace.
    pub fn is_passed_by(&mut self, deed: Deed, site: SiteId) -> bool {
        if self.wanted.is_none() && self.settling.is_none() {
            return false;
        }
        let wanted = self.wanted.unwrap_or(u64::MAX);
        if self.counts.len() >= INTERNED {
            self.counts.retain(|(deed, _), _| !matches!(deed, Deed::Call { .. }));
        }
        let count = self.counts.entry((deed, site)).or_default();
        let infers =
            matches!(deed, Deed::Call { grad_enabled } if !grad_enabled || self.fetches > wanted);
        let is_passed =
            *count >= wanted && (self.backwards >= wanted || (self.backwards == 0 && infers));
        *count += 1;
        match deed {
            Deed::Backward if *count > self.backwards => {
                self.backwards = *count;
                if self.wanted.is_none() {
                    self.settle();
                }
            }
            Deed::Fetch => self.fetches = self.fetches.max(*count),
            _ => {}
        }
        is_passed
    }
}
