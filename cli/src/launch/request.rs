//! What the command asks of each Python under it, and the environment that carries the request.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use whyoom_remedies::With;

use super::folder::SharedFolder;
use crate::{host::Host, rank, terminal::Result, trace_names};

// The start-up hook, `whyoom/_launch/boot/sitecustomize.py`, reads these variables.

/// Holds the request. The hook hands it to [`Request::parse`] unread.
const REQUEST: &str = "WHYOOM_RUN";
/// Is set if the hook has work to do before `import torch`. Otherwise it loads nothing until then.
const SET_UP_EARLY: &str = "WHYOOM_TRIAL";
/// The hook stores the id of the outermost Python here, so a new launch must start without it.
const OUTERMOST_PYTHON: &str = "WHYOOM_PYTHON";
/// The hook's folder. If a script replaces `PYTHONPATH`, `whyoom.pth` still finds the hook by this.
const HOOK_FOLDER: &str = "WHYOOM_BOOT";

/// How each process is to record.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Recording {
    /// The size of the device, in bytes, that the report's verdicts are to assume.
    pub capacity: Option<u64>,
    /// End the program after this many steps.
    pub steps: Option<u64>,
    /// End the program once its steps repeat and its peak has stopped rising.
    pub ends_when_settled: bool,
    /// Seed the program, and list its losses and weights for `whyoom fix --verify`.
    pub lists_results: bool,
    /// Seed the program, and survey its flags and its work for `whyoom solve`.
    pub surveys: bool,
    /// Run under `backend:cudaMallocAsync`, as a recorded run did.
    pub uses_pool: bool,
    /// From `--with`. Of two with the same id, the later one counts.
    pub remedies: Vec<With>,
}

/// Paths are kept as `OsString`, because serde refuses a `PathBuf` that is not UTF-8.
#[derive(Clone, Serialize, Deserialize)]
pub struct Request {
    output: OsString,
    folder: OsString,
    pub recording: Recording,
    /// In a rehearsal: the part of `LD_PRELOAD` that loads the virtual GPU.
    pub preload: Option<OsString>,
    /// All that the program writes will be discarded.
    pub is_sandboxed: bool,
    /// Is set if whyoom's own process became the command, and so is not there to print the report.
    pub(super) command: Option<CommandProcess>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CommandProcess {
    pub id: u32,
    /// Where the report belongs. See [`stderr_identity`].
    pub stderr: Option<(u64, u64)>,
}

/// The device and inode of this process's standard error.
pub fn stderr_identity() -> Option<(u64, u64)> {
    #[cfg(unix)]
    return same_file::Handle::stderr().ok().map(|stderr| (stderr.dev(), stderr.ino()));
    #[cfg(not(unix))]
    None
}

/// PyTorch reads only the first of these variables that is set, and a later setting in it wins.
fn add_allocator_settings(variables: &mut BTreeMap<OsString, OsString>, settings: &str) {
    let names = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"].map(OsString::from);
    let users = names.iter().find_map(|name| variables.get(name).filter(|it| !it.is_empty()));
    let mut all = users.cloned().unwrap_or_default();
    all.extend([if all.is_empty() { "" } else { "," }, settings].map(OsString::from));
    variables.insert(names[0].clone(), all);
}

impl Request {
    /// `output` is the absolute name of the job's trace. `folder` is temporary, and the launch's own.
    pub(crate) fn new(output: &Path, folder: &Path, recording: Recording) -> Self {
        let (output, folder) = (output.into(), folder.into());
        Request { output, folder, recording, preload: None, is_sandboxed: false, command: None }
    }

    /// For a command that is about to replace this process.
    pub(super) fn for_this_process(self) -> Self {
        let command = CommandProcess { id: std::process::id(), stderr: stderr_identity() };
        Request { command: Some(command), ..self }
    }

    pub fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|error| format!("{REQUEST} is not valid ({error})"))
    }

    /// This process's environment, with what makes each Python under it follow the request.
    pub(crate) fn environment(&self, host: &dyn Host) -> Result<BTreeMap<OsString, OsString>> {
        let hook = host.package()?.join("_launch").join("boot").into_os_string();
        let mut python_path = hook.clone();
        if let Some(users) = env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty()) {
            python_path.extend([if cfg!(windows) { ";" } else { ":" }.into(), users]);
        }
        let json = serde_json::to_string(self).map_err(|error| error.to_string())?;
        let mut variables: BTreeMap<_, _> = env::vars_os()
            .filter(|(name, _)| name != OUTERMOST_PYTHON && name != SET_UP_EARLY)
            .collect();
        variables.insert(REQUEST.into(), json.into());
        variables.insert(HOOK_FOLDER.into(), hook);
        variables.insert("PYTHONPATH".into(), python_path);
        let Recording { lists_results, remedies, .. } = &self.recording;
        if self.recording.uses_pool {
            add_allocator_settings(&mut variables, "backend:cudaMallocAsync");
        }
        for settings in remedies.iter().filter(|it| it.id() == "allocator").map(With::value) {
            add_allocator_settings(&mut variables, settings);
        }
        if self.preload.is_some() || *lists_results || !remedies.is_empty() {
            variables.insert(SET_UP_EARLY.into(), "1".into());
        }
        Ok(variables)
    }

    pub fn folder(&self) -> SharedFolder<'_> {
        SharedFolder(Path::new(&self.folder))
    }

    pub(super) fn output(&self) -> &Path {
        Path::new(&self.output)
    }

    /// The file that this process is to record to.
    ///
    /// A rank's child processes inherit its rank, so the rank's name goes to the first process that
    /// asks, and never to one that `multiprocessing` has spawned. The others are named by their ids.
    pub fn choose_trace(&self, is_spawned: bool) -> io::Result<PathBuf> {
        let wanted = trace_names::of_rank(self.output(), rank::of_this_process());
        match !is_spawned && self.folder().claim(wanted.file_name().unwrap_or_default())? {
            true => Ok(wanted),
            false => trace_names::claim_for_process(self.output()),
        }
    }

    /// Removes the shared folder, and the reserved trace if nothing recorded to it.
    pub(super) fn clean_up(&self) {
        let _ = fs::remove_dir_all(&self.folder);
        self.remove_unused_trace();
    }

    pub(super) fn remove_unused_trace(&self) {
        let trace = trace_names::of_rank(self.output(), rank::of_this_process());
        let is_empty = fs::metadata(&trace).is_ok_and(|file| file.is_file() && file.len() == 0);
        if is_empty && !trace_names::is_being_written(&trace) {
            let _ = fs::remove_file(trace);
        }
    }
}
