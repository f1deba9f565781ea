//! What Linux says about the process to look into. On other systems, only Python's own checks apply.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use crate::{host::Host, terminal::Result};

const IS_LINUX: bool = cfg!(target_os = "linux");
/// A thread that has waited in one system call for this long is in the middle of nothing.
const IDLE_FOR: Duration = Duration::from_millis(30);

pub struct Process {
    pub id: u32,
}

impl Process {
    /// It says what is wrong with a process that cannot be asked, without having touched it.
    pub fn find(id: u32) -> Result<Self> {
        let process = Process { id };
        if !IS_LINUX {
            return Ok(process);
        }
        let status = process.read("status").ok_or("there is no such process. `nvidia-smi` lists those on the GPU; in a container, use `ps`")?;
        let own = fs::read_to_string("/proc/self/status").unwrap_or_default();
        if let Some(whole) = field(&status, "Tgid").filter(|&whole| whole != id.to_string()) {
            return Err(format!("it is a thread of process {whole}; give that id"));
        }
        if field(&status, "Uid") != field(&own, "Uid") {
            return Err("it belongs to another user; run whyoom as that user".into());
        }
        process.check_alive()?;
        if let Some(tracer) = field(&status, "TracerPid").filter(|&tracer| tracer != "0") {
            return Err(format!("a debugger, process {tracer}, is attached to it"));
        }
        if field(&status, "State") == Some("T") {
            return Err("it is stopped, as by Ctrl-Z; let it go on with `bg` or `fg` first".into());
        }
        if !process.read("maps").ok_or_else(not_permitted)?.contains("libtorch_python") {
            return Err("it is no Python that has imported torch. If it is a launcher, give the id of one of its children".into());
        }
        Ok(process)
    }

    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.id).into()
    }

    fn read(&self, name: &str) -> Option<String> {
        fs::read(self.path(name)).ok().map(|bytes| String::from_utf8_lossy(&bytes).into())
    }

    pub fn check_alive(&self) -> Result<()> {
        match field(&self.read("status").unwrap_or_default(), "State") {
            None | Some("Z" | "X") if IS_LINUX => Err("it has ended".into()),
            _ => Ok(()),
        }
    }

    /// `signal` is a name, such as `SIGTERM`.
    #[cfg(target_os = "linux")]
    pub fn send(&self, signal: &str) {
        use nix::{sys::signal::kill, unistd::Pid};
        let _ = kill(Pid::from_raw(self.id as i32), signal.parse().ok());
    }

    #[cfg(not(target_os = "linux"))]
    pub fn send(&self, _: &str) {}

    /// Fails unless `path` is the same file to the process.
    pub fn check_sees(&self, path: &Path) -> Result<()> {
        let its = self.path("root").join(path.strip_prefix("/").unwrap_or(path));
        match !IS_LINUX || same_file::is_same_file(path, its).unwrap_or(false) {
            true => Ok(()),
            false => Err(format!(
                "it cannot see {}, as from a container; run whyoom in there",
                path.display()
            )),
        }
    }

    /// Its Python. `None` for another program that has one inside.
    pub fn interpreter(&self, host: &dyn Host) -> Result<Option<PathBuf>> {
        if !IS_LINUX {
            return host.python().map(Some);
        }
        let is_python = |path: &PathBuf| {
            path.file_name().is_some_and(|it| it.to_string_lossy().starts_with("python"))
        };
        Ok(fs::read_link(self.path("exe")).ok().filter(is_python))
    }

    /// The system call that its main thread is in, with the arguments and the place.
    pub fn system_call(&self) -> Option<String> {
        self.read("syscall").filter(|call| call.starts_with(|first: char| first.is_ascii_digit()))
    }

    /// The same, if it stays there for a while.
    pub fn idle_in(&self) -> Option<String> {
        let sleeps =
            || self.read("status").is_some_and(|status| field(&status, "State") == Some("S"));
        let call = self.system_call().filter(|_| sleeps())?;
        thread::sleep(IDLE_FOR);
        self.system_call().filter(|again| *again == call && sleeps())
    }
}

/// The first word after `name:`.
fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next())
}

pub fn not_permitted() -> String {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let cause = match scope.trim() {
        scope @ ("1" | "2" | "3") => {
            format!("`kernel.yama.ptrace_scope` is {scope}, and an administrator can set it to 0")
        }
        _ => "In Docker, that takes `--cap-add SYS_PTRACE`".into(),
    };
    format!(
        "the system does not permit attaching to it. {cause}. Nothing in it was changed. `whyoom.now()` inside the program needs no permission"
    )
}
