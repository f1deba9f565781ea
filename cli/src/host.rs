//! What the command needs from the Python that it is installed in.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::terminal::Result;

pub struct Launch {
    pub program: Vec<OsString>,
    pub output: PathBuf,
    pub overwrite: bool,
    pub capacity: Option<u64>,
}

pub struct Launched {
    /// Negative for a signal.
    pub status: i32,
    pub traces: Vec<PathBuf>,
    /// Meanwhile, the kernel killed some process for its memory.
    pub kernel_killed_one: bool,
}

pub trait Host {
    /// The folder of the files that ship with whyoom.
    fn package(&self) -> Result<PathBuf>;
    fn has_torch(&self) -> Result<bool>;
    /// Runs a program under the recorder, and waits for it.
    fn launch(&self, launch: Launch) -> Result<Launched>;
    /// Returns whether a browser was found.
    fn open_in_browser(&self, page: &Path) -> Result<bool>;
    /// Whether and how recording works here.
    fn doctor(&self) -> Result<String>;
}
