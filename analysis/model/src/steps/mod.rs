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

use whyoom_trace::Result;

pub use self::list::{Boundary, FirstStep, StepKind, Steps};
use self::{cutter::Cutter, visits::Visits};
use crate::{catalog::Catalog, sites::Sites};

/// To bound memory, visits are cut into steps whenever this many are waiting. The loops are chosen
/// anew each time, from all that has been seen so far.
const MOST_WAITING: usize = 1 << 18;

/// The first pass over a trace. `progress` gets the position that it has reached.
pub fn find(catalog: &Catalog, sites: &Sites, progress: &mut dyn FnMut(u64)) -> Result<Steps> {
    let (mut visits, mut cutter) = (Visits::new(catalog, sites), Cutter::new(catalog, sites));
    for (index, span) in catalog.trace.spans().enumerate() {
        catalog.trace.span(index)?.occurrences(|time, occurrence| {
            visits.add(time, occurrence);
            if visits.waiting.len() >= MOST_WAITING {
                cutter.cut(&mut visits);
            }
        })?;
        progress(span.end);
    }
    cutter.cut(&mut visits);
    Ok(cutter.finish().with_missing_steps(catalog.trace.spans()))
}
