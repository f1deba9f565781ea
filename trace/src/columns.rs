//! Stores events column by column. A step that repeats is then a repeated run of bytes in each
//! column, which compresses well.

use serde::{Deserialize, Serialize};

use crate::{
    Block, BlockId, Checkpoint, Error, Event, Note, Occurrence, Position, Result, ShapeId, SiteId,
    Tables, Tick, Time, limits, varints::Varints,
};

/// The sections of a span. As with [`crate::Fact`], variants are only ever appended.
#[derive(Serialize, Deserialize)]
pub(crate) enum SpanSection {
    Checkpoint(Checkpoint),
    Events(Columns),
}

impl SpanSection {
    /// The tag of [`SpanSection::Events`].
    const EVENTS: u32 = 1;
    /// The number of variants. A reader skips a section with a higher tag.
    pub const KNOWN: u32 = 2;
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Columns {
    /// One for each event. 0 stands for the next of `notes`, `2 * site + 2` for an allocation, and
    /// `2 * age + 1` for a free, where `age` is the number of blocks allocated since the freed one.
    codes: Vec<u64>,
    /// This and the next three columns have one entry for each allocation.
    shapes: Vec<u32>,
    nodes: Vec<u32>,
    /// The block's size less the bytes that its shape requests.
    paddings: Vec<u64>,
    addresses: Vec<u64>,
    notes: Vec<Note>,
    /// Events and milliseconds since the previous tick of the span.
    ticks: Vec<(u64, u64)>,
    /// Each free's `idle`, without the zeros at the column's end. Version 1 has no such column.
    idles: Vec<u64>,
}

/// How far encoding or decoding has got. It carries over from one section of a span to the next.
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
    /// `requested` has each shape's requested bytes.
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
                Event::Free { block, idle } => {
                    columns.idles.push(idle);
                    2 * (at.next_block - 1 - block.0) + 1
                }
                Event::Note(note) => {
                    columns.notes.push(note);
                    0
                }
            };
            columns.codes.push(code);
        }
        let last_nonzero = columns.idles.iter().rposition(|&idle| idle > 0);
        columns.idles.truncate(last_nonzero.map_or(0, |index| index + 1));
        at.position += events.len() as u64;
        for &tick in ticks {
            let millis = tick.millis.saturating_sub(at.tick.millis);
            columns.ticks.push((tick.position.saturating_sub(at.tick.position), millis));
            at.tick = tick;
        }
        columns
    }
}

/// [`Columns`] as they are read: in place, from the bytes of an unpacked span.
pub(crate) struct Stored<'a> {
    codes: Varints<'a>,
    shapes: Varints<'a>,
    nodes: Varints<'a>,
    paddings: Varints<'a>,
    addresses: Varints<'a>,
    idles: Varints<'a>,
    notes: Vec<Note>,
    ticks: Vec<(u64, u64)>,
}

/// Events are decoded in calls of this many. A browser optimizes a function that has run for long,
/// but only the next call gains by that.
const BATCH: u64 = 1 << 13;
const OUT_OF_RANGE: Error = Error::Damaged("an event is out of range");

impl<'a> Stored<'a> {
    /// `None` for a section of another kind.
    pub fn parse(section: &'a [u8], tables: &Tables) -> Result<Option<Self>> {
        let (SpanSection::EVENTS, mut rest) = postcard::take_from_bytes(section)? else {
            return Ok(None);
        };
        let mut column = || Varints::take(&mut rest);
        let (codes, shapes, nodes, paddings, addresses) =
            (column()?, column()?, column()?, column()?, column()?);
        let ((notes, ticks), mut rest): ((Vec<Note>, _), _) = postcard::take_from_bytes(rest)?;
        let idles = if rest.is_empty() { Varints::default() } else { Varints::take(&mut rest)? };
        if notes.iter().filter_map(Note::site).any(|site| site.index() >= tables.sites.len()) {
            return Err(OUT_OF_RANGE);
        }
        Ok(Some(Stored { codes, shapes, nodes, paddings, addresses, idles, notes, ticks }))
    }

