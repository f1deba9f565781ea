//! Memory at the worst moment that the program could do without, although it may be read.

use whyoom_trace::{Result, records};

use super::{
    attention::{self, Attention},
    broadcast::{self, Broadcast},
    checkpointing::{self, Checkpointing},
    partly_read::{self, PartlyRead},
    unoptimized::{self, Unoptimized},
    worst::Worst,
};
use crate::{group::Group, live_set::Alive};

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
        /// What only tracebacks keep, by holder.
        pub abandoned: Vec<Group>,
    }
}

pub(super) fn find(worst: &Worst) -> Result<Waste> {
    let leaks = |alive: &Alive| worst.stages.roles.sites[alive.block.site.index()].leaks;
    Ok(Waste {
        attention: attention::find(worst)?,
        broadcast: broadcast::find(worst),
        partly_read: partly_read::result(worst)?,
        dataset: partly_read::dataset(worst),
        unoptimized: unoptimized::find(worst),
        checkpointing: checkpointing::find(worst),
        abandoned: worst.live.by_holder(|alive| alive.is_abandoned() && !leaks(alive)),
    })
}
