//! Tells when `--steps N` have been run: something that each step does is done for the N+1th time.

use rustc_hash::FxHashMap;
use whyoom_trace::{INTERNED, SiteId};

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
    counts: FxHashMap<(Deed, SiteId), u64>,
    /// The highest count of any one site.
    backwards: u64,
    fetches: u64,
}

impl StepLimit {
    pub fn new(wanted: Option<u64>) -> Self {
        StepLimit { wanted, ..StepLimit::default() }
    }

    /// Counts a deed that is about to be done, and returns whether it belongs to a step too many.
    ///
    /// A recurrent cell is called many times in one step, and a loader may be read through before
    /// training. So once there is a backward call, or one may still come, those set the pace.
    pub fn is_passed_by(&mut self, deed: Deed, site: SiteId) -> bool {
        let Some(wanted) = self.wanted else { return false };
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
            Deed::Backward => self.backwards = self.backwards.max(*count),
            Deed::Fetch => self.fetches = self.fetches.max(*count),
            _ => {}
        }
        is_passed
    }
}
