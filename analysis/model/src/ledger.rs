//! Replays a trace's events, and keeps an exact list of the live blocks and segments.

use std::ops::Range;

use rustc_hash::FxHashMap;
use whyoom_trace::{
    Block, BlockId, Checkpoint, Device, Error, Event, Note, Position, Result, Segments, Tables,
    Tick, Trace, limits,
};

/// Most blocks are freed soon, so this many of the newest are kept in a ring, which is quicker than
/// a hash map. Only those that outlive their slot move to the map.
const RING: usize = 1 << 13;

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub allocated: u64,
    pub requested: u64,
    pub reserved: u64,
}

pub struct Ledger<'a> {
    tables: &'a Tables,
    recent: Vec<Option<Block>>,
    older: FxHashMap<BlockId, Block>,
    /// By [`Device::index`].
    totals: Vec<Totals>,
    pub segments: Segments,
    pub next_block: BlockId,
}

/// An [`Event`] as the ledger passes it on: a free has its whole block, and not only the id.
#[derive(Clone, Copy)]
pub enum Change {
    Alloc {
        block: Block,
        nodes: u32,
    },
    /// `idle` is as in [`Event::Free`].
    Free {
        block: Block,
        idle: u64,
    },
    Note(Note),
    /// The ledger was loaded from a checkpoint: at the start, or after a gap in a thinned trace.
    Restart,
}

impl<'a> Ledger<'a> {
    fn new(tables: &'a Tables) -> Self {
        Ledger {
            tables,
            recent: vec![None; RING],
            older: FxHashMap::default(),
            totals: vec![Totals::default(); Device::COUNT],
            segments: Segments::default(),
            next_block: BlockId(0),
        }
    }

    pub(crate) fn at(tables: &'a Tables, checkpoint: &Checkpoint) -> Result<Self> {
        let mut ledger = Ledger::new(tables);
        checkpoint.blocks.iter().try_for_each(|&block| ledger.insert(block))?;
        for &segment in &checkpoint.segments {
            ledger.apply(Event::Note(Note::Reserve(segment)))?;
        }
        ledger.next_block = checkpoint.next_block;
        Ok(ledger)
    }

    #[inline]
    pub fn totals(&self, device: Device) -> Totals {
        self.totals[device.index()]
    }

    #[inline]
    pub fn device(&self, block: &Block) -> Device {
        self.tables.site(block.site).device
    }

    #[inline]
    pub fn get(&self, id: BlockId) -> Option<&Block> {
        self.recent[id.0 as usize % RING]
            .as_ref()
            .filter(|block| block.id == id)
            .or_else(|| self.older.get(&id))
    }

    /// The live blocks, oldest first.
    pub fn blocks(&self) -> Vec<Block> {
        let mut blocks: Vec<Block> =
            self.recent.iter().flatten().chain(self.older.values()).copied().collect();
        blocks.sort_unstable_by_key(|block| block.id);
        blocks
    }

    pub fn blocks_on(&self, device: Device) -> Vec<Block> {
        self.blocks().into_iter().filter(|block| self.device(block) == device).collect()
    }

    /// The ledger's state, for the start of a span at `position`.
    pub fn checkpoint(&self, position: Position) -> Checkpoint {
        let segments = self.segments.iter().copied().collect();
        Checkpoint { position, next_block: self.next_block, blocks: self.blocks(), segments }
    }

