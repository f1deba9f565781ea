//! Opens a file: its facts at once, its events span by span on demand.

use std::{cell::RefCell, ops::Range, rc::Rc};

use ruzstd::decoding::FrameDecoder;
use whyoom_semantics::Activity;

use crate::{
    Batch, Error, Fact, Omission, Position, Result, Tables, Writer,
    columns::{Cursor, SpanSection},
    container,
    index::{Index, SpanIndex},
    limits::{self, Limit},
    read_facts::read_facts,
    span::{Bookmarks, Place, Span},
    unpack::{FACTS, SPAN, inflate, unzstd},
};

#[derive(Clone)]
pub struct Trace {
    pub tables: Tables,
    /// Every fact, except those that were merged into `tables`.
    pub facts: Vec<Fact>,
    /// False if the file ends in a chunk that is cut short or fails its checksum.
    pub intact: bool,
    /// The file's name in the archive that it came in. The name is not stored in the trace.
    pub member: Option<String>,
    file: Rc<Vec<u8>>,
    spans: Vec<SpanIndex>,
    unpacked: Rc<RefCell<Unpacked>>,
    pub(crate) bookmarks: Rc<RefCell<Bookmarks>>,
}

/// A cache of the span that was unpacked last, since zooming asks for the same one again. The next
/// span reuses its memory, which saves a third of the time to read a long trace.
#[derive(Default)]
struct Unpacked {
    index: Option<usize>,
    bytes: Rc<Vec<u8>>,
    decoder: FrameDecoder,
}

impl Trace {
    /// Reads whyoom's own format. [`crate::open`] reads every format.
    pub fn parse(mut file: Vec<u8>) -> Result<Trace> {
        let is_whole = file.len() <= limits::FILE_BYTES;
        file.truncate(limits::FILE_BYTES);
        let mut index = Index::default();
        index.extend(&file)?;
        Trace::indexed(Rc::new(file), &index, is_whole)
    }

    /// Unless `is_whole`, `file` is only the start of one that is past the limit.
    pub(crate) fn indexed(file: Rc<Vec<u8>>, index: &Index, is_whole: bool) -> Result<Trace> {
        let mut facts = index.facts.clone();
        unzstd(&mut FrameDecoder::new(), &index.zstd_facts, &mut facts, FACTS)?;
        let (tables, mut facts) = read_facts(&facts, index.version)?;
        if facts.is_empty() && index.spans.is_empty() {
            return Err(Error::Damaged("it ends before its first record"));
        }
        facts.extend((!is_whole).then_some(Fact::Omitted(Omission::RestOfFile)));
        Ok(Trace {
            tables,
            facts,
            intact: index.length == file.len(),
            member: None,
            file,
            spans: index.spans.clone(),
            unpacked: Rc::default(),
            bookmarks: Rc::default(),
        })
    }

    /// The bytes to append to a file, to add `facts` to it. A reader sees them only if the file
    /// ended with a whole chunk.
    pub fn facts_chunk(facts: &[Fact]) -> Vec<u8> {
        let mut writer = Writer::deflate(1);
        // Drop the header.
        writer.take();
        writer.write_facts(facts).expect("writing to memory does not fail");
        writer.take()
    }

    /// The positions that each span covers, in order. A thinned trace has gaps between them.
    pub fn spans(&self) -> impl Iterator<Item = Range<Position>> {
        self.spans.iter().map(|span| span.positions.clone())
    }

    /// A copy with only its first span, its last two, and a few evenly between: `most` in all. It
    /// reads like a very long run that the recorder has thinned.
    pub fn sampled(&self, most: usize) -> Trace {
        let count = self.spans.len();
        let stride = count.div_ceil(most.saturating_sub(2).max(1)).max(1);
        let is_kept = |&(index, _): &(usize, &SpanIndex)| index % stride == 0 || index + 2 >= count;
        let spans = self.spans.iter().enumerate().filter(is_kept).map(|(_, span)| span.clone());
        let (unpacked, bookmarks) = Default::default();
        Trace { spans: spans.collect(), unpacked, bookmarks, ..self.clone() }
    }

    /// Whether events are missing between its spans.
    pub fn has_gaps(&self) -> bool {
        self.spans.windows(2).any(|pair| pair[0].positions.end < pair[1].positions.start)
    }

    pub fn membership(&self) -> Option<&crate::Membership> {
        self.facts.iter().rev().find_map(|fact| match fact {
            Fact::Membership(membership) => Some(membership),
            _ => None,
        })
    }

    pub fn rank(&self) -> Option<u32> {
        self.membership().map(|membership| membership.rank)
    }

    /// The position after the last event.
    pub fn end(&self) -> Position {
        self.spans.last().map_or(0, |span| span.positions.end)
    }

