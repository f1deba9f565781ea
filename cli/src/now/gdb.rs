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
    io::{BufRead, BufReader, PipeReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
};

use super::process::{self, Process};
use crate::{files, terminal::Result};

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

pub fn is_installed() -> bool {
    cfg!(target_os = "linux") && which::which("gdb").is_ok()
}

pub fn run(process: &Process, lines: &str, package: &Path, folder: &Path) -> Result<()> {
    if !is_installed() {
        return Err("its Python is older than 3.14, so that takes gdb, on Linux. Install gdb, or call `whyoom.now()` in the program".into());
    }
    let library = package.join("_native.abi3.so");
    let strings = [lines, &library.to_string_lossy(), ENTRY].map(|text| format!("{text}\0"));
    files::write(&folder.join("strings"), strings.concat().as_bytes(), &[])?;
    let (library_at, entry_at) = (strings[0].len(), strings[0].len() + strings[1].len());
    let mut gdb = Gdb::start(folder)?;
    SETTINGS.iter().for_each(|setting| _ = gdb.ask(setting));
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
        gdb.number(flip)
            .and_then(|_| gdb.number(flip))
            .map_err(|problem| format!("{problem}. gdb 14 or later may work"))?;
    }
    gdb.number("&Py_AddPendingCall").and_then(|_| gdb.number("&PyRun_SimpleString"))?;
    // gdb would put a string where `malloc` says. This is a readable, writable, private page or two.
    let size = strings.concat().len();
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
            entry => gdb.number(&format!("((int (*)(long)) {entry})({at})"))?,
        }
    } else {
        gdb.number(&format!(
            "((int (*)(long, long)) Py_AddPendingCall)((long) &PyRun_SimpleString, {at})"
        ))?
    };
    if status == 0 { Ok(()) } else { Err("it is too busy to take the request; try again".into()) }
}

/// Dropping it detaches gdb. So does whyoom's death, as that closes gdb's input.
struct Gdb {
    child: Child,
    output: BufReader<PipeReader>,
}

impl Gdb {
    fn start(folder: &Path) -> Result<Self> {
        let start = || {
            let (reader, writer) = std::io::pipe()?;
            let mut command = Command::new("gdb");
            command.args(["--nx", "--quiet", "--readnever"]).current_dir(folder).env("LC_ALL", "C");
            // Ctrl-C must not reach it in the middle of a call.
            #[cfg(unix)]
            std::os::unix::process::CommandExt::process_group(&mut command, 0);
            let child =
                command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
            std::io::Result::Ok(Gdb { child, output: BufReader::new(reader) })
        };
        start().map_err(|error| format!("gdb cannot be started ({error})"))
    }

    /// Returns what the command prints, errors too.
    fn ask(&mut self, command: &str) -> String {
        let input = self.child.stdin.as_mut();
        let _ = input.map(|input| writeln!(input, "{command}\necho \\n{DONE}\\n"));
        let lines = (&mut self.output).split(b'\n').map_while(|line| line.ok());
        let lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
        lines.take_while(|line| line != DONE).collect::<Vec<_>>().join("\n")
    }

    fn number(&mut self, expression: &str) -> Result<i64> {
        let said = self.ask(&format!(r#"printf "is %ld\n", (long) ({expression})"#));
        let number = said.lines().find_map(|line| line.strip_prefix("is ")?.parse().ok());
        number.ok_or(format!("gdb says: {}", said.trim().trim_end_matches('.')))
    }
}

impl Drop for Gdb {
    fn drop(&mut self) {
        self.ask("detach");
        self.child.stdin = None;
        let _ = self.child.wait();
    }
}
