//! The thread that runs the recorder's Python half, while the program's own thread waits.
//!
//! Signal handlers, profilers, debuggers, torch.compile and torch's modes all belong to a thread.
//! On one of its own, a search meets none of them.

use std::{
    io,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Sender},
    },
    thread::JoinHandle,
    time::Duration,
};

use pyo3::prelude::*;

use super::{state::fail, thread::THREAD};
use crate::sys::{interpreter::hide_from_monitors, process::spawn};

/// Changes only under the GIL.
static SEARCHING: AtomicBool = AtomicBool::new(false);

pub fn is_searching() -> bool {
    SEARCHING.load(Relaxed)
}

struct Task {
    occasion: String,
    detail: Option<Py<PyAny>>,
    done: Sender<Option<Py<PyAny>>>,
}

#[derive(Clone)]
pub struct Searcher(Sender<Task>);

impl Searcher {
    /// `probe` is a `whyoom._record.probe.Probe`. The thread ends when the last searcher is dropped.
    pub fn start(probe: Py<PyAny>) -> io::Result<(Self, JoinHandle<()>)> {
        let (tasks, waiting) = mpsc::channel();
        SEARCHING.store(false, Relaxed);
        let thread = spawn("whyoom-search", move || {
            THREAD.with(|thread| thread.is_ours.set(true));
            for Task { occasion, detail, done } in waiting {
                let then = Python::try_attach(|py| {
                    hide_from_monitors(py);
                    let returned = probe.call1(py, (occasion, detail)).map_err(|bug| {
                        fail(&format!("it hit a bug of its own ({})", describe(py, &bug)))
                    });
                    SEARCHING.store(false, Relaxed);
                    returned.ok().filter(|then| !then.is_none(py))
                });
                let _ = done.send(then.flatten());
            }
            Python::try_attach(|_| drop(probe));
        })?;
        Ok((Searcher(tasks), thread))
    }

    /// Runs one search, and returns what the calling thread is to call next.
    ///
    /// A search that outlasts `longest_wait` is probably waiting for a lock that the calling thread
    /// holds, so the program then goes on beside it.
    pub fn run(
        &self,
        py: Python<'_>,
        occasion: &str,
        detail: Option<Py<PyAny>>,
        longest_wait: Duration,
    ) -> Option<Py<PyAny>> {
        if SEARCHING.swap(true, Relaxed) {
            return None;
        }
        let (done, then) = mpsc::channel();
        let task = Task { occasion: occasion.into(), detail, done };
        py.detach(move || {
            self.0.send(task).ok().and_then(|()| then.recv_timeout(longest_wait).ok()?)
        })
    }
}

fn describe(py: Python<'_>, bug: &PyErr) -> String {
    let traceback = bug.traceback(py).and_then(|it| it.format().ok()).unwrap_or_default();
    let place = traceback.lines().rfind(|line| line.trim().starts_with("File")).unwrap_or_default();
    format!("{bug} at {}", place.rsplit(['/', '\\']).next().unwrap_or_default().replace('"', ""))
}
