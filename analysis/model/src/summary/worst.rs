//! A device's worst moment: its last OOM, or else its peak.

use whyoom_trace::{Block, Result, ShapeId};

use crate::{facts, lifetimes::DeviceLife, live_set::LiveSet, stages::Stages};

pub struct Worst<'a> {
    pub stages: &'a Stages,
    pub live: LiveSet<'a>,
    /// The block that the OOM was for. It has no id, and may have no shape.
    pub failed: Option<Block>,
}

impl<'a> Worst<'a> {
    pub fn of(stages: &'a Stages, life: &DeviceLife) -> Result<Self> {
        let failure = life.failures.listed.last();
        let failed = failure.map(|failure| {
            let request =
                facts!(stages.catalog, FailedRequest).rfind(|one| one.position == failure.position);
            let shape = request.map_or(ShapeId::NONE, |request| request.shape);
            Block { site: failure.site, shape, size: failure.requested, ..Block::default() }
        });
        let position = failure.map_or(life.peak.position, |failure| failure.position);
        Ok(Worst { stages, live: LiveSet::at(stages, life.device, position)?, failed })
    }
}
