//! Habits that cost memory or time: computing in float64, and emptying the cache in every step.

use whyoom_semantics::Activity;
use whyoom_trace::{Device, records};

use crate::{group::Group, lifetimes::DeviceLife, live_set::Alive, sites::Place, stages::Stages};

records! {
    /// The float64 tensors that forward passes allocate.
    pub struct Float64 {
        pub largest: Group,
        /// Their share of all the bytes that forward passes allocate.
        pub share: f64,
    }

    /// The call of `torch.cuda.empty_cache()` that releases memory most often.
    pub struct EmptyCache {
        pub place: Place,
        /// The number of steps in which the call released memory.
        pub steps: u64,
    }
}

pub(super) fn float64(stages: &Stages, life: &DeviceLife) -> Option<Float64> {
    life.largest_float64.map(|block| Float64 {
        largest: Alive::young(stages, block).group(stages),
        share: life.float64_bytes / life.forward_bytes.max(1.0),
    })
}

pub(super) fn empty_cache(stages: &Stages, device: Device) -> Option<EmptyCache> {
    let steps =
        |site: whyoom_trace::SiteId| stages.lifetimes.sites.histories[site.index()].releasing_steps;
    let calls = stages.catalog.site_ids().filter(|&site| {
        steps(site) > 0
            && stages.sites[site].context.is_under(Activity::EmptiesCache)
            && stages.catalog.tables().site(site).device == device
    });
    calls
        .max_by_key(|&site| steps(site))
        .map(|site| EmptyCache { place: stages.place(site), steps: steps(site) })
}
