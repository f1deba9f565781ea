//! Details that only the page asks for: one moment in full, and single allocations.

mod allocations;
mod flames;
mod rows;
mod segments;

use serde::{Deserialize, Serialize};
use whyoom_model::{
    digest::{DeviceDigest, Moment},
    idle,
    live_set::{Alive, LiveSet},
    modules::Part,
    stages::Stages,
};
use whyoom_trace::{Position, Result, SiteId};

use self::rows::Member;
pub use self::{
    allocations::{Allocation, allocations},
    flames::Flame,
    rows::Row,
    segments::{SegmentMap, Segments},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub moment: Moment,
    /// The bytes that the rows and the flames are about: those of the chosen module, or else all.
    pub chosen_bytes: u64,
    pub rows: Vec<Row>,
    pub flames: Vec<Flame>,
    pub segments: Segments,
    /// The live bytes that were never read again. `None` where reads were not watched.
    pub dead_bytes: Option<u64>,
}

impl Inspection {
    /// From what a digest keeps of a moment, for a thinned trace.
    pub fn of_summary(moment: &Moment) -> Self {
        let rows = moment.sites.iter().map(|group| Row::of(group.clone(), SiteId::NONE));
        Inspection {
            moment: moment.clone(),
            chosen_bytes: moment.allocated,
            rows: rows.collect(),
            ..Inspection::default()
        }
    }
}

/// With a `module`, the rows and the flames have only its blocks.
pub fn at(
    stages: &Stages,
    device: &DeviceDigest,
    position: Position,
    module: Option<Part>,
) -> Result<Inspection> {
    let (live, tree) = (LiveSet::at(stages, device.device, position)?, &stages.modules.tree);
    let dead = idle::blocks(stages, device.device, position)?;
    let is_dead = |alive: &Alive| dead.as_ref().is_some_and(|dead| dead.contains(&alive.block.id));
    let member = |(alive, module)| Member { alive, module, is_dead: is_dead(alive) };
    let mut members: Vec<Member> = live.blocks.iter().zip(live.modules()).map(member).collect();
    let dead_bytes = members.iter().filter(|it| it.is_dead).map(|it| it.alive.block.size).sum();
    members.retain(|it| module.is_none_or(|part| part.has(tree, tree.node_of(it.module))));
    Ok(Inspection {
        moment: moment(device, &live),
        chosen_bytes: members.iter().map(|it| it.alive.block.size).sum(),
        rows: rows::largest(stages, &members),
        flames: flames::of(stages, &members),
        segments: Segments::of(&live),
        dead_bytes: dead.is_some().then_some(dead_bytes),
    })
}

/// A failed request makes no block, so at an OOM only the digest knows the phase.
pub(crate) fn moment(device: &DeviceDigest, live: &LiveSet) -> Moment {
    if device.worst().position == live.position { device.worst().clone() } else { live.moment() }
}
