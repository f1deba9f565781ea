//! The loop of `fit` and `solve`: propose, rehearse, read, and propose again.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use signal_hook::{consts::SIGINT, flag};

use crate::{
    host::Host,
    terminal::{Result, print_to_stderr},
    trial::{Trial, Tried},
};

pub struct Round<Proposal> {
    pub proposal: Proposal,
    /// For the line of progress, such as "with 16".
    pub what: String,
    pub trial: Trial,
}

pub trait Searcher {
    type Proposal;
    const MOST_ROUNDS: usize;

    /// `None` ends the search.
    fn propose(&mut self) -> Result<Option<Round<Self::Proposal>>>;
    /// Returns the end of the line of progress.
    fn read(&mut self, proposal: Self::Proposal, tried: Tried) -> Result<String>;
}

/// Returns the signal that ended the search early, if one did. What was found until then stands.
pub fn run<S: Searcher>(host: &dyn Host, searcher: &mut S) -> Result<Option<i64>> {
    // Between rehearsals, a first Ctrl-C is only noted, and a second one ends whyoom.
    let is_interrupted = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, is_interrupted.clone())
        .and_then(|_| flag::register(SIGINT, is_interrupted.clone()))
        .map_err(|error| error.to_string())?;
    let mut count = 0;
    while let Some(Round { proposal, what, trial }) = searcher.propose()? {
        if is_interrupted.load(Ordering::SeqCst) {
            return Ok(Some(SIGINT.into()));
        }
        count += 1;
        print_to_stderr(&format!("whyoom: run {count} of at most {}, {what}: ", S::MOST_ROUNDS));
        let tried = Trial { is_quiet: true, ..trial }.run(host)?;
        if tried.interruption.is_some() {
            print_to_stderr("interrupted.\n");
            return Ok(tried.interruption);
        }
        print_to_stderr(&format!("{}.\n", searcher.read(proposal, tried)?));
    }
    Ok(None)
}
