//! Starts a command so that each Python under it records.
//!
//! The command's environment holds a [`Request`], and puts a start-up hook on Python's path. In each
//! Python, that hook waits for `import torch` and then starts the recorder.

mod folder;
mod reporting;
mod request;
mod virtual_gpu;

use std::{
    ffi::OsString,
    io,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

pub use self::{
    reporting::{kills_for_memory, report_at_exit},
    request::{Recording, Request},
    virtual_gpu::VirtualGpu,
};
use crate::{
    files, follow::warning::Lookout, host::Host, rank, run_report, terminal::Result, trace_names,
};

/// A real run, with no sandbox.
pub struct Launch {
    /// The path of an executable, and then its arguments.
    pub command: Vec<OsString>,
    /// The name of the trace. The processes of a job add their ranks to it.
    pub output: PathBuf,
    /// Whether to replace the traces of an earlier run of that name, or to choose a new name.
    pub overwrite: bool,
    pub recording: Recording,
    /// Whether the caller has more to do afterwards, so that this process must outlive the command.
    pub must_return: bool,
}

pub struct Launched {
    /// The command's exit status, or the negated number of the signal that killed it.
    pub status: i64,
    pub traces: Vec<PathBuf>,
}

impl Launch {
    /// Where it can, this replaces the process with the command and never returns. Only then does
    /// every signal arrive exactly once: a parent that passed signals on could not tell which of
    /// them the command had also received directly. [`reporting`] then prints the report.
    pub fn run(self, host: &dyn Host) -> Result<Launched> {
        let output = reserve_trace(&self.output, self.overwrite).map_err(|error| {
            format!("the trace cannot be written: {}", files::io_problem(&self.output, &error))
        })?;
        let request = Request::new(&output, &files::temporary_folder()?, self.recording);
        let not_started = |error| {
            let executable = Path::new(&self.command[0]);
            format!("the command cannot be started: {}", files::io_problem(executable, &error))
        };
        if !self.must_return {
            let request = request.clone().for_this_process();
            let mut command = command(host, &self.command, &request)?;
            if host.run_detached(&|| reporting::watch(host, &request)) {
                let error = replace_this_process(&mut command);
                // The error says why nothing was recorded, so the watcher need not.
                request.folder().take_nothing_was_recorded();
                return Err(not_started(error));
            }
        }
        let saw_ctrl_c = Arc::default();
        let status = wait_for(&mut command(host, &self.command, &request)?, &request, &saw_ctrl_c);
        let traces = request.folder().take_traces();
        request.clean_up();
        let status = status_number(status.map_err(not_started)?);
        run_report::note_status_seen(&traces, status, saw_ctrl_c.load(Ordering::SeqCst));
        Ok(Launched { status, traces })
    }
}

/// Returns the job's name. It creates this process's trace, so that a bad path fails now and not
/// after an hour of training.
fn reserve_trace(wanted: &Path, overwrite: bool) -> io::Result<PathBuf> {
    let (wanted, rank) = (std::path::absolute(wanted)?, rank::of_this_process());
    if !overwrite {
        return trace_names::claim_for_job(&wanted, rank);
    }
    trace_names::remove_earlier_run(&wanted, rank)?;
    let own = trace_names::of_rank(&wanted, rank);
    // Someone who watches it must not take the earlier run for this one.
    let is_earlier = !trace_names::is_being_written(&own);
    std::fs::File::options().write(true).create(true).truncate(is_earlier).open(own)?;
    Ok(wanted)
}

fn command(host: &dyn Host, words: &[OsString], request: &Request) -> Result<Command> {
    // Python ignores SIGXFSZ, and the command would inherit that. A signal with a handler gets its
    // default action back at `exec`. `Command` itself sees to SIGPIPE, which Python ignores too.
    #[cfg(unix)]
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env_clear().envs(request.environment(host)?);
    Ok(command)
}

/// Returns only if it fails.
#[cfg(unix)]
fn replace_this_process(command: &mut Command) -> io::Error {
    std::os::unix::process::CommandExt::exec(command)
}

#[cfg(not(unix))]
fn replace_this_process(_: &mut Command) -> io::Error {
    io::ErrorKind::Unsupported.into()
}

/// The terminal sends Ctrl-C to the command too. whyoom outlives it, in order to print the report.
fn wait_for(
    command: &mut Command,
    request: &Request,
    saw_ctrl_c: &Arc<AtomicBool>,
) -> io::Result<ExitStatus> {
    signal_hook::flag::register(signal_hook::consts::SIGINT, saw_ctrl_c.clone())?;
    let has_ended = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register_conditional_default(
        signal_hook::consts::SIGINT,
        has_ended.clone(),
    )?;
    let mut lookout = Lookout::new(request.recording.capacity);
    let status = command.spawn().and_then(|mut child| {
        loop {
            if let Some(status) = child.try_wait()? {
                break Ok(status);
            }
            lookout.look(|| request.folder().traces());
            std::thread::sleep(reporting::POLL_EVERY);
        }
    });
    has_ended.store(true, Ordering::SeqCst);
    status
}

fn status_number(status: ExitStatus) -> i64 {
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        return -i64::from(signal);
    }
    // On Windows a status has 32 bits, such as 0xC000013A for Ctrl-C, and must not look negative.
    status.code().map_or(1, |code| code.cast_unsigned().into())
}
