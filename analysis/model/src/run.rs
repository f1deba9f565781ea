//! One process's trace, with all that the model has found in it.

use std::ops::Range;

use whyoom_trace::{Error, Position, Result, Trace};

use crate::{
    catalog::Catalog,
    digest::{self, Digest},
    facts,
    numbers::thin_evenly,
    passes::Passes,
    stages::Stages,
    stored,
};

pub struct Run {
    pub digest: Digest,
    /// The trace has only some of its events, and the digest is the one that was stored in it.
    pub is_thinned: bool,
    pub stages: Stages,
}

impl Run {
    /// `progress` gets the share of the work that is done.
    pub fn new(trace: Trace, progress: &mut dyn FnMut(f64)) -> Result<Self> {
        Run::with_passes(Catalog::new(trace), &mut Passes::default(), progress)
    }

    pub(crate) fn with_passes(
        catalog: Catalog,
        passes: &mut Passes,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Self> {
        let stored =
            facts!(catalog, Digest).next_back().map(|json| stored::read(json)).transpose()?;
        if stored.is_some() && !catalog.trace.intact {
            return Err(Error::Damaged("the shared trace is cut short or altered"));
        }
        let stages = Stages::new(
            catalog,
            passes,
            stored.as_ref().and_then(|digest| digest.excerpts.as_ref()),
            progress,
        )?;
        let is_thinned = stored.is_some();
        Ok(Run { digest: stored.map_or_else(|| digest::find(&stages), Ok)?, is_thinned, stages })
    }

    pub fn trace(&self) -> &Trace {
        &self.stages.catalog.trace
    }

    /// The starts of the steps in `range` with their indexes: at most `most`, evenly spread.
    pub fn step_starts(&self, range: Range<Position>, most: usize) -> Vec<(Position, u64)> {
        if let Some(device) = self.digest.devices.first().filter(|_| self.is_thinned) {
            let inside = device.steps.iter().filter(|step| range.contains(&step.start));
            let starts: Vec<_> = inside.map(|step| (step.start, step.index)).collect();
            return thin_evenly(&starts, most);
        }
        let all = &self.stages.steps.boundaries;
        let at = |position| all.partition_point(|one| one.time.position < position);
        let inside = &all[at(range.start)..at(range.end.max(range.start))];
        let spread = inside.iter().step_by(inside.len().div_ceil(most.max(1)).max(1));
        let steps = spread.filter(|one| one.kind.is_some());
        let starts: Vec<_> = steps.map(|one| (one.time.position, one.index)).collect();
        thin_evenly(&starts, most)
    }

    /// Whether the trace has the events of `range`. A thinned one has only some.
    pub fn has_events(&self, range: Range<Position>) -> bool {
        !self.is_thinned
            || self.trace().spans().any(|span| span.start <= range.start && range.end <= span.end)
    }
}
