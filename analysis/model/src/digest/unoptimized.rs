//! Parameters that get gradients, although no optimizer updates them.

use whyoom_trace::records;

use super::worst::Worst;
use crate::{facts, holders::Holder};

records! {
    pub struct Unoptimized {
        /// The smallest module that has all of the parameters.
        pub holder: Holder,
        pub gradient_bytes: u64,
        /// The activations that are saved only to compute those gradients.
        pub saved_bytes: u64,
    }
}

/// Only sightings after the first optimizer step count. Before it, another optimizer or the
/// program's own code may yet update the parameters. If no optimizer ever stepped, a sighting
/// counts only in a run that ran out of memory.
pub(super) fn find(Worst { stages, failed, .. }: &Worst) -> Option<Unoptimized> {
    let first_step = stages.lifetimes.autograd.tally.first_optimizer_step;
    let is_settled = |position| first_step.map_or(failed.is_some(), |first| position > first);
    let all = facts!(stages.catalog, Unoptimized).filter(|fact| is_settled(fact.position));
    let fact = all.max_by_key(|fact| fact.parameter_bytes + fact.saved_bytes)?;
    Some(Unoptimized {
        holder: Holder::written_at(&fact.path, &fact.writes),
        gradient_bytes: fact.parameter_bytes,
        saved_bytes: fact.saved_bytes,
    })
}
