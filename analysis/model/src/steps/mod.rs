//! The second stage: where each step starts, from the order of the program's statements.
//!
//! A step is a round of a loop that calls `backward()`, an optimizer or a model. Where two
//! successive stacks part, they are in the same function, and if the later one is at an earlier
//! instruction, that function has looped. A profiler's marks, where there are any, overrule this.

mod cutter;
mod jump;
mod list;
mod loops;
mod visits;

use whyoom_trace::Result;

pub use self::list::{Boundary, FirstStep, StepKind, Steps};
use self::{cutter::Cutter, visits::Visits};
use crate::{catalog::Catalog, sites::Sites};

/// Loops are chosen from all that has been seen, each time that this many visits are waiting.
const MOST_WAITING: usize = 1 << 18;

/// The first pass over a trace. `progress` gets positions.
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
    Ok(cutter.finish().bridging(catalog.trace.spans()))
}
