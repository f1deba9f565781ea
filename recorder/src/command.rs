//! Lets Python call the `whyoom` command, and the command call Python.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use pyo3::{call::PyCallArgs, conversion::FromPyObjectOwned, exceptions::PyValueError, prelude::*};
use whyoom_cli::{Host, Launch, Launched, Waiting};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(report, module)?)?;
    module.add_function(wrap_pyfunction!(report_run, module)?)?;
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
        self.call("whyoom._launch", "has_torch", ())
    }

    fn why_not_rehearse(&self) -> Result<Option<String>, String> {
        self.call("whyoom._virtual.launch", "obstacle", ())
    }

    fn python(&self) -> Result<PathBuf, String> {
        let path = self.0.import("sys").and_then(|sys| sys.getattr("executable")?.extract());
        path.map_err(|error| error.to_string())
    }

    fn launch(&self, launch: Launch) -> Result<Launched, String> {
        let Launch { command, output, overwrite, capacity, steps, waiting, rehearsal } = launch;
        let must_return = !matches!(waiting, Waiting::No);
        let log = if let Waiting::WithLog(path) = waiting { Some(path) } else { None };
        let rehearsal = rehearsal.map(|it| (it.settles, it.variables));
        let arguments = (command, output, overwrite, capacity, steps, must_return, log, rehearsal);
        let (status, traces) = self.call("whyoom._launch", "run", arguments)?;
        Ok(Launched { status, traces })
    }

    fn fix(&self, request: &str) -> Result<i64, String> {
        self.call("whyoom._fix.command", "main", (request,))
    }

    fn open_in_browser(&self, page: &Path) -> Result<bool, String> {
        self.call("whyoom._launch", "open_in_browser", (page,))
    }

    fn doctor(&self) -> Result<String, String> {
        self.call("whyoom._doctor", "describe", ())
    }
}

/// Returns the exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> i64 {
    whyoom_cli::main(&Interpreter(py), arguments)
}

#[pyfunction]
fn report(path: PathBuf, format: &str) -> PyResult<String> {
    whyoom_cli::report_as(path, format).map_err(PyValueError::new_err)
}

#[pyfunction]
fn report_run(traces: Vec<PathBuf>, kernel_killed_one: bool) {
    whyoom_cli::report_run(traces, kernel_killed_one);
}

#[pyfunction]
fn notebook_page(py: Python<'_>, path: PathBuf) -> PyResult<String> {
    whyoom_cli::page_of(&Interpreter(py), &[path]).map_err(PyValueError::new_err)
}

#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    whyoom_cli::capacity(text).map(|size| size.0).map_err(PyValueError::new_err)
}
