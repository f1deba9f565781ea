//! Answers the command's questions about the Python that it runs in.

use std::path::{Path, PathBuf};

use pyo3::{call::PyCallArgs, conversion::FromPyObjectOwned, prelude::*};
use whyoom_cli::Host;

use crate::sys::process;

pub struct Interpreter<'py>(pub Python<'py>);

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

    fn path(&self, module: &str, attribute: &str) -> Result<PathBuf, String> {
        let path = self.0.import(module).and_then(|module| module.getattr(attribute)?.extract());
        path.map_err(|error| error.to_string())
    }
}

impl Host for Interpreter<'_> {
    fn python(&self) -> Result<PathBuf, String> {
        self.path("sys", "executable")
    }

    fn package(&self) -> Result<PathBuf, String> {
        self.path("whyoom", "__file__").map(|file| file.with_file_name(""))
    }

    fn torch_folder(&self) -> Result<Option<PathBuf>, String> {
        self.call("whyoom._launch.host", "torch_folder", ())
    }

    fn run_detached(&self, work: &dyn Fn()) -> bool {
        process::run_detached(self.0, work)
    }

    fn edit_engine(&self, function: &str, request: &str) -> Result<String, String> {
        self.call("whyoom._source.edits.engine", function, (request,))
    }

    fn open_in_browser(&self, page: &Path) -> Result<bool, String> {
        self.call("whyoom._launch.host", "open_in_browser", (page,))
    }

    fn doctor(&self) -> Result<String, String> {
        self.call("whyoom._launch.doctor", "describe", ())
    }
}
