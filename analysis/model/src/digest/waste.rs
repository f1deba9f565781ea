//! Memory at the worst moment that the program could do without, although it may be read.

use whyoom_trace::{Result, records};

use super::{
    all_at_once::{self, AllAtOnce},
    attention::{self, Attention},
    broadcast::{self, Broadcast},
    checkpointing::{self, Checkpointing},
    idle_models::{self, IdleModel},
    partly_read::{self, PartlyRead},
    sharding::{self, FsdpGradients},
    unoptimized::{self, Unoptimized},
    widened::{self, Widened},
    worst::Worst,
};
use crate::{group::Group, lifetimes::DeviceLife, live_set::Alive};

records! {
    /// If the failed request was for one more block of a group's kind, the group's bytes include
    /// it.
    pub struct Waste {
        pub attention: Option<Attention>,
        pub broadcast: Option<Broadcast>,
        pub partly_read: Option<PartlyRead>,
        pub dataset: Option<PartlyRead>,
        pub unoptimized: Option<Unoptimized>,
        pub checkpointing: Option<Checkpointing>,
        pub idle_models: Vec<IdleModel>,
        pub all_at_once: Option<AllAtOnce>,
        pub widened: Option<Widened>,
        pub fsdp_gradients: Option<FsdpGradients>,
        /// What only tracebacks keep, by holder.
        pub abandoned: Vec<Group>,
    }
}

pub(super) fn find(worst: &Worst, life: &DeviceLife) -> Result<Waste> {
    let leaks = |alive: &Alive| worst.stages.roles.sites[alive.block.site.index()].leaks;
    Ok(Waste {
        attention: attention::find(worst)?,
        broadcast: broadcast::find(worst),
        partly_read: partly_read::result(worst)?,
        dataset: partly_read::dataset(worst),
        unoptimized: unoptimized::find(worst),
        checkpointing: checkpointing::find(worst),
        idle_models: idle_models::find(worst, life)?,
        all_at_once: all_at_once::find(worst)?,
        widened: widened::find(worst),
        fsdp_gradients: sharding::find(worst),
        abandoned: worst.live.by_holder(|alive| alive.is_abandoned() && !leaks(alive)),
    })
}
