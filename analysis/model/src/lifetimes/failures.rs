//! Tells real out-of-memory errors from failed requests that cuDNN recovers from.
//!
//! cuDNN asks for its fastest algorithm's workspace. If that fails, PyTorch catches the error
//! inside the convolution and takes the next algorithm, and the program never hears of it.

use whyoom_trace::{Block, BlockId, Position, SiteId};

use crate::ledger::Ledger;

const MOST_LISTED: usize = 1000;

#[derive(Clone, Copy)]
pub struct Failure {
    pub position: Position,
    pub site: SiteId,
    pub allocated: u64,
    pub requested: u64,
    pub device_free: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Failures {
    /// The errors that reached the program.
    pub count: u64,
    /// The earliest of those errors, and then the very last.
    pub listed: Vec<Failure>,
    /// The requests that cuDNN recovered from.
    pub workspaces_refused: u64,
    /// One convolution's failed requests for workspaces, until the next allocation shows whether it
    /// recovered.
    undecided: Vec<Failure>,
    last_block: (BlockId, SiteId),
}

impl Failures {
    pub fn add(&mut self, failure: Failure, is_workspace: bool) {
        if self.undecided.len() >= MOST_LISTED {
            self.decide(false);
        }
        self.undecided.push(failure);
        if !is_workspace {
            self.decide(false);
        }
    }

    /// The convolution has recovered if it allocates again, or if its result is still alive. An
    /// exception from it would have freed that result.
    #[inline(always)]
    pub fn alloc(&mut self, block: &Block, ledger: &Ledger) {
        if let Some(failure) = self.undecided.last() {
            self.decide(block.site == failure.site || self.has_result(ledger));
        }
        self.last_block = (block.id, block.site);
    }

    pub fn finish(&mut self, ledger: &Ledger, has_finished: bool) {
        self.decide(has_finished && self.has_result(ledger));
    }

    fn has_result(&self, ledger: &Ledger) -> bool {
        let (result, site) = self.last_block;
        self.undecided.last().is_some_and(|last| last.site == site) && ledger.get(result).is_some()
    }

    #[cold]
    fn decide(&mut self, recovered: bool) {
        let undecided = std::mem::take(&mut self.undecided);
        let Some((&last, earlier)) = undecided.split_last() else { return };
        self.workspaces_refused += earlier.len() as u64 + u64::from(recovered);
        if !recovered {
            self.count += 1;
            self.listed.truncate(MOST_LISTED - 1);
            self.listed.push(last);
        }
    }
}