    #[inline(always)]
    fn insert(&mut self, block: Block) -> Result<()> {
        let totals = &mut self.totals[self.tables.site(block.site).device.index()];
        totals.allocated += block.size;
        totals.requested += self.tables.shape(block.shape).requested;
        if totals.allocated > limits::SIZE {
            return Err(Error::Damaged("a total is out of range"));
        }
        if let Some(survivor) = self.recent[block.id.0 as usize % RING].replace(block) {
            self.older.insert(survivor.id, survivor);
            if self.older.len() > limits::LIVE_BLOCKS {
                return Err(limits::too_many("live blocks", limits::LIVE_BLOCKS));
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn apply(&mut self, event: Event) -> Result<Change> {
        match event {
            Event::Alloc { block, nodes } => {
                self.next_block = BlockId(block.id.0 + 1);
                self.insert(block).map(|()| Change::Alloc { block, nodes })
            }
            Event::Free { block: id, idle } => {
                let recent = self.recent[id.0 as usize % RING].take_if(|block| block.id == id);
                let Some(block) = recent.or_else(|| self.older.remove(&id)) else {
                    return Err(Error::Damaged("a block is freed twice"));
                };
                let totals = &mut self.totals[self.tables.site(block.site).device.index()];
                totals.allocated -= block.size;
                totals.requested -= self.tables.shape(block.shape).requested;
                Ok(Change::Free { block, idle })
            }
            Event::Note(note) => self.note(note).map(|()| Change::Note(note)),
        }
    }

    fn note(&mut self, note: Note) -> Result<()> {
        match note {
            Note::Reserve(segment) => {
                let reserved = &mut self.totals[segment.device.index()].reserved;
                if segment.size > limits::SIZE - *reserved
                    || segment.address.checked_add(segment.size).is_none()
                {
                    return Err(Error::Damaged("a segment is out of range"));
                }
                *reserved += self.segments.reserve(segment);
            }
            Note::Release { segment, .. } => {
                self.totals[segment.device.index()].reserved -= self.segments.release(segment);
            }
            _ => {}
        }
        Ok(())
    }
}

/// The ledger at the end of a replay, and the clock's ticks on the way.
pub struct Replayed<'a> {
    pub ledger: Ledger<'a>,
    /// The position after the last event that was replayed.
    pub reached: Position,
    /// For each span: its start, and its ticks from there on.
    pub ticks: Vec<(Position, Vec<Tick>)>,
}

/// Replays `range`, decoding only the spans that it touches.
///
/// `visit` gets each change with the position that it leads to, and the ledger after it. The
/// first is a [`Change::Restart`], with the state at the start of the range.
#[inline]
pub fn replay<'a>(
    trace: &'a Trace,
    range: Range<Position>,
    visit: impl FnMut(Position, Change, &Ledger),
) -> Result<Replayed<'a>> {
    replay_spans(trace, None, range, visit)
}

/// Goes on from where an earlier replay stopped, with no restart. With `None`, it is the first.
#[inline]
pub fn resume<'a>(
    trace: &'a Trace,
    stopped: Option<&Checkpoint>,
    until: Position,
    visit: impl FnMut(Position, Change, &Ledger),
) -> Result<Replayed<'a>> {
    replay_spans(trace, stopped, stopped.map_or(0, |it| it.position)..until, visit)
}

#[inline]
fn replay_spans<'a>(
    trace: &'a Trace,
    stopped: Option<&Checkpoint>,
    range: Range<Position>,
    mut visit: impl FnMut(Position, Change, &Ledger),
) -> Result<Replayed<'a>> {
    let mut ledger = Ledger::at(&trace.tables, stopped.unwrap_or(&Checkpoint::default()))?;
    let (mut ticks, mut reached) = (Vec::new(), stopped.map(|it| it.position));
    // The events before this position are in the ledger already.
    let applied = reached.unwrap_or(0);
    let is_behind = |span: &Range<Position>| match stopped {
        Some(_) => span.end <= range.start,
        None => span.end < range.start,
    };
    for (index, positions) in trace.spans().enumerate().skip_while(|(_, span)| is_behind(span)) {
        if reached.is_some_and(|reached| positions.start.max(reached) >= range.end) {
            break;
        }
        // Ticks count from a span's start, so a replay that is resumed takes no bookmark.
        let mut span = if stopped.is_some() {
            trace.span(index)?
        } else {
            trace.span_near(index, range.start)?
        };
        // The ledger carries over from the span before, unless events are missing between them.
        let carries_over = positions.start < applied
            || (reached == Some(positions.start)
                && ledger.next_block == span.checkpoint.next_block);
        if !carries_over {
            ledger = Ledger::at(&trace.tables, &span.checkpoint)?;
            if span.checkpoint.position >= range.start {
                visit(span.checkpoint.position, Change::Restart, &ledger);
            } else if let Some(skipped) =
                span.skip_towards(range.start, |_, event| ledger.apply(event).map(drop))?
            {
                span.bookmark(ledger.checkpoint(skipped));
            }
        }
        let passed = span.events(
            range.end,
            #[inline(always)]
            |position, event| {
                if position >= range.start {
                    visit(position + 1, ledger.apply(event)?, &ledger);
                } else if position >= applied {
                    ledger.apply(event)?;
                    if position + 1 == range.start {
                        visit(range.start, Change::Restart, &ledger);
                    }
                }
                Ok(())
            },
        )?;
        ticks.push((positions.start, passed));
        reached = Some(positions.end.min(range.end).max(positions.start));
    }
    Ok(Replayed { ledger, reached: reached.unwrap_or(0), ticks })
}

/// The state after `position` events.
pub fn ledger_at(trace: &Trace, position: Position) -> Result<Ledger<'_>> {
    Ok(replay(trace, position..position, |_, _, _| {})?.ledger)
}
