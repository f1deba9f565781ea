//! The second stage: where each step starts, from the order of the program's statements.
//!
//! A step is one round of a loop that calls `backward()`, an optimizer or a model. A trace has no
//! loops, but they show in its stacks. The outermost frames in which two successive stacks differ
//! are in the same function. If the later one is at an earlier instruction, that function has
//! jumped back, and so has looped. A profiler's step marks, where there are any, overrule this.
//!
//! `visits` lists the statements that ran and the jumps between them, `loops` chooses the loops
//! whose rounds are steps, and `cutter` cuts the list at those rounds.

mod cutter;
mod jump;
mod list;
mod loops;
mod visits;

use whyoom_trace::{Position, Result};

pub use self::list::{Boundary, FirstStep, StepKind, Steps};
use self::{cutter::Cutter, visits::Visits};
use crate::{catalog::Catalog, sites::Sites};

/// To bound memory, visits are cut into steps whenever this many are waiting. The loops are chosen
/// anew each time, from all that has been seen so far.
const MOST_WAITING: usize = 1 << 18;

/// The first pass over a trace, as far as it has come.
#[derive(Clone, Default)]
pub struct Pass {
    visits: Visits,
    cutter: Cutter,
    reached: Position,
}

impl Pass {
    /// Goes on to `until`, which is the end of a span. `progress` gets each position that it reaches.
    pub fn advance(
        &mut self,
        catalog: &Catalog,
        sites: &Sites,
        until: Position,
        progress: &mut dyn FnMut(Position),
    ) -> Result<()> {
        let Pass { visits, cutter, reached } = self;
        let (tables, from) = (catalog.tables(), *reached);
        visits.add_new_sites(catalog, sites);
        for (index, span) in catalog.trace.spans().enumerate() {
            if span.end <= from || span.end > until {
                continue;
            }
            catalog.trace.span(index)?.occurrences(|time, occurrence| {
                if time.position >= from {
                    visits.add(tables, sites, time, occurrence);
                    if visits.waiting.len() >= MOST_WAITING {
                        cutter.cut(tables, &sites.statements, visits);
                    }
                }
            })?;
            *reached = span.end;
            progress(span.end);
        }
        Ok(())
    }

    /// The start of the last step that has been cut for good. Later events may still move the others.
    pub fn settled(&self) -> Position {
        self.cutter.steps().boundaries.last().map_or(0, |last| last.time.position)
    }

    /// The steps, if the run were to end here.
    pub fn finish(mut self, catalog: &Catalog, sites: &Sites) -> Steps {
        self.cutter.cut(catalog.tables(), &sites.statements, &mut self.visits);
        self.cutter.finish(catalog, &self.visits.counts).with_missing_steps(catalog.trace.spans())
    }
}
