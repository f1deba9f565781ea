//! Has a Python without `sys.remote_exec` run some lines, through gdb.
//!
//! gdb stops the process anywhere, even inside `malloc`. So it calls only what is safe there:
//!
//! | The main thread is | gdb calls | The lines run |
//! |---|---|---|
//! | Busy | `Py_AddPendingCall` | On that thread, between two bytecodes |
//! | Idle in a system call, where it holds none of libc's locks | `dlopen`, and then whyoom's `whyoom_run_python` | On a new thread |
//!
//! Neither waits for the GIL, and gdb leaves at once.

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use super::process::{self, Process};
use crate::{
    files,
    terminal::{Result, say},
};

const ENTRY: &str = "whyoom_run_python";
/// gdb prints this after each command.
const DONE: &str = "whyoom is done";
const SETTINGS: [&str; 8] = [
    "set prompt",
    "set confirm off",
    "set language c",
    "set debuginfod enabled off",
    "set auto-load off",
    // Reading the symbols of torch's libraries would hold the process up for many seconds.
    "set auto-solib-add off",
    "set print thread-events off",
    "handle all SIGINT nostop noprint pass",
];

/// gdb makes an interrupted wait go on, so a Python that got one of these meanwhile would sleep on
/// without running its handler. They are held back, and sent again once gdb has left.
const HELD_SIGNALS: &str = "SIGHUP SIGINT SIGQUIT SIGTERM SIGUSR1 SIGUSR2 SIGALRM SIGCHLD";
/// After this long, whyoom says what gdb is waiting for.
const PATIENCE: Duration = Duration::from_secs(10);

/// The Python code that the process is to run.
pub struct Lines {
    /// It starts a thread.
    pub for_main_thread: String,
    pub for_own_thread: String,
}

pub fn is_installed() -> bool {
    cfg!(target_os = "linux") && which::which("gdb").is_ok()
}

pub fn run(process: &Process, lines: &Lines, package: &Path, folder: &Path) -> Result<()> {
    if !cfg!(target_os = "linux") {
        return Err("on this system, that takes Python 3.14 or later, for whyoom and for the process. Call `whyoom.now()` in the program instead".into());
    }
    if !is_installed() {
        return Err("its Python is older than 3.14, so that takes gdb. Install gdb, or call `whyoom.now()` in the program".into());
    }
    let library = package.join("_native.abi3.so");
    let strings =
        [&lines.for_main_thread, &lines.for_own_thread, &*library.to_string_lossy(), ENTRY];
    let strings = strings.map(|text| format!("{text}\0"));
    files::write(&folder.join("strings"), strings.concat().as_bytes(), &[])?;
    let [own_at, library_at, entry_at, size] =
        [1, 2, 3, 4].map(|count| strings[..count].concat().len());
    let mut gdb = Gdb::start(process, folder)?;
    SETTINGS.iter().for_each(|setting| _ = gdb.ask(setting));
    gdb.number("1").map_err(|_| "gdb does not work; try `gdb --version`")?;
    gdb.ask(&format!("handle {HELD_SIGNALS} nostop print nopass"));
    let idle_in = process.idle_in();
    let attached = gdb.ask(&format!("attach {}", process.id));
    if attached.contains("ptrace: ") {
        return process.check_alive().and(Err(process::not_permitted()));
    }
    let is_idle = idle_in.is_some() && idle_in == process.system_call();
    gdb.ask(r"sharedlibrary /libc[-.]\|/libdl[-.]\|/libpython");
    gdb.ask("thread 1");
    // gdb before 14 cannot write the vector registers of the newest processors. It would find that
    // out only as it restores them after a call, too late for the process.
    if cfg!(target_arch = "x86_64") {
        let flip = "$xmm15.v2_int64[0] = ~$xmm15.v2_int64[0]";
        gdb.number(&format!("{flip}, {flip}"))
            .map_err(|problem| format!("{problem}. gdb 14 or later may work"))?;
    }
    gdb.number("&Py_AddPendingCall").and_then(|_| gdb.number("&PyRun_SimpleString"))?;
    // gdb would put a string where `malloc` says. This is a readable, writable, private page or two.
    let at = gdb.number(&format!(
        "((long (*)(long, long, int, int, int, long)) mmap)(0, {size}, 3, 0x22, -1, 0)"
    ))?;
    if at == -1 {
        return Err("it has no memory to spare".into());
    }
    gdb.ask(&format!("restore strings binary {at}"));
    let status = if is_idle {
        let handle =
            gdb.number(&format!("((long (*)(long, int)) dlopen)({at} + {library_at}, 2)"))?;
        match gdb.number(&format!("((long (*)(long, long)) dlsym)({handle}, {at} + {entry_at})"))? {
            0 => return Err("it cannot load whyoom, which needs Python 3.10 or later".into()),
            entry => gdb.number(&format!("((int (*)(long)) {entry})({at} + {own_at})"))?,
        }
    } else {
        gdb.number(&format!(
            "((int (*)(long, long)) Py_AddPendingCall)((long) &PyRun_SimpleString, {at})"
        ))?
    };
    if status == 0 { Ok(()) } else { Err("it is too busy to take the request; try again".into()) }
}

