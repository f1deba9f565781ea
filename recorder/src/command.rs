//! Lets Python call the `whyoom` command, and the parts of it that the Python API uses.

use std::{ffi::OsString, path::PathBuf};

use pyo3::{exceptions::PyValueError, prelude::*};

use crate::interpreter::Interpreter;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(report, module)?)?;
    module.add_function(wrap_pyfunction!(without_free_text, module)?)?;
    module.add_function(wrap_pyfunction!(notebook_page, module)?)?;
    module.add_function(wrap_pyfunction!(parse_size, module)?)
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

/// Blanks a source line's strings and comments, as sharing does.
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