    pub fn events(&self) -> u64 {
        self.codes.left as u64
    }

    pub fn decode_ticks(&self, at: &mut Cursor, out: &mut Vec<Tick>) {
        for &(events, millis) in &self.ticks {
            at.tick.position = at.tick.position.saturating_add(events);
            at.tick.millis = at.tick.millis.saturating_add(millis);
            out.push(at.tick);
        }
    }

    /// Calls `visit` with each event before position `end`, once its site and shape have been
    /// checked to be in the tables.
    #[inline]
    pub fn decode(
        mut self,
        tables: &Tables,
        at: &mut Cursor,
        end: Position,
        visit: &mut impl FnMut(Position, Event) -> Result<()>,
    ) -> Result<()> {
        let mut notes = std::mem::take(&mut self.notes).into_iter();
        let end = end.min(at.position.saturating_add(self.events()));
        while at.position < end {
            self.decode_some(&mut notes, tables, at, end.min(at.position + BATCH), visit)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn decode_some(
        &mut self,
        notes: &mut impl Iterator<Item = Note>,
        tables: &Tables,
        at: &mut Cursor,
        end: Position,
        visit: &mut impl FnMut(Position, Event) -> Result<()>,
    ) -> Result<()> {
        let Stored {
            mut codes, mut shapes, mut nodes, mut paddings, mut addresses, mut idles, ..
        } = *self;
        while at.position < end {
            let code = codes.next().ok_or(OUT_OF_RANGE)?;
            if code & 1 == 1 {
                let Some(id) = at.next_block.checked_sub(code / 2 + 1) else {
                    return Err(OUT_OF_RANGE);
                };
                let idle = idles.next().unwrap_or(0).min(at.next_block - id - 1);
                visit(at.position, Event::Free { block: BlockId(id), idle })?;
            } else if code == 0 {
                visit(at.position, Event::Note(notes.next().ok_or(OUT_OF_RANGE)?))?;
            } else {
                let (
                    Some(shape @ ..=0xffff_ffff),
                    Some(nodes),
                    Some(padding @ ..=limits::SIZE),
                    Some(address),
                ) = (shapes.next(), nodes.next(), paddings.next(), addresses.next())
                else {
                    return Err(OUT_OF_RANGE);
                };
                let (Some(known), Some(site)) =
                    (tables.shapes.get(shape as usize), site_in(code, tables))
                else {
                    return Err(OUT_OF_RANGE);
                };
                let (id, shape) = (BlockId(at.next_block), ShapeId(shape as u32));
                at.next_block += 1;
                let block = Block { id, site, shape, size: known.requested + padding, address };
                visit(at.position, Event::Alloc { block, nodes: nodes as u32 })?;
            }
            at.position += 1;
        }
        (self.codes, self.shapes, self.nodes) = (codes, shapes, nodes);
        (self.paddings, self.addresses, self.idles) = (paddings, addresses, idles);
        Ok(())
    }

    /// Calls `visit` with each allocation's site, and with each note.
    #[inline]
    pub fn decode_sites(
        &self,
        tables: &Tables,
        at: &mut Cursor,
        end: Position,
        visit: &mut impl FnMut(Time, Occurrence),
    ) -> Result<()> {
        let mut notes = self.notes.iter();
        for code in self.codes.take((end - at.position).min(u32::MAX.into()) as usize) {
            let time = Time { position: at.position, next_block: BlockId(at.next_block) };
            if code == 0 {
                visit(time, Occurrence::Note(notes.next().ok_or(OUT_OF_RANGE)?));
            } else if code & 1 == 0 {
                visit(time, Occurrence::Alloc(site_in(code, tables).ok_or(OUT_OF_RANGE)?));
                at.next_block += 1;
            }
            at.position += 1;
        }
        Ok(())
    }
}

/// The site of an allocation's code, if the tables have it.
#[inline]
fn site_in(code: u64, tables: &Tables) -> Option<SiteId> {
    let index = (code / 2).checked_sub(1)?;
    (index < tables.sites.len() as u64).then_some(SiteId(index as u32))
}
