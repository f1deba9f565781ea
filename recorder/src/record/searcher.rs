//! The thread that runs the recorder's Python half, while the program's own thread waits.
//!
//! Signal handlers, profilers, debuggers, torch.compile and torch's modes all belong to a thread.
//! On one of its own, a search meets none of them.

use std::{
    io,
    sync::mpsc::{self, Sender},
    thread::JoinHandle,
    time::Duration,
};

use pyo3::prelude::*;

use super::{stream::spawn, thread::THREAD};

/// Far longer than any search. One that takes this long is waiting for the thread that waits for it.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// What the program's thread is to call afterwards, or else a description of our own bug.
pub type Outcome = Result<Option<Py<PyAny>>, String>;

struct Task {
    occasion: String,
    detail: Option<Py<PyAny>>,
    done: Sender<Outcome>,
}

#[derive(Clone)]
pub struct Searcher(Sender<Task>);

impl Searcher {
    /// `probe` is a `whyoom._probe.Probe`. The thread ends when the last searcher is dropped.
    pub fn start(probe: Py<PyAny>) -> io::Result<(Self, JoinHandle<()>)> {
        let (tasks, waiting) = mpsc::channel();
        let thread = spawn("whyoom-search", move || {
            THREAD.with(|thread| thread.is_ours.set(true));
            for Task { occasion, detail, done } in waiting {
                let outcome = Python::try_attach(|py| {
                    let outcome = probe.call1(py, (occasion, detail));
                    outcome
                        .map(|then| (!then.is_none(py)).then_some(then))
                        .map_err(|bug| describe(py, &bug))
                });
                let _ = done.send(outcome.unwrap_or(Ok(None)));
            }
            Python::try_attach(|_| drop(probe));
        })?;
        Ok((Searcher(tasks), thread))
    }

    pub fn run(&self, py: Python<'_>, occasion: &str, detail: Option<Py<PyAny>>) -> Outcome {
        let (done, outcome) = mpsc::channel();
        let task = Task { occasion: occasion.into(), detail, done };
        py.detach(move || {
            let _ = self.0.send(task);
            outcome.recv_timeout(PATIENCE).unwrap_or(Err("a search did not return".into()))
        })
    }
}

fn describe(py: Python<'_>, bug: &PyErr) -> String {
    let traceback = bug.traceback(py).and_then(|it| it.format().ok()).unwrap_or_default();
    let place = traceback.lines().rfind(|line| line.trim().starts_with("File")).unwrap_or_default();
    format!("{bug} at {}", place.rsplit(['/', '\\']).next().unwrap_or_default().replace('"', ""))
}
