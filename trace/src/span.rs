//! Decodes one span's events.
//!
//! The analysis asks about a few moments again and again, and half a million events may lie between
//! a span's start and each. So it leaves bookmarks, from which the next decoding can begin.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use crate::{
    Checkpoint, Error, Event, Occurrence, Position, Result, Tables, Tick, Time,
    columns::{Cursor, SpanSection, Stored},
    container,
    limits::{self, Limit},
};

const EVENT_SECTION: Limit = ("a section of events", limits::EVENT_SECTION_BYTES);
/// Bookmarks are forgotten once they list this many blocks and segments, which take 10 MiB.
const MOST_BOOKMARKED: usize = 1 << 18;

/// The start of a section.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// In the unpacked span.
    pub offset: usize,
    pub cursor: Cursor,
}

#[derive(Default)]
pub(crate) struct Bookmarks {
    by_position: BTreeMap<Position, (Rc<Checkpoint>, Place)>,
    listed: usize,
}

impl Bookmarks {
    /// The last one after `start`, and up to `end`.
    pub fn last_in(&self, start: Position, end: Position) -> Option<(Rc<Checkpoint>, Place)> {
        let (&at, last) = self.by_position.range(..=end).next_back()?;
        (at > start).then(|| last.clone())
    }
}

/// One unpacked span, or what is left of it after a bookmark.
pub struct Span<'a> {
    /// The state before its first event.
    pub checkpoint: Rc<Checkpoint>,
    pub(crate) tables: &'a Tables,
    pub(crate) bookmarks: &'a RefCell<Bookmarks>,
    pub(crate) end: Position,
    pub(crate) bytes: Rc<Vec<u8>>,
    pub(crate) place: Place,
}

impl Span<'_> {
    /// The next section of events in `rest`.
    fn section<'b>(&self, rest: &mut &'b [u8]) -> Result<Option<Stored<'b>>> {
        while let Some(section) = container::next_section(rest, SpanSection::KNOWN)? {
            if let Some(columns) = Stored::parse(section.within(EVENT_SECTION)?, self.tables)? {
                return Ok(Some(columns));
            }
        }
        Ok(None)
    }

    /// Calls `visit` with each event before position `until`, and returns the ticks passed.
    #[inline]
    pub fn events(
        &self,
        until: Position,
        mut visit: impl FnMut(Position, Event) -> Result<()>,
    ) -> Result<Vec<Tick>> {
        let until = until.min(self.end);
        let (mut rest, mut cursor) = (&self.bytes[self.place.offset..], self.place.cursor);
        let mut ticks = Vec::new();
        while cursor.position < until {
            let columns = self.section(&mut rest)?;
            let columns = columns.ok_or(Error::Damaged("a span has fewer events than it says"))?;
            columns.decode_ticks(&mut cursor, &mut ticks);
            columns.decode(self.tables, &mut cursor, until, &mut visit)?;
        }
        Ok(ticks)
    }

    /// Quicker than [`Span::events`], for when only the order of sites and notes matters.
    #[inline]
    pub fn occurrences(&self, mut visit: impl FnMut(Time, Occurrence)) -> Result<()> {
        let (mut rest, mut cursor) = (&self.bytes[self.place.offset..], self.place.cursor);
        while let Some(columns) = self.section(&mut rest)? {
            columns.decode_sites(self.tables, &mut cursor, self.end, &mut visit)?;
        }
        Ok(())
    }

    /// Calls `visit` with the events of the sections that end before `position`. The span then starts
    /// after them. If there were any, it returns that position, which is worth a bookmark.
    pub fn skip_towards(
        &mut self,
        position: Position,
        mut visit: impl FnMut(Position, Event) -> Result<()>,
    ) -> Result<Option<Position>> {
        let (bytes, start, limit) =
            (self.bytes.clone(), self.place.cursor.position, position.min(self.end));
        let mut rest = &bytes[self.place.offset..];
        while self.place.cursor.position < limit
            && let Some(columns) = self.section(&mut rest)?
            && columns.events() < limit - self.place.cursor.position
        {
            columns.decode_ticks(&mut self.place.cursor, &mut Vec::new());
            columns.decode(self.tables, &mut self.place.cursor, limit, &mut visit)?;
            self.place.offset = bytes.len() - rest.len();
        }
        Ok(Some(self.place.cursor.position).filter(|&reached| reached > start))
    }

    /// `checkpoint` is the state where [`Span::skip_towards`] has stopped.
    pub fn bookmark(&mut self, checkpoint: Checkpoint) {
        let (listed, bookmarks) = (
            1 + checkpoint.blocks.len() + checkpoint.segments.len(),
            &mut *self.bookmarks.borrow_mut(),
        );
        if bookmarks.listed + listed > MOST_BOOKMARKED {
            *bookmarks = Bookmarks::default();
        }
        self.checkpoint = Rc::new(checkpoint);
        bookmarks.listed += listed;
        bookmarks
            .by_position
            .insert(self.checkpoint.position, (self.checkpoint.clone(), self.place));
    }
}
