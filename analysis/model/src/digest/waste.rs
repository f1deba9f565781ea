//! Memory at the worst moment that is read, or may be, and need not exist.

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
    /// Each group's bytes include a failed request for one more of its kind.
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
    let grows = |alive: &Alive| worst.stages.roles.sites[alive.block.site.index()].leaks;
    Ok(Waste {
        attention: attention::find(worst)?,
        broadcast: broadcast::find(worst),
        partly_read: partly_read::result(worst),
        dataset: partly_read::dataset(worst),
        unoptimized: unoptimized::find(worst),
        checkpointing: checkpointing::find(worst),
        abandoned: worst.live.by_holder(|alive| alive.is_abandoned() && !grows(alive)),
    })
}
