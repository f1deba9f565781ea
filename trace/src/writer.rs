//! Turns batches of events and facts into the bytes of a file.

use std::io::{self, Write};

use crate::{
    Checkpoint, Event, Fact, Tick,
    columns::{Columns, Cursor, SpanSection},
    container::{self, tag},
    limits,
};

/// Keeps a section far below [`crate::limits::EVENT_SECTION_BYTES`].
const EVENTS_PER_SECTION: usize = 1 << 16;
/// Above this many bytes, deflate's level is capped.
const LARGE_INPUT: usize = 1 << 20;

/// What happened since the last batch.
#[derive(Default)]
pub struct Batch {
    pub facts: Vec<Fact>,
    /// The state before `events`, if they start a new span.
    pub checkpoint: Option<Checkpoint>,
    pub events: Vec<Event>,
    pub ticks: Vec<Tick>,
    /// The batch has an OOM, or a markedly higher peak than any before it, so a long run should
    /// keep it.
    pub is_notable: bool,
}

enum Compressor {
    Deflate(flate2::Compression),
    #[cfg(feature = "zstd")]
    Zstd(Box<zstd::stream::write::Encoder<'static, Vec<u8>>>),
}

impl Compressor {
    #[cfg(feature = "zstd")]
    fn zstd(window_log: u32) -> io::Result<Self> {
        use zstd::zstd_safe::CParameter::{HashLog, MinMatch, SearchLog, WindowLog};
        // Steps differ only in a few addresses, so the best match is far back among many near
        // matches. A deep search for long matches finds it, which makes a steady trace a quarter
        // smaller.
        let mut encoder = zstd::stream::write::Encoder::new(Vec::new(), 9)?;
        for parameter in [WindowLog(window_log), MinMatch(7), SearchLog(6), HashLog(window_log - 3)]
        {
            encoder.set_parameter(parameter)?;
        }
        Ok(Compressor::Zstd(Box::new(encoder)))
    }

    /// Forgets what it has compressed, so that the next span decodes on its own.
    fn restart(&mut self) -> io::Result<()> {
        #[cfg(feature = "zstd")]
        if let Compressor::Zstd(_) = self {
            // Drop the old encoder before making the new one, since each takes 15 MB.
            *self = Compressor::Deflate(flate2::Compression::none());
            *self = Self::zstd(container::WINDOW_LOG)?;
        }
        Ok(())
    }

    fn pack(&mut self, bytes: &[u8]) -> io::Result<Vec<u8>> {
        match self {
            Compressor::Deflate(level) => {
                // The higher levels take ten times as long on large tables, and save little there.
                let most = if bytes.len() > LARGE_INPUT { 4 } else { 9 };
                let level = flate2::Compression::new(level.level().min(most));
                let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), level);
                encoder.write_all(bytes)?;
                encoder.finish()
            }
            #[cfg(feature = "zstd")]
            Compressor::Zstd(encoder) => {
                encoder.write_all(bytes)?;
                encoder.flush()?;
                Ok(std::mem::take(encoder.get_mut()))
            }
        }
    }
}

/// The chunk tags of one way to compress.
struct Tags {
    facts: u8,
    span_start: u8,
    span_more: u8,
}

pub struct Writer {
    out: Vec<u8>,
    facts: Compressor,
    span: Compressor,
    tags: Tags,
    cursor: Cursor,
    /// Each shape's requested bytes. An event stores only its block's padding beyond those.
    requested: Vec<u64>,
}

impl Writer {
    /// A writer for recording. Its compressor remembers earlier chunks, so small batches compress
    /// well.
    #[cfg(feature = "zstd")]
    pub fn zstd() -> io::Result<Self> {
        let tags = Tags {
            facts: tag::FACTS_ZSTD,
            span_start: tag::SPAN_START_ZSTD,
            span_more: tag::SPAN_MORE_ZSTD,
        };
        // Facts repeat within a few searches, so a quarter of the window will do.
        let facts = Compressor::zstd(container::WINDOW_LOG - 2)?;
        Ok(Self::new(facts, Compressor::zstd(container::WINDOW_LOG)?, tags))
    }

    /// A writer for rewriting a trace, which also works in the page. `level` runs from 0 (no
    /// compression) to 9.
    pub fn deflate(level: u32) -> Self {
        let level = flate2::Compression::new(level);
        let tags = Tags {
            facts: tag::FACTS_DEFLATE,
            span_start: tag::SPAN_START_DEFLATE,
            span_more: tag::SPAN_MORE_DEFLATE,
        };
        Self::new(Compressor::Deflate(level), Compressor::Deflate(level), tags)
    }

    fn new(facts: Compressor, span: Compressor, tags: Tags) -> Self {
        let (out, cursor) = (container::header(), Cursor::default());
        Writer { out, facts, span, tags, cursor, requested: vec![0] }
    }

    /// Facts go first, so that a file cut anywhere holds the tables that its events need.
    pub fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.write_facts(&batch.facts)?;
        let mut sections = Vec::new();
        if let Some(checkpoint) = &batch.checkpoint {
            self.span.restart()?;
            self.cursor = Cursor::at(checkpoint);
            container::write_section(&mut sections, &SpanSection::Checkpoint(checkpoint.clone()));
        }
        let start = self.cursor.position;
        let mut ticks = batch.ticks.as_slice();
        for events in batch.events.chunks(EVENTS_PER_SECTION) {
            let ticks = std::mem::take(&mut ticks);
            let columns = Columns::encode(events, ticks, &self.requested, &mut self.cursor);
            container::write_section(&mut sections, &SpanSection::Events(columns));
        }
        if !sections.is_empty() {
            let mut payload = container::encode(&(start, batch.events.len() as u64));
            payload.extend(self.span.pack(&sections)?);
            let tag =
                if batch.checkpoint.is_some() { self.tags.span_start } else { self.tags.span_more };
            container::write_chunk(&mut self.out, tag, &payload);
        }
        Ok(())
    }

    pub fn write_facts(&mut self, facts: &[Fact]) -> io::Result<()> {
        let mut sections = Vec::new();
        for fact in facts {
            if let Fact::Tables(tables) = fact {
                self.requested.extend(tables.shapes.iter().map(|shape| shape.requested));
            }
            write_fact(&mut sections, fact);
        }
        if !sections.is_empty() {
            container::write_chunk(&mut self.out, self.tags.facts, &self.facts.pack(&sections)?);
        }
        Ok(())
    }

    pub(crate) fn copy_chunk(&mut self, chunk: &[u8]) {
        self.out.extend(chunk);
    }

    /// The bytes written since the last call.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.out)
    }
}

/// Writes a fact as one section. A whole run's tables may be too large for that, and are then
/// split.
fn write_fact(sections: &mut Vec<u8>, fact: &Fact) {
    let start = sections.len();
    container::write_section(sections, fact);
    if let Fact::Tables(tables) = fact
        && sections.len() - start > limits::FACT_SECTION_BYTES
    {
        sections.truncate(start);
        for half in tables.clone().halves() {
            write_fact(sections, &Fact::Tables(half));
        }
    }
}
