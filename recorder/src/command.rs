//! Lets Python call the `whyoom` command, and the command call Python.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use pyo3::{call::PyCallArgs, conversion::FromPyObjectOwned, exceptions::PyValueError, prelude::*};
use whyoom_cli::{Host, Launch, Launched, Recording, RunReport};

use crate::{exit, sys::interrupts};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(report, module)?)?;
    module.add_function(wrap_pyfunction!(report_run, module)?)?;
    module.add_function(wrap_pyfunction!(report_at_exit, module)?)?;
    module.add_function(wrap_pyfunction!(watch_interrupts, module)?)?;
    module.add_function(wrap_pyfunction!(await_exit_status, module)?)?;
    module.add_function(wrap_pyfunction!(without_free_text, module)?)?;
    module.add_function(wrap_pyfunction!(notebook_page, module)?)?;
    module.add_function(wrap_pyfunction!(parse_size, module)?)
}

struct Interpreter<'py>(Python<'py>);

impl<'py> Interpreter<'py> {
    fn call<T: FromPyObjectOwned<'py>>(
        &self,
        module: &str,
        function: &str,
        arguments: impl PyCallArgs<'py>,
    ) -> Result<T, String> {
        let call = || {
            self.0.import(module)?.call_method1(function, arguments)?.extract().map_err(Into::into)
        };
        call().map_err(|error: PyErr| error.to_string())
    }
}

impl Host for Interpreter<'_> {
    fn package(&self) -> Result<PathBuf, String> {
        let file = self
            .0
            .import("whyoom")
            .and_then(|package| package.getattr("__file__")?.extract::<PathBuf>());
        file.map(|file| file.with_file_name("")).map_err(|error| error.to_string())
    }

    fn has_torch(&self) -> Result<bool, String> {
        self.call("whyoom._launch.command", "has_torch", ())
    }

    fn why_not_rehearse(&self) -> Result<Option<String>, String> {
        self.call("whyoom._virtual.launch", "obstacle", ())
    }

    fn python(&self) -> Result<PathBuf, String> {
        let path = self.0.import("sys").and_then(|sys| sys.getattr("executable")?.extract());
        path.map_err(|error| error.to_string())
    }

    fn launch(&self, launch: Launch) -> Result<Launched, String> {
        let Launch { command, output, overwrite, capacity, steps, must_return } = launch;
        let arguments = (command, output, overwrite, capacity, steps, must_return);
        let (status, traces) = self.call("whyoom._launch.command", "run", arguments)?;
        Ok(Launched { status, traces })
    }

    fn environment(
        &self,
        recording: &Recording,
        trace: &Path,
        folder: &Path,
    ) -> Result<BTreeMap<OsString, OsString>, String> {
        let recording = serde_json::to_string(recording).map_err(|error| error.to_string())?;
        self.call("whyoom._launch.command", "trial_environment", (recording, trace, folder))
    }

    fn make_room(&self, trace: &Path, overwrite: bool) -> Result<PathBuf, String> {
        self.call("whyoom._launch.command", "make_room", (trace, overwrite))
    }

    fn kills_for_memory(&self) -> Result<u64, String> {
        self.call("whyoom._launch.aftermath", "kills_for_memory", ())
    }

    fn edit_engine(&self, function: &str, request: &str) -> Result<String, String> {
        self.call("whyoom._source.edits.engine", function, (request,))
    }

    fn open_in_browser(&self, page: &Path) -> Result<bool, String> {
        self.call("whyoom._launch.command", "open_in_browser", (page,))
    }

    fn doctor(&self) -> Result<String, String> {
        self.call("whyoom._record.doctor", "describe", ())
    }
}

/// Returns the exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> i64 {
    whyoom_cli::main(&Interpreter(py), arguments)
}

#[pyfunction]
fn report(py: Python<'_>, path: PathBuf, format: &str) -> PyResult<String> {
    whyoom_cli::report_as(&Interpreter(py), path, format).map_err(PyValueError::new_err)
}

#[pyfunction]
fn report_run(py: Python<'_>, traces: Vec<PathBuf>, kernel_killed_one: bool) {
    RunReport::new(&Interpreter(py), traces, kernel_killed_one).print();
}

#[pyfunction]
fn report_at_exit(py: Python<'_>, traces: Vec<PathBuf>, reminder: PathBuf) {
    exit::report(RunReport::new(&Interpreter(py), traces, false), reminder);
}

#[pyfunction]
fn watch_interrupts() {
    interrupts::watch();
}

#[pyfunction]
fn await_exit_status(trace: PathBuf) {
    exit::correct_ending_of(trace);
}

/// A line of source as a shared trace has it.
#[pyfunction]
fn without_free_text(line: &str) -> String {
    whyoom_trace::without_free_text(line)
}

#[pyfunction]
fn notebook_page(py: Python<'_>, path: PathBuf) -> PyResult<String> {
    whyoom_cli::page_of(&Interpreter(py), &[path]).map_err(PyValueError::new_err)
}

#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    whyoom_cli::capacity(text).map(|size| size.0).map_err(PyValueError::new_err)
}