    /// The activity of each frame. Redaction may have replaced the names that show it, so where a
    /// name shows none, the activity that redaction stored is used.
    pub fn activities(&self) -> Vec<Activity> {
        let noted = self.facts.iter().find_map(|fact| match fact {
            Fact::Activities(numbers) => Some(&numbers[..]),
            _ => None,
        });
        let mut known = rustc_hash::FxHashMap::default();
        let (tables, noted) = (&self.tables, noted.unwrap_or_default());
        let activities = tables.frames.iter().enumerate().map(|(index, frame)| {
            let by_name = *known.entry((frame.file, frame.function)).or_insert_with(|| {
                Activity::of_frame(tables.text(frame.file), tables.text(frame.function))
            });
            let noted =
                noted.get(index).filter(|&&number| number > 0 && by_name == Activity::Other);
            noted.map_or(by_name, |&number| Activity::from_number(number))
        });
        activities.collect()
    }

    fn unpack(&self, index: usize) -> Result<Rc<Vec<u8>>> {
        let last = &mut *self.unpacked.borrow_mut();
        if last.index == Some(index) {
            return Ok(last.bytes.clone());
        }
        last.index = None;
        let (span, mut packed, bytes) =
            (&self.spans[index], Vec::new(), Rc::make_mut(&mut last.bytes));
        bytes.clear();
        for range in &span.chunks {
            let chunk = container::read_chunk(&self.file[range.clone()]).expect("read before");
            let (_, payload) = container::split_span_payload(chunk.payload)?;
            if span.zstd { packed.extend(payload) } else { inflate(payload, bytes, SPAN)? }
        }
        unzstd(&mut last.decoder, &packed, bytes, SPAN)?;
        last.index = Some(index);
        Ok(last.bytes.clone())
    }

    pub fn span(&self, index: usize) -> Result<Span<'_>> {
        let (span, bytes) = (&self.spans[index], self.unpack(index)?);
        let mut rest = bytes.as_slice();
        let first = container::next_section(&mut rest, 1)?.map(|one| one.parse(CHECKPOINT));
        let Some(SpanSection::Checkpoint(checkpoint)) = first.transpose()? else {
            return Err(Error::Damaged("a span has no checkpoint"));
        };
        let sound = checkpoint.position == span.positions.start
            && checkpoint.next_block.0 <= limits::EVENTS
            && checkpoint.blocks.iter().all(|block| {
                let shape = self.tables.shapes.get(block.shape.index());
                shape.is_some_and(|shape| (shape.requested..=limits::SIZE).contains(&block.size))
                    && block.site.index() < self.tables.sites.len()
                    && block.id < checkpoint.next_block
            });
        if !sound {
            return Err(Error::Damaged("a checkpoint is out of range"));
        }
        let place = Place { offset: bytes.len() - rest.len(), cursor: Cursor::at(&checkpoint) };
        Ok(Span {
            tables: &self.tables,
            bookmarks: &self.bookmarks,
            checkpoint: Rc::new(checkpoint),
            end: span.positions.end,
            bytes,
            place,
        })
    }

    /// The span from its last bookmark up to `position`, or with none, from its start.
    pub fn span_near(&self, index: usize, position: Position) -> Result<Span<'_>> {
        let positions = &self.spans[index].positions;
        let Some((checkpoint, place)) =
            self.bookmarks.borrow().last_in(positions.start, position.min(positions.end))
        else {
            return self.span(index);
        };
        let (tables, bookmarks, bytes) = (&self.tables, &*self.bookmarks, self.unpack(index)?);
        Ok(Span { tables, bookmarks, checkpoint, end: positions.end, bytes, place })
    }

    /// A file with these tables and facts, and the event spans copied unchanged.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.rewrite(|writer| {
            for range in self.spans.iter().flat_map(|span| &span.chunks) {
                writer.copy_chunk(&self.file[range.clone()]);
            }
            Ok(())
        })
    }

    /// A file with these tables and facts, and only the events of `excerpts`.
    pub fn to_bytes_with(&self, excerpts: &[Batch]) -> Vec<u8> {
        self.rewrite(|writer| excerpts.iter().try_for_each(|batch| writer.write(batch)))
    }

    fn rewrite(&self, events: impl FnOnce(&mut Writer) -> std::io::Result<()>) -> Vec<u8> {
        // The ending goes last, so that a copy which is cut short is not taken for a whole one.
        let (ending, mut facts): (Vec<_>, Vec<_>) =
            self.facts.iter().cloned().partition(|fact| matches!(fact, Fact::End(_)));
        facts.insert(0, Fact::Tables(self.tables.without_implied()));
        let mut writer = Writer::deflate(9);
        (writer.write_facts(&facts))
            .and_then(|()| events(&mut writer))
            .and_then(|()| writer.write_facts(if self.intact { &ending } else { &[] }))
            .expect("writing to memory does not fail");
        writer.take()
    }
}

const CHECKPOINT: Limit = ("a checkpoint", limits::CHECKPOINT_BYTES);
