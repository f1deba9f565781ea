//! Finds a file's chunks. It can go on where it stopped, once the file has grown.

use std::ops::Range;

use crate::{
    Error, Position, Result,
    container::{self, tag},
    limits,
    unpack::{FACTS, inflate},
};

#[derive(Default)]
pub(crate) struct Index {
    /// The offset after the last whole chunk. It is 0 until the header has been read.
    pub length: usize,
    pub version: u16,
    /// The facts of the deflate chunks, unpacked.
    pub facts: Vec<u8>,
    /// The one zstd frame of facts, as far as it goes.
    pub zstd_facts: Vec<u8>,
    pub spans: Vec<SpanIndex>,
}

/// Where in the file one span's chunks are.
#[derive(Clone)]
pub(crate) struct SpanIndex {
    pub positions: Range<Position>,
    pub zstd: bool,
    pub chunks: Vec<Range<usize>>,
}

impl Index {
    /// Adds the chunks after those that it has, up to the first that is cut short or damaged.
    pub fn extend(&mut self, file: &[u8]) -> Result<()> {
        if self.length == 0 {
            (self.version, self.length) = (container::check_header(file)?, container::HEADER_BYTES);
        }
        while let Some(chunk) = container::read_chunk(&file[self.length..]) {
            match chunk.tag {
                tag::FACTS_ZSTD => self.zstd_facts.extend(chunk.payload),
                tag::FACTS_DEFLATE => inflate(chunk.payload, &mut self.facts, FACTS)?,
                tag::SPAN_START_ZSTD
                | tag::SPAN_MORE_ZSTD
                | tag::SPAN_START_DEFLATE
                | tag::SPAN_MORE_DEFLATE => self.add_span_chunk(&chunk)?,
                _ => {}
            }
            self.length += chunk.length;
        }
        Ok(())
    }

    fn add_span_chunk(&mut self, chunk: &container::Chunk) -> Result<()> {
        let ((start, count), _) = container::split_span_payload(chunk.payload)?;
        let end = start.saturating_add(count);
        if end > limits::EVENTS {
            return Err(Error::TooLarge { what: "events", limit: limits::EVENTS.to_string() });
        }
        let zstd = matches!(chunk.tag, tag::SPAN_START_ZSTD | tag::SPAN_MORE_ZSTD);
        if matches!(chunk.tag, tag::SPAN_START_ZSTD | tag::SPAN_START_DEFLATE)
            && self.spans.last().is_none_or(|last| last.positions.end <= start)
        {
            self.spans.push(SpanIndex { positions: start..start, zstd, chunks: Vec::new() });
        }
        match self.spans.last_mut() {
            Some(span) if span.positions.end == start && span.zstd == zstd => {
                span.positions.end = end;
                span.chunks.push(self.length..self.length + chunk.length);
                Ok(())
            }
            _ => Err(Error::Damaged("its chunks are out of order")),
        }
    }
}
