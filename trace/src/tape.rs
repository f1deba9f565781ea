//! Keeps a growing file within a size, by dropping spans of events from its middle.
//!
//! The start of the run is kept whole, and so are the last two spans. In between, notable spans
//! stay. Of the others, every second one stays at first, then every fourth, and so on as the file
//! fills. A dropped span's facts stay.

use std::{collections::VecDeque, io};

use crate::{Batch, End, Fact, Writer, ration::Ration};

/// The size is counted in this many parts. Each part that is filled after the start halves how many
/// ordinary spans are kept, so they never fill the file.
const PARTS: u64 = 32;
/// Until this many parts are filled, every span is kept.
const START_PARTS: u64 = 8;
/// Until this many are filled, every notable span is kept.
const NOTABLE_PARTS: u64 = 20;

/// A change that the caller is to make to the file.
#[derive(Default)]
pub struct Edit {
    /// If set, the file is first cut to this length.
    pub truncate: Option<u64>,
    pub append: Vec<u8>,
}

/// What was written during one span.
#[derive(Default)]
struct WrittenSpan {
    /// All its chunks.
    whole: Vec<u8>,
    /// Only its chunks of facts, which are what remains if it is dropped.
    facts: Vec<u8>,
    is_notable: bool,
}

/// Turns batches into changes to a file that must stay within `most_bytes`.
pub struct Tape {
    writer: Writer,
    ration: Ration,
    most_bytes: u64,
    length: u64,
    /// The last two spans, once the file is past its start. The older may still be dropped.
    tail: VecDeque<WrittenSpan>,
    /// How many spans have been either kept or dropped.
    judged: u64,
}

impl Tape {
    pub fn new(writer: Writer, most_bytes: u64) -> Self {
        Tape {
            writer,
            ration: Ration::default(),
            most_bytes,
            length: 0,
            tail: VecDeque::new(),
            judged: 0,
        }
    }

    fn parts_filled(&self) -> u64 {
        self.length / (self.most_bytes / PARTS)
    }

    pub fn write(&mut self, mut batch: Batch) -> io::Result<Edit> {
        let mut edit = Edit::default();
        if batch.checkpoint.is_some()
            && (!self.tail.is_empty() || self.parts_filled() >= START_PARTS)
        {
            edit = self.keep_or_drop_oldest();
            self.tail.push_back(WrittenSpan::default());
        }
        self.writer.write_facts(&self.ration.thin(std::mem::take(&mut batch.facts)))?;
        let facts = self.writer.take();
        self.writer.write(&batch)?;
        let whole = [&facts[..], &self.writer.take()].concat();
        if let Some(last) = self.tail.back_mut() {
            last.facts.extend(facts);
            last.whole.extend(&whole);
            last.is_notable |= batch.is_notable;
        }
        self.length += whole.len() as u64;
        edit.append.extend(whole);
        Ok(edit)
    }

    fn keep_or_drop_oldest(&mut self) -> Edit {
        let Some(oldest) = (self.tail.len() == 2).then(|| self.tail.pop_front()).flatten() else {
            return Edit::default();
        };
        self.judged += 1;
        let is_due = u64::from(self.judged.trailing_zeros()) + START_PARTS > self.parts_filled();
        if is_due || (oldest.is_notable && self.parts_filled() < NOTABLE_PARTS) {
            return Edit::default();
        }
        let later = &self.tail[0].whole;
        let start = self.length - (oldest.whole.len() + later.len()) as u64;
        self.length = start + (oldest.facts.len() + later.len()) as u64;
        Edit { truncate: Some(start), append: [&oldest.facts[..], later].concat() }
    }

    pub fn end(&mut self, end: End) -> io::Result<Edit> {
        let mut facts = self.ration.newest();
        facts.push(Fact::End(end));
        self.writer.write_facts(&facts)?;
        Ok(Edit { truncate: None, append: self.writer.take() })
    }
}
