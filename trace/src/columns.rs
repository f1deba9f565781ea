//! Events stored column by column, so that a repeated step is a repeated run of bytes.

use serde::{Deserialize, Serialize};

use crate::{
    Block, BlockId, Checkpoint, Error, Event, Note, Position, Result, ShapeId, SiteId, Tables,
    Tick, limits,
};

/// The sections of a span. Like [`crate::Fact`], it only ever gains variants.
#[derive(Serialize, Deserialize)]
pub(crate) enum SpanSection {
    Checkpoint(Checkpoint),
    Events(Columns),
}

impl SpanSection {
    pub const KNOWN: u32 = 2;
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Columns {
    /// One per event: 0 takes the next note, `2 * site + 2` allocates, `2 * age + 1` frees.
    codes: Vec<u64>,
    shapes: Vec<u32>,
    nodes: Vec<u32>,
    paddings: Vec<u64>,
    addresses: Vec<u64>,
    notes: Vec<Note>,
    /// Events and milliseconds since the previous tick of the span.
    ticks: Vec<(u64, u64)>,
}

/// What carries over from one section of a span to the next.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    pub position: Position,
    pub next_block: u64,
    pub tick: Tick,
}

impl Cursor {
    pub fn at(checkpoint: &Checkpoint) -> Self {
        let position = checkpoint.position;
        Cursor { position, next_block: checkpoint.next_block.0, tick: Tick { position, millis: 0 } }
    }
}

impl Columns {
    pub fn encode(events: &[Event], ticks: &[Tick], requested: &[u64], at: &mut Cursor) -> Self {
        let mut columns = Columns::default();
        for event in events {
            let code = match *event {
                Event::Alloc { block, nodes } => {
                    at.next_block += 1;
                    columns.shapes.push(block.shape.0);
                    columns.nodes.push(nodes);
                    columns.paddings.push(block.size - requested[block.shape.index()]);
                    columns.addresses.push(block.address);
                    2 * u64::from(block.site.0) + 2
                }
                Event::Free(id) => 2 * (at.next_block - 1 - id.0) + 1,
                Event::Note(note) => {
                    columns.notes.push(note);
                    0
                }
            };
            columns.codes.push(code);
        }
        at.position += events.len() as u64;
        for &tick in ticks {
            let millis = tick.millis.saturating_sub(at.tick.millis);
            columns.ticks.push((tick.position.saturating_sub(at.tick.position), millis));
            at.tick = tick;
        }
        columns
    }

    pub fn decode_ticks(&self, at: &mut Cursor, out: &mut Vec<Tick>) {
        for &(events, millis) in &self.ticks {
            at.tick.position = at.tick.position.saturating_add(events);
            at.tick.millis = at.tick.millis.saturating_add(millis);
            out.push(at.tick);
        }
    }

    /// Calls `visit` with each event before position `end`. Every index in them is in range.
    #[inline]
    pub fn decode(
        &self,
        tables: &Tables,
        at: &mut Cursor,
        end: Position,
        visit: &mut impl FnMut(Position, Event) -> Result<()>,
    ) -> Result<()> {
        const WRONG: Error = Error::Damaged("an event is out of range");
        let mut notes = self.notes.iter();
        let mut allocations =
            self.shapes.iter().zip(&self.nodes).zip(self.paddings.iter().zip(&self.addresses));
        let wanted = end.saturating_sub(at.position).min(self.codes.len() as u64);
        for &code in &self.codes[..wanted as usize] {
            let event = if code & 1 == 1 {
                let Some(id) = at.next_block.checked_sub(code / 2 + 1) else { return Err(WRONG) };
                Event::Free(BlockId(id))
            } else if code == 0 {
                match notes.next() {
                    Some(note) if is_sound(note, tables) => Event::Note(*note),
                    _ => return Err(WRONG),
                }
            } else {
                let Some(((&shape, &nodes), (&padding, &address))) = allocations.next() else {
                    return Err(WRONG);
                };
                let Some(known) = tables.shapes.get(shape as usize) else { return Err(WRONG) };
                if code / 2 > tables.sites.len() as u64 || padding > limits::SIZE {
                    return Err(WRONG);
                }
                let (site, size) = (SiteId((code / 2 - 1) as u32), known.requested + padding);
                let id = BlockId(at.next_block);
                at.next_block += 1;
                Event::Alloc {
                    block: Block { id, site, shape: ShapeId(shape), size, address },
                    nodes,
                }
            };
            visit(at.position, event)?;
            at.position += 1;
        }
        Ok(())
    }
}

fn is_sound(note: &Note, tables: &Tables) -> bool {
    note.site().is_none_or(|site| site.index() < tables.sites.len())
}
