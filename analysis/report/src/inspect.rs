//! Details that only the page asks for: one moment in full, and single allocations.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use whyoom_model::{
    digest::{Group, Moment, Role},
    facts, idle,
    ledger::{self, Change},
    live_set::{Alive, LiveSet},
    stages::Stages,
};
use whyoom_trace::{BlockId, Device, Position, Result, SiteId};

use crate::words;

const MOST_ROWS: usize = 2000;
const MOST_SEGMENTS: usize = 400;
/// The most free ranges that are listed for one segment.
const MOST_FREE_RANGES: usize = 200;
const MOST_ALLOCATIONS: usize = 300;
/// How many events past the view are searched for the free of a block in it.
const LIFETIME_SEARCH: u64 = 200_000;
/// The flame graph shows this many of the user's innermost frames.
const MOST_FLAME_FRAMES: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub moment: Moment,
    pub rows: Vec<Row>,
    pub flames: Vec<Flame>,
    pub segments: Vec<SegmentMap>,
    pub largest_free_block: u64,
    /// The live bytes that were never read again. `None` where reads were not watched.
    pub dead_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub group: Group,
    /// The name of a parameter, gradient or input.
    pub name: String,
    pub site: SiteId,
    pub is_dead: bool,
    /// Every frame of its stack, to search in.
    pub frames: String,
}

impl Row {
    fn of(group: Group, site: SiteId) -> Self {
        let frames = group.place.frames.iter().map(|frame| frame.label() + " ").collect();
        Row { group, name: String::new(), site, is_dead: false, frames }
    }
}

/// One box of a flame graph. Offsets and sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flame {
    pub label: String,
    pub depth: usize,
    pub offset: u64,
    pub bytes: u64,
    pub role: Role,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SegmentMap {
    pub size: u64,
    pub stream: u64,
    pub free_bytes: u64,
    /// The largest free ranges, each as its offset in the segment and its size.
    pub free: Vec<(u64, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub row: Row,
    pub born: Position,
    /// `None` if the block is not freed soon after the range in view.
    pub died: Option<Position>,
}

impl Inspection {
    /// From what a digest keeps of a moment, for a thinned trace.
    pub fn of_summary(moment: &Moment) -> Self {
        let rows = moment.sites.iter().map(|group| Row::of(group.clone(), SiteId::NONE));
        Inspection { moment: moment.clone(), rows: rows.collect(), ..Inspection::default() }
    }
}

pub fn at(stages: &Stages, device: Device, position: Position) -> Result<Inspection> {
    let live = LiveSet::at(stages, device, position)?;
    let names: FxHashMap<BlockId, &str> = facts!(stages.catalog, Tensor)
        .filter_map(|tensor| Some((tensor.block?, &*tensor.name)))
        .collect();
    let dead = idle::blocks(stages, device, position)?;
    let is_dead = |alive: &Alive| dead.as_ref().is_some_and(|dead| dead.contains(&alive.block.id));
    let key = |alive: &Alive| {
        (
            alive.block.site,
            alive.block.shape,
            alive.role,
            names.get(&alive.block.id).copied().unwrap_or_default(),
            is_dead(alive),
        )
    };
    let groups = live.groups(|_| true, MOST_ROWS, key).into_iter();
    let row = |((site, _, _, name, is_dead), group): ((_, _, _, &str, _), _)| {
        let frames = stages
            .catalog
            .stack(site)
            .iter()
            .map(|frame| format!("{} {} ", frame.label(), frame.function))
            .collect();
        Row { group, name: name.into(), site, is_dead, frames }
    };
    let rows: Vec<Row> = groups.map(row).collect();
    let mut segments: Vec<SegmentMap> = (live.free_blocks().into_iter())
        .map(|(segment, free)| SegmentMap {
            size: segment.size,
            stream: segment.stream,
            free_bytes: free.iter().map(|&(_, size)| size).sum(),
            free: free.iter().map(|&(at, size)| (at - segment.address, size)).collect(),
        })
        .collect();
    let largest_free_block =
        segments.iter().flat_map(|one| &one.free).map(|&(_, size)| size).max().unwrap_or(0);
    segments.sort_by_key(|one| std::cmp::Reverse((one.free_bytes, one.size)));
    segments.truncate(MOST_SEGMENTS);
    for segment in &mut segments {
        segment.free.sort_by_key(|&(_, size)| std::cmp::Reverse(size));
        segment.free.truncate(MOST_FREE_RANGES);
    }
    Ok(Inspection {
        moment: live.moment(),
        flames: flames(stages, &rows),
        rows,
        segments,
        largest_free_block,
        dead_bytes: dead.is_some().then(|| {
            live.blocks.iter().filter(|alive| is_dead(alive)).map(|alive| alive.block.size).sum()
        }),
    })
}

/// A flame graph whose levels are the role, then the user's frames from the outermost, then the
/// module and the operator. Libraries' frames are left out.
fn flames(stages: &Stages, rows: &[Row]) -> Vec<Flame> {
    let tables = stages.catalog.tables();
    let path = |row: &Row| {
        let users = tables
            .ancestry(tables.site(row.site).stack)
            .filter(|&at| !stages.catalog.is_library(at));
        let mut labels: Vec<String> = users
            .take(MOST_FLAME_FRAMES)
            .map(|at| {
                format!("{} {}", stages.catalog.function(at), stages.catalog.frame(at).label())
            })
            .collect();
        labels.push(words::role(row.group.role).into());
        labels.reverse();
        let place = &row.group.place;
        labels.extend(
            [&*place.module, place.op.trim_start_matches("aten::")]
                .into_iter()
                .filter(|one| !one.is_empty())
                .map(String::from),
        );
        (row.group.role, labels, row.group.bytes)
    };
    let mut paths: Vec<_> = rows.iter().map(path).collect();
    paths.sort();
    let (mut flames, mut open, mut offset): (Vec<Flame>, Vec<usize>, u64) = Default::default();
    for (role, labels, bytes) in paths {
        open.truncate(
            open.iter().zip(&labels).take_while(|&(&at, label)| flames[at].label == *label).count(),
        );
        for (depth, label) in labels.into_iter().enumerate().skip(open.len()) {
            open.push(flames.len());
            flames.push(Flame { label, depth, offset, bytes: 0, role });
        }
        open.iter().for_each(|&at| flames[at].bytes += bytes);
        offset += bytes;
    }
    flames
}

/// The first allocations made in `range`.
pub fn allocations(
    stages: &Stages,
    device: Device,
    range: Range<Position>,
) -> Result<Vec<Allocation>> {
    let (mut found, mut alive) = (Vec::new(), FxHashMap::default());
    ledger::replay(
        &stages.catalog.trace,
        range.start..range.end.saturating_add(LIFETIME_SEARCH),
        |position, change, ledger| match change {
            Change::Alloc { block, .. }
                if position <= range.end
                    && found.len() < MOST_ALLOCATIONS
                    && ledger.device(&block) == device =>
            {
                let group = Alive::young(stages, block).group(stages);
                alive.insert(block.id, found.len());
                found.push(Allocation {
                    row: Row::of(group, block.site),
                    born: position,
                    died: None,
                });
            }
            Change::Free { block, .. } => {
                alive.remove(&block.id).into_iter().for_each(|at| found[at].died = Some(position))
            }
            _ => {}
        },
    )?;
    Ok(found)
}
