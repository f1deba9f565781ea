//! Single allocations, for a timeline that is zoomed in far.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use whyoom_model::{
    ledger::{self, Change},
    live_set::Alive,
    stages::Stages,
};
use whyoom_trace::{Device, Position, Result};

use super::rows::Row;

/// How many events past the view are searched for the free of a block in it.
const LIFETIME_SEARCH: u64 = 200_000;
/// With more events than this in view, their allocations are not listed.
const LONGEST_LISTED: u64 = 600;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub row: Row,
    pub born: Position,
    /// `None` if the block is not freed soon after the range in view.
    pub died: Option<Position>,
}

/// All the allocations made in `range`, or none if it is too long to list.
pub fn allocations(
    stages: &Stages,
    device: Device,
    range: Range<Position>,
) -> Result<Vec<Allocation>> {
    let (mut found, mut alive) = (Vec::new(), FxHashMap::default());
    if range.end.saturating_sub(range.start) > LONGEST_LISTED {
        return Ok(found);
    }
    ledger::replay(
        &stages.catalog.trace,
        range.start..range.end.saturating_add(LIFETIME_SEARCH),
        |position, change, ledger| match change {
            Change::Alloc { block, .. }
                if position <= range.end && ledger.device(&block) == device =>
            {
                let row = Row::of(Alive::young(stages, block).group(stages), block.site);
                alive.insert(block.id, found.len());
                found.push(Allocation { row, born: position, died: None });
            }
            Change::Free { block, .. } => {
                alive.remove(&block.id).into_iter().for_each(|at| found[at].died = Some(position))
            }
            _ => {}
        },
    )?;
    Ok(found)
}
