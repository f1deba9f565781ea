//! A run's peak in a few parts, on which a candidate's effect is roughly estimated.

use whyoom_model::digest::{Moment, Role};
use whyoom_trace::Phase;

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Peak {
    pub weights: u64,
    pub gradients: u64,
    pub optimizer: u64,
    /// Saved for backward.
    pub activations: u64,
    /// Inputs, and a forward or backward pass's passing results.
    pub temporaries: u64,
    pub cache: u64,
    pub rest: u64,
    /// What another phase of the run needs in any case.
    pub floor: u64,
}

impl Peak {
    /// `total` may be less than the moment's, if a workspace can be done without.
    pub fn of(moment: &Moment, total: u64) -> Self {
        let part = |role| moment.breakdown[role];
        let passing = part(Role::Temporaries);
        let is_update = moment.phase == Phase::Optimizer;
        let parts = Peak {
            weights: part(Role::Parameters),
            gradients: part(Role::Gradients),
            optimizer: part(Role::OptimizerState) + if is_update { passing } else { 0 },
            activations: part(Role::Activations),
            // A program of one call has no steps, so all that it makes counts as set-up.
            temporaries: part(Role::Inputs)
                + if is_update { 0 } else { passing }
                + if moment.step.is_none() { part(Role::SetUp) } else { 0 },
            cache: part(Role::KvCache),
            ..Peak::default()
        };
        Peak { rest: total.saturating_sub(parts.total()), ..parts }
    }

    pub fn total(&self) -> u64 {
        let Peak { weights, gradients, optimizer, activations, temporaries, cache, rest, floor } =
            *self;
        (weights + gradients + optimizer + activations + temporaries + cache + rest).max(floor)
    }

    /// With all that grows with the batch divided by this.
    pub fn with_batch_divided(self, by: u64) -> Self {
        let (activations, temporaries) = (self.activations / by, self.temporaries / by);
        Peak { activations, temporaries, cache: self.cache / by, ..self }
    }

    pub fn with_temporaries_divided(self, by: u64) -> Self {
        Peak { temporaries: self.temporaries / by, ..self }
    }

    /// With the activations divided by this, apart from the `kept` bytes of them.
    pub fn with_activations_divided(self, by: u64, kept: u64) -> Self {
        let kept = kept.min(self.activations);
        Peak { activations: kept + (self.activations - kept) / by, ..self }
    }

    /// With up to so many bytes taken from the activations and from the temporaries.
    pub fn without(self, activations: u64, temporaries: u64) -> Self {
        Peak {
            activations: self.activations.saturating_sub(activations),
            temporaries: self.temporaries.saturating_sub(temporaries),
            ..self
        }
    }
}
