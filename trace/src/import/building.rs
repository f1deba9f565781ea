//! A trace being built from another tool's file.

use crate::{Ending, Environment, Fact, Journal, Result, Trace, Writer};

pub struct Import {
    pub journal: Journal,
    writer: Writer,
    millis: u64,
}

impl Import {
    pub fn new(environment: Environment) -> Self {
        let mut journal = Journal::default();
        journal.fact(Fact::Environment(environment));
        Import { journal, writer: Writer::deflate(3), millis: 0 }
    }

    /// Moves the clock to `now`, in milliseconds, and writes the span out once it is long enough.
    pub fn advance(&mut self, now: u64) {
        const TICK_MILLIS: u64 = 2;
        if now.saturating_sub(self.millis) >= TICK_MILLIS {
            self.millis = now;
            self.journal.tick(now);
        }
        if self.journal.span_is_due() {
            self.writer.write(&self.journal.take_batch()).expect("writing to memory does not fail");
        }
    }

    pub fn finish(self, ending: Ending) -> Result<Trace> {
        self.journal.finish(self.writer, ending)
    }
}
