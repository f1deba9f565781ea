//! A device's last out-of-memory error, and what the run would still have needed after it.

use rustc_hash::FxHashSet;
use whyoom_semantics::state_per_parameter;
use whyoom_trace::{Device, Ending, Name, Position, Shape, records};

use super::{unoptimized, worst::Worst};
use crate::{
    breakdown::Role, facts, lifetimes::DeviceLife, live_set::Moment, sites::Place, stages::Stages,
    steps::StepKind,
};

const MOST_OOMS_LISTED: usize = 50;

records! {
    pub struct Oom {
        /// How many OOMs the device had. The other fields describe the last.
        pub count: u64,
        /// Whether the program died of it.
        pub fatal: bool,
        /// No step or backward call follows it.
        pub is_last: bool,
        /// A step or a backward call follows an earlier one. Threads that load a model may each fail
        /// with none between.
        pub went_on_before: bool,
        /// The bytes asked for. 0 for a CUDA library's own request, whose size is not known.
        pub requested: u64,
        /// The shape of the tensor that was asked for.
        pub shape: Shape,
        pub to_come: Option<ToCome>,
        /// What the driver had left.
        pub device_free: Option<u64>,
        /// The largest free block of PyTorch's cache, outside private pools.
        pub largest_free_block: u64,
        pub free_in_private_pools: u64,
        pub place: Place,
        pub moment: Moment,
        /// The positions of the earliest OOMs.
        pub positions: Vec<Position>,
    }

    /// What the first optimizer step would have needed, had the run got that far.
    pub struct ToCome {
        /// The bytes of gradients that were not allocated yet.
        pub gradients: u64,
        /// The bytes of optimizer state that were not allocated yet. `None` if no optimizer was
        /// found, or the size of its state is not known.
        pub optimizer_state: Option<u64>,
        pub optimizer: Name,
    }
}

/// Why PyTorch's cache of free blocks did not serve a request that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheMiss {
    /// A CUDA library asked the driver directly, and cannot use the cache.
    OutsidePytorch,
    /// A free block was large enough, but it belongs to another stream or pool.
    OtherStreamOrPool,
    NoBlockLargeEnough,
}

impl Oom {
    pub fn cache_miss(&self) -> CacheMiss {
        if self.requested == 0 {
            CacheMiss::OutsidePytorch
        } else if self.largest_free_block >= self.requested {
            CacheMiss::OtherStreamOrPool
        } else {
            CacheMiss::NoBlockLargeEnough
        }
    }

    /// Whether the program did no more work after the error. It may have caught it all the same: a
    /// launcher such as `multiprocessing.spawn` does so only to pass it on.
    pub fn ended_the_work(&self) -> bool {
        self.fatal || self.is_last
    }
}

pub(super) fn find(worst: &Worst, life: &DeviceLife) -> Option<Oom> {
    let (Worst { stages, live, .. }, failure) = (worst, life.failures.listed.last()?);
    let moment = Moment { phase: stages.sites[failure.site].phase, ..live.moment() };
    let private = private_segments(stages, life.device, failure.position);
    let (pooled, main): (Vec<_>, Vec<_>) =
        live.free_blocks().into_iter().partition(|(segment, _)| private.contains(&segment.address));
    let [pooled, main] = [pooled, main]
        .map(|segments| segments.into_iter().flat_map(|(_, free)| free).map(|(_, size)| size));
    Some(Oom {
        count: life.failures.count,
        fatal: stages.catalog.ended(Ending::OutOfMemory),
        is_last: stages.lifetimes.autograd.tally.last_work < failure.position,
        went_on_before: stages.lifetimes.autograd.tally.last_work
            > life.failures.listed[0].position,
        requested: failure.requested,
        device_free: failure.device_free,
        largest_free_block: main.max().unwrap_or(0),
        free_in_private_pools: pooled.sum(),
        place: stages.place(failure.site),
        shape: stages.catalog.tables().shape(worst.failed?.shape).clone(),
        to_come: to_come(worst, &moment),
        moment,
        positions: life
            .failures
            .listed
            .iter()
            .take(MOST_OOMS_LISTED)
            .map(|failure| failure.position)
            .collect(),
    })
}

/// The addresses of the segments in private pools, by the listing that is nearest to `position`.
fn private_segments(stages: &Stages, device: Device, position: Position) -> FxHashSet<u64> {
    let all = facts!(stages.catalog, Pool).filter(|pool| pool.device == device);
    let nearest = all.clone().map(|pool| pool.position).min_by_key(|at| at.abs_diff(position));
    all.filter(|pool| Some(pool.position) == nearest && pool.pool != 0)
        .map(|pool| pool.address)
        .collect()
}

/// `None` unless the run died in a training step before any optimizer step. Each trainable
/// parameter would then have got a gradient of its size, and under AdamW two more such tensors.
fn to_come(worst: &Worst, moment: &Moment) -> Option<ToCome> {
    let Worst { stages, failed, .. } = worst;
    let has_stepped =
        stages.lifetimes.autograd.tally.first_optimizer_step.is_some_and(|at| at < moment.position);
    let trains = stages.steps.at(moment.position)?.kind == Some(StepKind::Training);
    let trainable = moment.parameters.trainable;
    if failed.is_none() || has_stepped || !trains || trainable == 0 {
        return None;
    }
    let optimized =
        trainable.saturating_sub(unoptimized::find(worst).map_or(0, |found| found.gradient_bytes));
    // With several optimizers, the one with the least state gives a lower bound.
    let optimizer = facts!(stages.catalog, Optimizer).min_by_key(|name| state_per_parameter(name));
    let state = optimizer.and_then(|name| state_per_parameter(name)).map(|times| times * optimized);
    Some(ToCome {
        gradients: optimized.saturating_sub(moment.breakdown[Role::Gradients]),
        optimizer_state: state
            .map(|state| state.saturating_sub(moment.breakdown[Role::OptimizerState])),
        optimizer: optimizer.cloned().unwrap_or_default(),
    })
}
