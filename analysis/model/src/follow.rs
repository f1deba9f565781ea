//! Follows a trace while it is being written.

use std::rc::Rc;

use whyoom_trace::{Growing, Reading, Result};

use crate::{catalog::Catalog, passes::Passes, run::Run};

pub struct Follower {
    file: Growing,
    passes: Passes,
    /// `None` if the file has changed since it was made.
    run: Option<Rc<Run>>,
    /// How often another run has replaced the file's.
    pub replacements: u64,
}

impl Default for Follower {
    fn default() -> Self {
        let (file, passes) = (Growing::default(), Passes::following());
        Follower { file, passes, run: None, replacements: 0 }
    }
}

impl Follower {
    /// The offset from which to read the file next.
    pub fn wanted_from(&self) -> usize {
        self.file.wanted_from()
    }

    /// Takes the file's bytes from [`Follower::wanted_from`] to its end. Drop the last run first, or
    /// the whole file is copied. Returns false if the file has to be read again, from further back.
    pub fn take(&mut self, bytes: &[u8]) -> Result<bool> {
        if self.file.is_unchanged(bytes) {
            return Ok(true);
        }
        self.run = None;
        let reading = self.file.take(bytes);
        match reading {
            Ok(Reading::Missed) => {}
            Ok(Reading::KeptUntil(position)) => self.passes.forget_after(position),
            Ok(Reading::Replaced) | Err(_) => {
                (self.passes, self.replacements) = (Passes::following(), self.replacements + 1)
            }
        }
        reading.map(|reading| reading != Reading::Missed)
    }

    /// The run so far, which is what [`Run::new`] would find. `None` until the file has a record.
    ///
    /// `is_written` says that some process still has the file open for recording. `progress` gets
    /// the share of the work that is done.
    pub fn run(
        &mut self,
        is_written: bool,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Option<Rc<Run>>> {
        let is_running = |catalog: &Catalog| is_written && catalog.end.is_none();
        let is_current =
            |run: &Rc<Run>| run.stages.catalog.is_running == is_running(&run.stages.catalog);
        if !self.run.as_ref().is_some_and(is_current) {
            self.run = None;
            if let Some(trace) = self.file.trace()? {
                let mut catalog = Catalog::new(trace);
                catalog.is_running = is_running(&catalog);
                self.run = Some(Rc::new(Run::with_passes(catalog, &mut self.passes, progress)?));
            }
        }
        Ok(self.run.clone())
    }

    /// The last run, unless it is in use elsewhere.
    pub fn into_run(self) -> Option<Run> {
        Rc::into_inner(self.run?)
    }

    /// How many events had to be replayed for the last run.
    pub fn replayed(&self) -> u64 {
        self.passes.replayed
    }
}
