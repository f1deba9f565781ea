//! Lets Python call the `whyoom` command, and the command call Python.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use pyo3::{call::PyCallArgs, conversion::FromPyObjectOwned, exceptions::PyValueError, prelude::*};
use whyoom_cli::{Host, Launch, Launched};

use crate::record::host::kills_for_memory;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(report, module)?)?;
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

    fn launch(
        &self,
        Launch { program, output, overwrite, capacity }: Launch,
    ) -> Result<Launched, String> {
        let kills = kills_for_memory();
        let (status, traces) =
            self.call("whyoom._launch", "run", (program, output, overwrite, capacity))?;
        Ok(Launched { status, traces, kernel_killed_one: kills_for_memory() > kills })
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
fn main(py: Python<'_>, arguments: Vec<OsString>) -> i32 {
    whyoom_cli::main(&Interpreter(py), arguments)
}

#[pyfunction]
fn report(path: PathBuf, format: &str) -> PyResult<String> {
    whyoom_cli::report_as(path, format).map_err(PyValueError::new_err)
}

#[pyfunction]
fn notebook_page(py: Python<'_>, path: PathBuf) -> PyResult<String> {
    whyoom_cli::page_of(&Interpreter(py), &[path]).map_err(PyValueError::new_err)
}

#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    whyoom_cli::capacity(text).map(|size| size.0).map_err(PyValueError::new_err)
}
