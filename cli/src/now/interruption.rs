//! Puts off Ctrl-C and its like while a process is visited, so that whyoom never leaves it halfway.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use signal_hook::{consts::signal::*, flag};

use crate::terminal::Result;

#[cfg(unix)]
const SIGNALS: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGTSTP];
#[cfg(not(unix))]
const SIGNALS: [i32; 2] = [SIGINT, SIGTERM];

/// Once it is dropped, the signals act as usual.
#[derive(Default)]
pub struct Interruption {
    has_come: Arc<AtomicBool>,
    is_over: Arc<AtomicBool>,
}

impl Interruption {
    pub fn defer() -> Result<Self> {
        let it = Interruption::default();
        for signal in SIGNALS {
            flag::register(signal, it.has_come.clone())
                .and_then(|_| flag::register_conditional_default(signal, it.is_over.clone()))
                .map_err(|error| format!("signals cannot be handled ({error})"))?;
        }
        Ok(it)
    }

    pub fn check(&self) -> Result<()> {
        match self.has_come.load(SeqCst) {
            true => Err("whyoom was interrupted. The process goes on".into()),
            false => Ok(()),
        }
    }
}

impl Drop for Interruption {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
    }
}