/// Dropping it detaches gdb. So does whyoom's death, as that closes gdb's input.
struct Gdb<'a> {
    child: Child,
    output: Receiver<String>,
    process: &'a Process,
    /// The names of the signals that have been held back.
    held: Vec<&'static str>,
}

impl<'a> Gdb<'a> {
    fn start(process: &'a Process, folder: &Path) -> Result<Self> {
        let start = || {
            let (reader, writer) = std::io::pipe()?;
            let mut command = Command::new("gdb");
            command.args(["--nx", "--quiet", "--readnever"]).current_dir(folder).env("LC_ALL", "C");
            // Ctrl-C must not reach it in the middle of a call.
            #[cfg(unix)]
            std::os::unix::process::CommandExt::process_group(&mut command, 0);
            let child =
                command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
            let (sender, output) = mpsc::channel();
            let mut lines = BufReader::new(reader).split(b'\n').map_while(|line| line.ok());
            thread::spawn(move || {
                lines.try_for_each(|it| sender.send(String::from_utf8_lossy(&it).into()))
            });
            std::io::Result::Ok(Gdb { child, output, process, held: Vec::new() })
        };
        start().map_err(|error| format!("gdb cannot be started ({error})"))
    }

    /// Returns what the command prints, errors too.
    fn ask(&mut self, command: &str) -> String {
        let input = self.child.stdin.as_mut();
        let _ = input.map(|input| writeln!(input, "{command}\necho \\n{DONE}\\n"));
        let mut said = String::new();
        while let Some(line) = self.next_line().filter(|line| line != DONE) {
            let is_received = |signal: &&str| line.contains(&format!("received signal {signal},"));
            self.held.extend(HELD_SIGNALS.split(' ').filter(is_received));
            said += &(line + "\n");
        }
        said
    }

    /// There is no deadline: a call that was abandoned could leave one of the process's locks held.
    fn next_line(&self) -> Option<String> {
        match self.output.recv_timeout(PATIENCE) {
            Err(mpsc::RecvTimeoutError::Timeout) => {
                say(
                    "gdb is waiting inside the process, as while another of its threads loads a library. Its other threads go on. Do not kill gdb: that would end the process.",
                );
                self.output.recv().ok()
            }
            line => line.ok(),
        }
    }

    fn number(&mut self, expression: &str) -> Result<i64> {
        let said = self.ask(&format!(r#"printf "is %ld\n", (long) ({expression})"#));
        let number = said.lines().find_map(|line| line.strip_prefix("is ")?.parse().ok());
        number.ok_or(format!("gdb says: {}", said.trim().trim_end_matches('.')))
    }
}

impl Drop for Gdb<'_> {
    fn drop(&mut self) {
        // Those that gdb has not yet dealt with are passed on as it leaves.
        self.ask(&format!("handle {HELD_SIGNALS} pass"));
        self.ask("detach");
        self.child.stdin = None;
        let _ = self.child.wait();
        self.held.iter().for_each(|signal| self.process.send(signal));
    }
}
