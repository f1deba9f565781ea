//! Close looks that only the page asks for: one moment in full, and single allocations.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use whyoom_trace::{BlockId, Device, Fact, Position, Result, SiteId};

use crate::{
    Analysis,
    categories::Category,
    digest::{Frame, Moment, Share},
    ledger::{self, Change},
};

const MOST_ROWS: usize = 2000;
const MOST_SEGMENTS: usize = 400;
const MOST_PIECES: usize = 200;
const MOST_ALLOCATIONS: usize = 300;
/// How far to look for the death of a block in view.
const LIFETIME_SEARCH: u64 = 200_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub moment: Moment,
    pub rows: Vec<Row>,
    pub flames: Vec<Flame>,
    pub segments: Vec<SegmentMap>,
    pub largest_free_block: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub share: Share,
    /// The name of a parameter, gradient or input.
    pub name: String,
    pub site: SiteId,
}

/// One box of a flame graph. Offsets and sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flame {
    pub label: String,
    pub depth: usize,
    pub offset: u64,
    pub bytes: u64,
    pub category: Category,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SegmentMap {
    pub size: u64,
    pub stream: u64,
    pub free_bytes: u64,
    /// Offset and size.
    pub free: Vec<(u64, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub row: Row,
    pub born: Position,
    /// `None` if it outlives the search.
    pub died: Option<Position>,
}

impl Inspection {
    /// From what a digest keeps of a moment, for a thinned trace.
    pub fn of_summary(moment: &Moment) -> Self {
        let rows = moment.sites.iter().map(|share| Row {
            share: share.clone(),
            name: String::new(),
            site: SiteId::NONE,
        });
        Inspection { moment: moment.clone(), rows: rows.collect(), ..Inspection::default() }
    }
}

impl Analysis {
    pub fn inspect(&self, device: Device, position: Position) -> Result<Inspection> {
        let snapshot = self.snapshot(device, position)?;
        let names: FxHashMap<BlockId, &str> = (self.catalog)
            .facts(|fact| {
                if let Fact::Tensor(tensor) = fact {
                    Some((tensor.block?, tensor.name.as_str()))
                } else {
                    None
                }
            })
            .collect();
        let key = |alive: &crate::digest::moment::Alive| {
            (
                alive.block.site,
                alive.block.shape,
                alive.category,
                names.get(&alive.block.id).copied().unwrap_or_default(),
            )
        };
        let shares = self.shares(snapshot.blocks.iter(), MOST_ROWS, key).into_iter();
        let rows: Vec<Row> = shares
            .map(|((site, _, _, name), share)| Row { share, name: name.into(), site })
            .collect();
        let mut segments: Vec<SegmentMap> = (snapshot.free_blocks().into_iter())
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
            segment.free.truncate(MOST_PIECES);
        }
        Ok(Inspection {
            moment: self.moment(&snapshot),
            flames: self.flames(&rows),
            rows,
            segments,
            largest_free_block,
        })
    }

    /// Category first, then the user's frames. Libraries' frames fold into the module and operator.
    fn flames(&self, rows: &[Row]) -> Vec<Flame> {
        let tables = self.catalog.tables();
        let path = |row: &Row| {
            let users = tables
                .ancestry(tables.site(row.site).stack)
                .filter(|&at| !self.catalog.is_library(at));
            let mut labels: Vec<String> = users
                .take(8)
                .map(|at| {
                    format!("{} {}", self.catalog.function(at), self.catalog.frame(at).label())
                })
                .collect();
            labels.push(row.share.category.name().into());
            labels.reverse();
            let place = &row.share.place;
            labels.extend(
                [&place.module, place.op.trim_start_matches("aten::")]
                    .into_iter()
                    .filter(|one| !one.is_empty())
                    .map(String::from),
            );
            (row.share.category, labels, row.share.bytes)
        };
        let mut paths: Vec<_> = rows.iter().map(path).collect();
        paths.sort();
        let (mut flames, mut open, mut offset): (Vec<Flame>, Vec<usize>, u64) = Default::default();
        for (category, labels, bytes) in paths {
            open.truncate(
                open.iter()
                    .zip(&labels)
                    .take_while(|&(&at, label)| flames[at].label == *label)
                    .count(),
            );
            for (depth, label) in labels.into_iter().enumerate().skip(open.len()) {
                open.push(flames.len());
                flames.push(Flame { label, depth, offset, bytes: 0, category });
            }
            open.iter().for_each(|&at| flames[at].bytes += bytes);
            offset += bytes;
        }
        flames
    }

    /// The first allocations made in `range`.
    pub fn allocations(&self, device: Device, range: Range<Position>) -> Result<Vec<Allocation>> {
        let (mut found, mut alive) = (Vec::new(), FxHashMap::default());
        ledger::replay(
            &self.catalog.trace,
            range.start..range.end.saturating_add(LIFETIME_SEARCH),
            |position, change, ledger| match change {
                Change::Alloc { block, .. }
                    if position <= range.end
                        && found.len() < MOST_ALLOCATIONS
                        && ledger.device(&block) == device =>
                {
                    let share = self.share(&crate::digest::moment::Alive {
                        block,
                        category: self.category(&block, BlockId(0)),
                        is_old: false,
                    });
                    alive.insert(block.id, found.len());
                    found.push(Allocation {
                        row: Row { share, name: String::new(), site: block.site },
                        born: position,
                        died: None,
                    });
                }
                Change::Free(block) => alive
                    .remove(&block.id)
                    .into_iter()
                    .for_each(|at| found[at].died = Some(position)),
                _ => {}
            },
        )?;
        Ok(found)
    }

    /// Every frame of a site, innermost first.
    pub fn stack(&self, site: SiteId) -> Vec<Frame> {
        if site.index() < self.profiles.len() { self.catalog.stack(site) } else { Vec::new() }
    }

    /// The starts of the steps in `range` with their numbers: at most `most`, evenly spread.
    pub fn step_starts(&self, range: Range<Position>, most: usize) -> Vec<(Position, u64)> {
        let from_digest =
            self.digest.devices.first().filter(|_| self.is_thinned).map(|device| &device.steps);
        let all: Vec<(Position, u64)> = match from_digest {
            Some(steps) => steps
                .iter()
                .map(|step| (step.start, step.index))
                .filter(|step| range.contains(&step.0))
                .collect(),
            None => {
                let at = |position| {
                    self.survey.starts.partition_point(|start| start.position < position)
                };
                let inside = &self.survey.starts[at(range.start)..at(range.end.max(range.start))];
                inside
                    .iter()
                    .step_by(inside.len().div_ceil(most.max(1)).max(1))
                    .map(|start| (start.position, start.index))
                    .collect()
            }
        };
        crate::digest::thin_evenly(&all, most)
    }

    /// Whether the trace has the events of `range`. A thinned one has only some.
    pub fn has_events(&self, range: Range<Position>) -> bool {
        !self.is_thinned
            || self
                .catalog
                .trace
                .spans()
                .any(|span| span.start <= range.start && range.end <= span.end)
    }
}
