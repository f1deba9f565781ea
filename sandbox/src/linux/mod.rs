//! The caller's side on Linux: it chooses a route, starts the keeper, and passes signals on.

mod calls;
mod changes;
mod connections;
mod enter;
mod filter;
mod gateway;
mod holes;
mod keeper;
mod landlock;
mod launch;
mod namespaces;
mod processes;
mod renames;
mod shared_memory;
mod supervisor;
#[allow(unsafe_code)]
mod sys;
mod writes;

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    path::{Path, PathBuf},
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, SigmaskHow, Signal},
        signalfd::SignalFd,
        statfs::{TMPFS_MAGIC, statfs},
        wait::waitpid,
    },
    unistd::Pid,
};

use self::keeper::Answer;
use crate::{Error, Finished, Program, Route, Rules, folder::Folder};

const ASKS_TO_END: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
const USER_SIGNALS: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];
/// Devices that any program may use, in /dev.
const HARMLESS_DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// How the names of GPUs start in /dev: NVIDIA's, AMD's, and WSL's.
const GPU_DEVICES: [&str; 4] = ["nvidia", "kfd", "dri", "dxg"];

/// The keeper process. It ends the program and removes the folder once `line` is closed, whether
/// by `drop` or by the caller's death.
pub struct Keeper {
    id: Pid,
    line: UnixStream,
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.line.shutdown(Shutdown::Both);
        let _ = waitpid(self.id, None);
    }
}

pub fn run(
    rules: &Rules,
    program: &dyn Fn(&Path) -> io::Result<Program>,
) -> Result<Finished, Error> {
    let routes = match () {
        () if rules.is_unconfined => vec![Route::Unconfined],
        () if namespaces::suit_working_folder() => vec![Route::Overlay, Route::Landlock],
        () => vec![Route::Landlock, Route::Overlay],
    };
    let mut reasons = Vec::new();
    for route in routes {
        let mut reason = "no temporary folder can be written".to_owned();
        for folder in places().iter().filter_map(|place| Folder::create(place).ok()) {
            let program = program(&folder.outbox())?;
            match attempt(route, rules, program, folder) {
                Err(Error::Unavailable(why)) => reason = why,
                ended => return ended,
            }
            // Only an overlay is particular about the file system that holds its layers.
            if route != Route::Overlay {
                break;
            }
        }
        reasons.push(reason);
    }
    Err(Error::Unavailable(reasons.join("; ")))
}

/// Where the sandbox's folder may be made. Places on a disk come before those in memory.
fn places() -> Vec<PathBuf> {
    let cache = env::home_dir().map(|home| home.join(".cache"));
    let mut places: Vec<PathBuf> =
        [env::temp_dir(), "/var/tmp".into()].into_iter().chain(cache).collect();
    places.sort_by_key(|place| statfs(place).is_ok_and(|it| it.filesystem_type() == TMPFS_MAGIC));
    places
}

fn attempt(
    route: Route,
    rules: &Rules,
    program: Program,
    folder: Folder,
) -> Result<Finished, Error> {
    let passed_on = SigSet::from_iter(ASKS_TO_END.into_iter().chain(USER_SIGNALS));
    let usual_mask = passed_on.thread_swap_mask(SigmaskHow::SIG_BLOCK).map_err(io::Error::from)?;
    let launch = launch::Launch { route, rules, folder: &folder, signal_mask: usual_mask };
    let waited = UnixStream::pair().and_then(|(line, keepers_end)| {
        let id = sys::fork(|| {
            sys::close_in_child(&line);
            keeper::keep(&launch, program, keepers_end);
        })?;
        let keeper = Keeper { id, line };
        wait(&keeper.line, &passed_on).map(|waited| (keeper, waited))
    });
    usual_mask.thread_set_mask().map_err(io::Error::from)?;
    match waited? {
        (_keeper, (Answer::Ended { status, effects }, interruption)) => {
            Ok(Finished { route, status, interruption, effects, _keeper, folder })
        }
        (_, (Answer::Unavailable(why), _)) => Err(Error::Unavailable(why)),
        (_, (Answer::Failed(why), _)) => Err(io::Error::other(why).into()),
    }
}

/// Returns the keeper's answer, and the last signal that asked for an end.
fn wait(mut line: &UnixStream, passed_on: &SigSet) -> io::Result<(Answer, Option<i32>)> {
    let (signals, mut interruption) = (SignalFd::new(passed_on)?, None);
    loop {
        let mut ready =
            [signals.as_fd(), line.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        if poll(&mut ready, PollTimeout::NONE).is_err() {
            continue;
        }
        if ready[0].any() == Some(true)
            && let Some(signal) = signals.read_signal()?
        {
            let number = signal.ssi_signo as i32;
            if ASKS_TO_END.iter().any(|it| *it as i32 == number) {
                interruption = Some(number);
            }
            // The terminal has sent its signals to the program too.
            if signal.ssi_code != libc::SI_KERNEL {
                line.write_all(&[number as u8])?;
            }
        } else {
            let mut answer = String::new();
            BufReader::new(line).read_line(&mut answer)?;
            let answer = serde_json::from_str(&answer)
                .map_err(|_| io::Error::other("the sandbox's keeper was killed"))?;
            return Ok((answer, interruption));
        }
    }
}

/// The entries of /dev that the program may open, beside terminals and shared memory.
fn devices(rules: &Rules) -> Vec<PathBuf> {
    let is_allowed = |name: &str| {
        HARMLESS_DEVICES.contains(&name)
            || (rules.allows_gpus && GPU_DEVICES.iter().any(|start| name.starts_with(start)))
    };
    let all = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    all.filter(|it| is_allowed(&it.file_name().to_string_lossy())).map(|it| it.path()).collect()
}

/// For `map_err`: puts the name of the step that failed before the error.
fn during<E: std::fmt::Display>(step: &str) -> impl FnOnce(E) -> io::Error {
    move |error| io::Error::other(format!("{step}: {error}"))
}
