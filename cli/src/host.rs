//! What the command needs from the Python that it is installed in.

use std::path::{Path, PathBuf};

use crate::terminal::Result;

pub trait Host {
    /// The path of the Python interpreter.
    fn python(&self) -> Result<PathBuf>;
    /// The folder of whyoom's Python package, which also holds the page and the virtual GPU.
    fn package(&self) -> Result<PathBuf>;
    /// The folder of the `torch` package, if it is installed.
    fn torch_folder(&self) -> Result<Option<PathBuf>>;
    /// Runs `work` in a fork of this process that is no child of it, gets none of its signals, and
    /// keeps only its standard error. Returns false at once on a system that cannot do that.
    fn run_detached(&self, work: &dyn Fn()) -> bool;
    /// Calls a function of `whyoom._source.edits.engine`, which takes and returns JSON.
    fn edit_engine(&self, function: &str, request: &str) -> Result<String>;
    /// Returns whether a browser was found.
    fn open_in_browser(&self, page: &Path) -> Result<bool>;
    /// The lines of `whyoom doctor` that say whether and how recording works in this Python.
    fn doctor(&self) -> Result<String>;
}
