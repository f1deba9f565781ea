//! A copy of a trace's file that is still being written.
//!
//! The file mostly gets longer. But a very long run rewrites its last spans, as [`crate::Tape`]
//! says, and a new run may replace it. So each reading begins a little before the copy's end, and
//! is taken only if that much is as it was.

use std::{cell::RefCell, mem, rc::Rc};

use crate::{Position, Result, Trace, container, index::Index, limits, span::Bookmarks};

/// This many equal bytes show that all before them are equal too, since chunks end in checksums.
const OVERLAP: usize = 256;
/// Each reading that does not overlap makes the next begin this many times as far back.
const STEP_BACK: usize = 16;

#[derive(Default)]
pub struct Growing {
    file: Rc<Vec<u8>>,
    index: Index,
    /// All its traces share these, until the file is rewritten.
    bookmarks: Rc<RefCell<Bookmarks>>,
    /// How many readings in a row have not overlapped.
    misses: u32,
    is_past_limit: bool,
}

/// What a reading has shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    /// The file has changed further back. Read it again, from [`Growing::wanted_from`].
    Missed,
    /// The events before this position are as they were, and so are all earlier facts.
    KeptUntil(Position),
    /// It has other facts than before, so it is another run.
    Replaced,
}

impl Growing {
    /// The offset from which to read the file next.
    pub fn wanted_from(&self) -> usize {
        let overlap = OVERLAP.saturating_mul(STEP_BACK.saturating_pow(self.misses));
        self.file.len().saturating_sub(overlap)
    }

    /// Whether [`Growing::take`] would find these bytes to be no news.
    pub fn is_unchanged(&self, bytes: &[u8]) -> bool {
        let known = &self.file[self.wanted_from()..];
        self.misses == 0
            && if self.is_past_limit { bytes.starts_with(known) } else { bytes == known }
    }

    /// Takes the file's bytes from [`Growing::wanted_from`] to its end. It copies the whole file if
    /// a [`Trace`] of it is still alive. After an error, it starts again from nothing.
    pub fn take(&mut self, bytes: &[u8]) -> Result<Reading> {
        let reading = self.update(bytes);
        reading.inspect_err(|_| *self = Growing::default())
    }

    fn update(&mut self, bytes: &[u8]) -> Result<Reading> {
        let from = self.wanted_from();
        let same = self.file[from..].iter().zip(bytes).take_while(|(old, new)| old == new).count();
        if same < OVERLAP && from > 0 {
            self.misses += 1;
            return Ok(Reading::Missed);
        }
        let (kept, added) = (from + same, &bytes[same..]);
        let room = limits::FILE_BYTES - kept;
        (self.misses, self.is_past_limit) = (0, added.len() > room);
        let added = &added[..added.len().min(room)];
        let file = Rc::make_mut(&mut self.file);
        file.truncate(kept);
        file.extend(added);
        let old = (kept < self.index.length).then(|| mem::take(&mut self.index));
        if self.file.len() >= container::HEADER_BYTES {
            self.index.extend(&self.file)?;
        }
        let Some(old) = old else { return Ok(Reading::KeptUntil(Position::MAX)) };
        self.bookmarks = Rc::default();
        let has_old_facts = self.index.facts.starts_with(&old.facts)
            && self.index.zstd_facts.starts_with(&old.zstd_facts);
        let changed = old.spans.iter().find(|span| span.chunks.iter().any(|it| it.end > kept));
        Ok(match has_old_facts {
            true => Reading::KeptUntil(changed.map_or(Position::MAX, |span| span.positions.start)),
            false => Reading::Replaced,
        })
    }

    /// The trace so far. `None` until its first chunk is whole.
    pub fn trace(&self) -> Result<Option<Trace>> {
        let has_chunk = self.index.length > container::HEADER_BYTES;
        let trace = || {
            let mut trace = Trace::indexed(self.file.clone(), &self.index, !self.is_past_limit)?;
            trace.bookmarks = self.bookmarks.clone();
            Ok(trace)
        };
        has_chunk.then(trace).transpose()
    }
}
