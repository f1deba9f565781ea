//! The temporary folder through which the processes of one launch tell each other of their traces.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use crate::trace_names;

/// Lists the traces that nobody has reported on yet, with one JSON value on each line. A process
/// takes the list by renaming it, to this name followed by its id.
const LIST: &str = "traces";
/// An empty file. Whoever finds it missing at the end says that no process has recorded.
const MARKER: &str = "records";

pub struct SharedFolder<'a>(pub &'a Path);

impl SharedFolder<'_> {
    /// Returns true to only one of all the processes that claim `name`.
    pub(super) fn claim(&self, name: &OsStr) -> io::Result<bool> {
        // A rank on another machine does not find the launcher's folder, and makes its own.
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(self.0)?;
        trace_names::create(&self.0.join(name))
    }

    /// Says that this process is recording to `trace`.
    pub fn add_trace(&self, trace: &Path) -> io::Result<()> {
        self.claim(MARKER.as_ref())?;
        let line = serde_json::to_string(trace.as_os_str())? + "\n";
        File::options()
            .append(true)
            .create(true)
            .open(self.0.join(LIST))?
            .write_all(line.as_bytes())
    }

    /// Whether the user has yet to be told that no process recorded. It is true at most once.
    pub(super) fn take_nothing_was_recorded(&self) -> bool {
        self.claim(MARKER.as_ref()).unwrap_or(false)
    }

    /// The traces that no process has taken.
    pub(super) fn traces(&self) -> Vec<PathBuf> {
        read_list(&self.0.join(LIST))
    }

    /// Takes the listed traces, so that no other process reports on them too.
    pub(super) fn take_traces(&self) -> Vec<PathBuf> {
        let taken = self.taken_list();
        fs::rename(self.0.join(LIST), &taken).map(|()| read_list(&taken)).unwrap_or_default()
    }

    /// Where this process keeps the list that it has taken, until it has printed the report.
    pub(super) fn taken_list(&self) -> PathBuf {
        self.0.join(format!("{LIST}-{}", std::process::id()))
    }

    /// The listed traces, and those taken by a process that died before it could report.
    pub(super) fn unreported_traces(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.0).into_iter().flatten().flatten();
        let lists = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(LIST));
        lists.flat_map(|list| read_list(&list.path())).collect()
    }
}

/// Leaves out repeats, and traces that have been removed since, as a DataLoader worker's are.
fn read_list(list: &Path) -> Vec<PathBuf> {
    let text = fs::read_to_string(list).unwrap_or_default();
    let listed = text.lines().filter_map(|line| serde_json::from_str::<OsString>(line).ok());
    let mut traces: Vec<_> = listed.map(PathBuf::from).filter(|trace| trace.is_file()).collect();
    traces.sort();
    traces.dedup();
    traces
}
