//! Which blocks were dead at a position: alive, and never read again.
//!
//! This is known only inside the windows in which the recorder watched reads.

use std::ops::Range;

use rustc_hash::FxHashSet;
use whyoom_trace::{Block, BlockId, Device, Position, Result};

use crate::{
    ledger::{self, Change},
    lifetimes::Idle,
    needed::is_dead,
    stages::Stages,
    timeline::Timeline,
};

/// A window may last for hours, and is replayed to its end. While a run is followed, that would hold
/// up the updates, so at most this many events are replayed.
const LONGEST_WHILE_RUNNING: u64 = 1 << 21;

/// Calls `found` with each block that was dead at some of the sorted `positions`, and with the
/// indexes of those positions. Returns, for each position, whether reads were watched there.
fn dead_at(
    stages: &Stages,
    device: Device,
    positions: &[Position],
    mut found: impl FnMut(&Block, Range<usize>),
) -> Result<Vec<bool>> {
    let mut watched = vec![false; positions.len()];
    if stages.sites.any_under(whyoom_semantics::Activity::RunsHiddenKernels) {
        return Ok(watched);
    }
    for window in &stages.lifetimes.reads.windows {
        let [first, end] =
            [window.start, window.end].map(|bound| positions.partition_point(|&at| at <= bound));
        let is_too_long = |from: Position| window.end.saturating_sub(from) > LONGEST_WHILE_RUNNING;
        if first == end || (stages.catalog.is_running && is_too_long(positions[first])) {
            continue;
        }
        // For each position of this window that the replay has passed: the newest block then.
        let mut newest: Vec<BlockId> = Vec::new();
        let mut report_if_dead = |idle: &Idle, newest: &[BlockId]| {
            let from = newest.partition_point(|&block| block < idle.since);
            if from < newest.len() && is_dead(stages, idle) {
                found(&idle.block, first + from..first + newest.len());
            }
        };
        ledger::replay(
            &stages.catalog.trace,
            positions[first].saturating_sub(1)..window.end,
            |position, change, ledger| {
                match change {
                    Change::Free { block, idle } if idle > 0 && ledger.device(&block) == device => {
                        let (since, until) =
                            (BlockId(ledger.next_block.0.saturating_sub(idle)), ledger.next_block);
                        report_if_dead(&Idle { block, since, until, is_open: false }, &newest);
                    }
                    _ => {}
                }
                while positions[..end].get(first + newest.len()).is_some_and(|&at| at <= position) {
                    newest.push(BlockId(ledger.next_block.0.saturating_sub(1)));
                }
            },
        )?;
        let ours = window
            .alive
            .iter()
            .filter(|idle| stages.catalog.tables().site(idle.block.site).device == device);
        ours.for_each(|idle| report_if_dead(idle, &newest));
        watched[first..first + newest.len()].fill(true);
    }
    Ok(watched)
}

/// The blocks that were dead at `position`. `None` if reads were not watched then.
pub fn blocks(
    stages: &Stages,
    device: Device,
    position: Position,
) -> Result<Option<FxHashSet<BlockId>>> {
    let mut dead = FxHashSet::default();
    let watched = dead_at(stages, device, &[position], |block, _| dead.extend([block.id]))?;
    Ok(watched[0].then_some(dead))
}

/// Sets `needed` in each column whose highest moment was watched: its total less what was dead.
pub fn add_needed(stages: &Stages, device: Device, timeline: &mut Timeline) -> Result<()> {
    let positions: Vec<Position> = timeline.columns.iter().map(|column| column.peak_at).collect();
    // How the dead bytes change from each column to the next. A fall wraps around, and wraps back
    // in the running sum.
    let mut changes = vec![0u64; positions.len() + 1];
    let watched = dead_at(stages, device, &positions, |block, during| {
        changes[during.start] = changes[during.start].wrapping_add(block.size);
        changes[during.end] = changes[during.end].wrapping_sub(block.size);
    })?;
    let mut dead = 0u64;
    for ((column, change), is_watched) in timeline.columns.iter_mut().zip(changes).zip(watched) {
        dead = dead.wrapping_add(change);
        column.needed = is_watched.then(|| column.total().saturating_sub(dead));
    }
    Ok(())
}
