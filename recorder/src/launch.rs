//! Gives a recorded program what it needs of the command's launching: the request, and file names.

use std::{
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

use pyo3::{exceptions::PyValueError, prelude::*};
use whyoom_cli::{rank, trace_names};

use crate::{exit, interpreter::Interpreter, sys::interrupts};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Request>()?;
    [
        wrap_pyfunction!(rank_and_world_size, module),
        wrap_pyfunction!(job_id, module),
        wrap_pyfunction!(claim_trace, module),
        wrap_pyfunction!(claim_trace_for_rank, module),
        wrap_pyfunction!(claim_trace_for_process, module),
        wrap_pyfunction!(watch_interrupts, module),
        wrap_pyfunction!(await_exit_status, module),
        wrap_pyfunction!(ending_by_signal, module),
    ]
    .into_iter()
    .try_for_each(|function| module.add_function(function?))
}

/// Python's view of [`whyoom_cli::Request`].
#[pyclass(frozen)]
struct Request(whyoom_cli::Request);

#[pymethods]
impl Request {
    #[new]
    fn new(text: &str) -> PyResult<Self> {
        whyoom_cli::Request::parse(text).map(Request).map_err(PyValueError::new_err)
    }

    #[getter]
    fn capacity(&self) -> Option<u64> {
        self.0.recording.capacity
    }

    #[getter]
    fn steps(&self) -> Option<u64> {
        self.0.recording.steps
    }

    #[getter]
    fn ends_when_settled(&self) -> bool {
        self.0.recording.ends_when_settled
    }

    #[getter]
    fn lists_results(&self) -> bool {
        self.0.recording.lists_results
    }

    #[getter]
    fn surveys(&self) -> bool {
        self.0.recording.surveys
    }

    #[getter]
    fn remedies(&self) -> Vec<(&str, &str)> {
        self.0.recording.remedies.iter().map(|it| (it.id(), it.value())).collect()
    }

    #[getter]
    fn preload(&self) -> Option<OsString> {
        self.0.preload.clone()
    }

    #[getter]
    fn is_sandboxed(&self) -> bool {
        self.0.is_sandboxed
    }

    #[getter]
    fn folder(&self) -> PathBuf {
        self.0.folder().0.into()
    }

    fn choose_trace(&self, is_spawned: bool) -> io::Result<PathBuf> {
        self.0.choose_trace(is_spawned)
    }

    fn add_trace(&self, trace: PathBuf) -> io::Result<()> {
        self.0.folder().add_trace(&trace)
    }

    fn report_at_exit(&self, py: Python<'_>) {
        if let Some((report, reminder)) = whyoom_cli::report_at_exit(&Interpreter(py), &self.0) {
            exit::report(report, reminder);
        }
    }
}

#[pyfunction]
fn rank_and_world_size() -> Option<(u32, Option<u32>)> {
    rank::of_this_process().map(|rank| (rank.index, rank.world_size))
}

#[pyfunction]
fn job_id() -> String {
    rank::job_id()
}

/// The error keeps its kind, and so its class in Python, and gains the path.
fn naming(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[pyfunction]
fn claim_trace(wanted: PathBuf) -> io::Result<PathBuf> {
    trace_names::claim(&wanted).map_err(naming(&wanted))
}

#[pyfunction]
fn claim_trace_for_rank(job: PathBuf) -> io::Result<PathBuf> {
    claim_trace(trace_names::of_rank(&job, rank::of_this_process()))
}

#[pyfunction]
fn claim_trace_for_process(job: PathBuf) -> io::Result<PathBuf> {
    trace_names::claim_for_process(&job).map_err(naming(&job))
}

#[pyfunction]
fn watch_interrupts() {
    interrupts::watch();
}

#[pyfunction]
fn await_exit_status(trace: PathBuf) {
    exit::correct_ending_of(trace);
}

/// The name of the [`whyoom_trace::Ending`], if this exit status stands for a signal.
#[pyfunction]
fn ending_by_signal(status: i32) -> Option<String> {
    whyoom_cli::ending_by_signal(status).map(|ending| format!("{ending:?}"))
}
