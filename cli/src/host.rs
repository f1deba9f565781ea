//! What the command needs from the Python that it is installed in.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::terminal::Result;

/// A real run, with no sandbox.
pub struct Launch {
    /// It starts with the path of an executable.
    pub command: Vec<OsString>,
    pub output: PathBuf,
    pub overwrite: bool,
    pub capacity: Option<u64>,
    pub steps: Option<u64>,
    /// Otherwise this process may become the command.
    pub must_return: bool,
}

pub struct Launched {
    /// Negative for a signal.
    pub status: i64,
    pub traces: Vec<PathBuf>,
}

/// How to record a run in the sandbox. It is sent to Python as JSON.
#[derive(Clone, Default, serde::Serialize)]
pub struct Recording {
    pub capacity: Option<u64>,
    pub steps: Option<u64>,
    /// The program is ended once its steps repeat.
    pub settles: bool,
    /// The virtual GPU's settings, as environment variables. With none, the real GPUs are used.
    pub virtual_gpu: Option<BTreeMap<String, String>>,
    /// The program is seeded, and its losses and weights are listed.
    pub observes: bool,
}

pub trait Host {
    /// The folder of the files that ship with whyoom.
    fn package(&self) -> Result<PathBuf>;
    fn has_torch(&self) -> Result<bool>;
    fn why_not_rehearse(&self) -> Result<Option<String>>;
    fn python(&self) -> Result<PathBuf>;
    /// Runs a command under the recorder. If this process becomes the command, then
    /// [`crate::RunReport`] is used at its end.
    fn launch(&self, launch: Launch) -> Result<Launched>;
    /// The environment in which a command records to `trace`, and keeps its other files in `folder`.
    fn environment(
        &self,
        recording: &Recording,
        trace: &Path,
        folder: &Path,
    ) -> Result<BTreeMap<OsString, OsString>>;
    /// With `overwrite`, removes the traces of an earlier job of that name. Otherwise, returns a
    /// name like it that no job has.
    fn make_room(&self, trace: &Path, overwrite: bool) -> Result<PathBuf>;
    /// By the kernel, since the machine started.
    fn kills_for_memory(&self) -> Result<u64>;
    /// Calls a function of `whyoom._source.edits.engine`, which takes and returns JSON.
    fn edit_engine(&self, function: &str, request: &str) -> Result<String>;
    /// Returns whether a browser was found.
    fn open_in_browser(&self, page: &Path) -> Result<bool>;
    /// Whether and how recording works here.
    fn doctor(&self) -> Result<String>;
}
