//! Runs a program so that it can change no file and send nothing. docs/sandbox.md is the manual.
//!
//! The kernel keeps the program in, by one of two [`Route`]s. A keeper process stays outside. It
//! answers the system calls that need a decision, and removes everything at the end.

mod copy;
mod folder;
#[cfg_attr(
    all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")),
    path = "linux/mod.rs"
)]
mod platform;

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde::{Deserialize, Serialize};

use crate::folder::Folder;

/// A way of confining the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Namespaces, with a copy-on-write layer over every folder.
    Overlay,
    /// Landlock denies each write outside a scratch copy.
    Landlock,
    /// The program can do all that its user can.
    Unconfined,
}

/// What the program may do.
#[derive(Clone, Default)]
pub struct Rules {
    pub is_unconfined: bool,
    pub allows_network: bool,
    pub allows_gpus: bool,
    /// The program gets SIGTERM after this long, and is killed if it does not end.
    pub time_limit: Option<std::time::Duration>,
    /// Files that the program is to see with other contents, by absolute path.
    pub replaced_files: BTreeMap<PathBuf, Vec<u8>>,
}

#[derive(Clone, Default)]
pub struct Program {
    /// The path of an executable, and then its arguments.
    pub command: Vec<OsString>,
    /// The whole environment.
    pub variables: BTreeMap<OsString, OsString>,
    /// Files for its standard output and standard error. If they are given, its input is empty.
    pub logs: Option<[PathBuf; 2]>,
}

/// What the program did, or tried to do. Paths are those of the real disks.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Effects {
    pub written: BTreeSet<String>,
    pub removed: BTreeSet<String>,
    /// Files that it tried to change, and could not.
    pub denied: BTreeSet<String>,
    /// The addresses and ports that it tried to reach, and could not.
    pub unreachable: BTreeSet<String>,
    /// Requests that would have changed the Hub, such as `POST /api/repos/create`.
    pub refused_by_gateway: BTreeSet<String>,
    /// It was stopped, since its writes were about to fill the disk.
    pub filled_disk: bool,
    /// It ended while processes that it had started were running.
    pub left_processes: bool,
}

/// A program that has ended. Its outbox lasts as long as this does.
pub struct Finished {
    pub route: Route,
    /// The exit status, or the negated number of the signal that killed it.
    pub status: i32,
    /// A signal that asked the caller to end, and that the program got too.
    pub interruption: Option<i32>,
    pub effects: Effects,
    // Fields drop in order: the keeper removes the folder, unless it was killed.
    _keeper: platform::Keeper,
    folder: Folder,
}

impl Finished {
    pub fn outbox(&self) -> PathBuf {
        self.folder.outbox()
    }

    /// In a scratch copy, the program knew its own files by paths that start with this.
    pub fn copy_prefix(&self) -> PathBuf {
        self.folder.view()
    }
}

#[derive(Debug)]
pub enum Error {
    /// No route works here. The text gives the reason for each.
    Unavailable(String),
    Failed(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Error::Failed(error)
    }
}

/// Runs a program in the working folder, by the first route that works.
///
/// `program` is called for each attempt with the outbox, the one folder whose contents the caller
/// can read afterwards. This forks, so the caller must have no other thread that holds a lock.
pub fn run(
    rules: &Rules,
    program: impl Fn(&Path) -> io::Result<Program>,
) -> Result<Finished, Error> {
    platform::run(rules, &program)
}

/// The route that a program would get in the working folder.
pub fn route() -> Result<Route, Error> {
    run(&Rules::default(), |_| Ok(Program::default())).map(|finished| finished.route)
}

impl Program {
    fn variable(&self, name: &str) -> Option<&OsString> {
        self.variables.get(&OsString::from(name)).filter(|value| !value.is_empty())
    }

    fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.insert(name.into(), value.into());
    }

    /// `None` for an empty command, which only tries a route.
    fn to_command(&self) -> io::Result<Option<Command>> {
        let Some((executable, arguments)) = self.command.split_first() else { return Ok(None) };
        let mut command = Command::new(executable);
        command.args(arguments).env_clear().envs(&self.variables);
        if let Some([output, errors]) = &self.logs {
            let open = |path| std::fs::File::options().create(true).append(true).open(path);
            command.stdin(Stdio::null()).stdout(open(output)?).stderr(open(errors)?);
        }
        Ok(Some(command))
    }
}
