//! What the command needs from the Python that it is installed in.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::terminal::Result;

pub struct Launch {
    /// It starts with the path of an executable.
    pub command: Vec<OsString>,
    pub output: PathBuf,
    pub overwrite: bool,
    pub capacity: Option<u64>,
    pub steps: Option<u64>,
    pub waiting: Waiting,
    pub rehearsal: Option<Rehearsal>,
}

pub enum Waiting {
    No,
    Yes,
    /// The command's output goes to this file.
    WithLog(PathBuf),
}

pub struct Rehearsal {
    /// It ends once its steps repeat.
    pub settles: bool,
    /// The virtual GPU's settings.
    pub variables: Vec<(String, String)>,
}

pub struct Launched {
    /// Negative for a signal.
    pub status: i64,
    pub traces: Vec<PathBuf>,
}

pub trait Host {
    /// The folder of the files that ship with whyoom.
    fn package(&self) -> Result<PathBuf>;
    fn has_torch(&self) -> Result<bool>;
    fn why_not_rehearse(&self) -> Result<Option<String>>;
    fn python(&self) -> Result<PathBuf>;
    /// Runs a command under the recorder. Unless it is to wait, this process may become the
    /// command, and [`crate::report_run`] is then called at its end.
    fn launch(&self, launch: Launch) -> Result<Launched>;
    /// `request` is the JSON that `whyoom._fix.command` takes. Returns the exit status.
    fn fix(&self, request: &str) -> Result<i64>;
    /// Returns whether a browser was found.
    fn open_in_browser(&self, page: &Path) -> Result<bool>;
    /// Whether and how recording works here.
    fn doctor(&self) -> Result<String>;
}
