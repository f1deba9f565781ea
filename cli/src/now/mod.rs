//! `whyoom now PID`: `whyoom.now()` in a process that was started without whyoom.
//!
//! The process is made to run a few lines, which start a thread for `_launch/boot/attach.py`. Both
//! sides share a folder. Whoever is first to take the file `request` from it decides whether the
//! process is looked into, so lines that run only after whyoom has given up do nothing.

mod gdb;
mod interruption;
mod process;

use std::{
    cell::Cell,
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use whyoom_report::Format;

use self::{gdb::Lines, interruption::Interruption, process::Process};
use crate::{
    answers::report_on_recording,
    files,
    host::Host,
    recorded_command,
    terminal::{Result, say},
    trace_names,
};

/// How long the process has to take the request, and then to answer it.
const WAIT_TO_TAKE: Duration = Duration::from_secs(15);
const WAIT_TO_ANSWER: Duration = Duration::from_secs(90);
/// A process that was busy when it was asked may go idle before it runs the lines.
const WAIT_BEFORE_WAKING: Duration = Duration::from_secs(1);

pub fn now(host: &dyn Host, id: u32, output: Option<PathBuf>, format: Format) -> Result<i64> {
    let failed = |problem| format!("cannot look into process {id}: {problem}");
    let process = Process::find(id).map_err(failed)?;
    let wanted = output.clone().unwrap_or("now.whyoom".into());
    files::refuse_other_kind(&wanted, "whyoom", &[])?;
    files::check_writable(&wanted)?;
    let trace = Visit::new(host, process)?.trace(host).map_err(failed)?;
    let claim = || trace_names::claim(&wanted).map_err(|error| files::io_problem(&wanted, &error));
    let output = output.map_or_else(claim, Ok)?;
    files::write(&output, &trace, &[])?;
    report_on_recording(host, std::slice::from_ref(&output), format)?.print()?;
    let name = output.display().to_string();
    let name = recorded_command::quoted(std::slice::from_ref(&name)).unwrap_or(name);
    say(&format!(
        "wrote {name}. See it with `whyoom view {name}`. The process goes on. A statement that frees memory has to run in it: in a notebook's cell, or as an edit to the script."
    ));
    Ok(0)
}

struct Visit {
    process: Process,
    folder: PathBuf,
    package: PathBuf,
    lines: Lines,
    interruption: Interruption,
    /// `sys.remote_exec` has named the script to the process, which may not have opened it yet.
    script_is_awaited: Cell<bool>,
}

impl Visit {
    fn new(host: &dyn Host, process: Process) -> Result<Self> {
        let (package, folder) = (host.package()?, files::temporary_folder()?);
        // JSON's strings are Python's too.
        let literal = |path: &Path| serde_json::Value::from(path.to_string_lossy()).to_string();
        let (script, shared) = (literal(&package.join("_launch/boot/attach.py")), literal(&folder));
        let load = format!(
            "with open({script}, 'rb') as file: exec(compile(file.read(), {script}, 'exec'))"
        );
        // They may run among the program's globals, so they use and set no name.
        let (exec, names) = (
            "__import__('builtins').exec",
            format!("{{'__file__': {script}, 'FOLDER': {shared}}}"),
        );
        let arguments = format!("({}, {names})", serde_json::Value::from(load));
        let lines = Lines {
            for_main_thread: format!(
                "try: __import__('_thread').start_new_thread({exec}, {arguments})\nexcept RuntimeError: pass\n"
            ),
            for_own_thread: format!("{exec}{arguments}\n"),
        };
        let (interruption, script_is_awaited) = (Interruption::defer()?, Cell::default());
        let visit = Visit { process, folder, package, lines, interruption, script_is_awaited };
        files::write(&visit.folder.join("request"), b"", &[])?;
        files::write(&visit.folder.join("start.py"), visit.lines.for_main_thread.as_bytes(), &[])?;
        Ok(visit)
    }

    fn has(&self, file: &str) -> bool {
        self.folder.join(file).exists()
    }

    fn wait_until(&self, longest: Duration, is_so: impl Fn() -> bool) -> Result<bool> {
        let start = Instant::now();
        while !is_so() && start.elapsed() < longest {
            self.process.check_alive()?;
            self.interruption.check()?;
            thread::sleep(Duration::from_millis(10));
        }
        Ok(is_so())
    }

    fn trace(&self, host: &dyn Host) -> Result<Vec<u8>> {
        [&self.folder, &self.package]
            .into_iter()
            .try_for_each(|path| self.process.check_sees(path))?;
        let is_taken = || !self.has("request");
        self.script_is_awaited.set(self.ask_by_remote_exec(host)?);
        if !self.script_is_awaited.get() {
            gdb::run(&self.process, &self.lines, &self.package, &self.folder)?;
        }
        let (start, mut has_woken) = (Instant::now(), false);
        while !self.wait_until(WAIT_BEFORE_WAKING, is_taken)? && start.elapsed() < WAIT_TO_TAKE {
            if !has_woken && gdb::is_installed() && self.process.idle_in().is_some() {
                gdb::run(&self.process, &self.lines, &self.package, &self.folder)?;
                has_woken = true;
            }
        }
        if fs::remove_file(self.folder.join("request")).is_ok() {
            return Err(format!(
                "it did not answer in {} seconds, as when it is stuck in one long call. Nothing in it was changed",
                WAIT_TO_TAKE.as_secs()
            ));
        }
        self.script_is_awaited.set(self.script_is_awaited.get() && has_woken);
        if !self.wait_until(WAIT_TO_ANSWER, || self.has("answer"))? {
            return Err(format!(
                "it began to answer, and had not finished after {} seconds",
                WAIT_TO_ANSWER.as_secs()
            ));
        }
        let notes = fs::read_to_string(self.folder.join("notes")).unwrap_or_default();
        notes.lines().for_each(say);
        match files::read(&self.folder.join("answer"), 1 << 12)? {
            problem if problem.is_empty() => {
                files::read(&self.folder.join("now.whyoom"), whyoom_trace::limits::FILE_BYTES)
            }
            problem => Err(String::from_utf8_lossy(&problem).into()),
        }
    }

    /// Returns false if it takes gdb instead. Only the same version of Python can call `sys.remote_exec`.
    fn ask_by_remote_exec(&self, host: &dyn Host) -> Result<bool> {
        let Some(python) = self.process.interpreter(host)? else { return Ok(false) };
        let mut command = Command::new(&python);
        command.args(["-I", "-S"]).arg(self.package.join("_launch/boot/remote_exec.py"));
        command.arg(self.process.id.to_string()).arg(&self.folder);
        // Ctrl-C must not end it between asking and saying so.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let start = Instant::now();
        while start.elapsed() < WAIT_TO_TAKE {
            let Some(output) = command.output().ok().filter(|it| it.status.success()) else {
                return Ok(false);
            };
            match String::from_utf8_lossy(&output.stdout).trim() {
                "" => return Ok(true),
                "waiting" if !gdb::is_installed() => self.interruption.check()?,
                "missing" | "waiting" => return Ok(false),
                error if error.starts_with("PermissionError") => {
                    return Err(process::not_permitted());
                }
                error => {
                    return Err(format!("Python refuses, with {error}. Nothing in it was changed"));
                }
            }
        }
        Err("it is waiting for input, a lock or a signal, and only gdb can reach it there: install that. Nothing in it was changed".into())
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.folder.join("request"));
        // The process would complain if the script were gone, and it may still be writing its answer.
        if self.script_is_awaited.get() {
            let _ = fs::write(self.folder.join("start.py"), "");
        } else if !self.has("taken") {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}
