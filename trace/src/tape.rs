//! Keeps a growing file within a size, by dropping spans from its middle.
//!
//! The start is kept whole, and so are the last two spans. Between them stay the notable spans and
//! every second other one, then every fourth, and so on. Facts are never dropped here.

use std::{collections::VecDeque, io};

use crate::{Batch, End, Fact, Writer, ration::Ration};

/// In 32nds of the size: the start, and how far notable spans may fill the file. Each 32nd after
/// the start halves the others, so they cannot fill the rest.
const START: u64 = 8;
const NOTABLE: u64 = 20;

/// What to do to the file.
#[derive(Default)]
pub struct Edit {
    /// First cut it to this length.
    pub truncate: Option<u64>,
    pub append: Vec<u8>,
}

/// What was written during one span.
#[derive(Default)]
struct Stretch {
    whole: Vec<u8>,
    facts: Vec<u8>,
    is_notable: bool,
}

pub struct Tape {
    writer: Writer,
    ration: Ration,
    size: u64,
    length: u64,
    /// The end of the file, once it is past its start.
    tail: VecDeque<Stretch>,
    judged: u64,
}

impl Tape {
    pub fn new(writer: Writer, size: u64) -> Self {
        Tape {
            writer,
            ration: Ration::default(),
            size,
            length: 0,
            tail: VecDeque::new(),
            judged: 0,
        }
    }

    fn thirty_seconds(&self) -> u64 {
        self.length / (self.size / 32)
    }

    pub fn write(&mut self, mut batch: Batch) -> io::Result<Edit> {
        let mut edit = Edit::default();
        if batch.checkpoint.is_some() && (!self.tail.is_empty() || self.thirty_seconds() >= START) {
            edit = self.judge_oldest();
            self.tail.push_back(Stretch::default());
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

    fn judge_oldest(&mut self) -> Edit {
        let Some(oldest) = (self.tail.len() == 2).then(|| self.tail.pop_front()).flatten() else {
            return Edit::default();
        };
        self.judged += 1;
        let is_due = u64::from(self.judged.trailing_zeros()) + START > self.thirty_seconds();
        if is_due || (oldest.is_notable && self.thirty_seconds() < NOTABLE) {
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
