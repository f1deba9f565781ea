//! The keeper: the process that stays outside while the program runs, and cleans up after it.
//!
//! It has a session of its own, so it survives a kill of the caller's process group. It adopts
//! orphans, so every process that the program starts remains its descendant.

use std::{
    env,
    io::{self, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, poll},
    sys::{
        prctl,
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
        statvfs::statvfs,
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{Pid, setsid},
};
use serde::{Deserialize, Serialize};

use super::{
    enter::{self, READY},
    launch::Launch,
    namespaces, processes,
    supervisor::Supervisor,
    sys,
};
use crate::{Effects, Program, Route, copy::ScratchCopy};

/// How often free disk space is checked. A fast disk can fill by a few hundred megabytes in this
/// time.
const TICK_MILLISECONDS: u8 = 100;
/// The program is stopped when the disk has less than this left, or half of what it had.
const DISK_RESERVE: u64 = 2 << 30;
/// Processes that outlive the program get this long to end after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);
/// After its time limit, the program has this long to finish its trace.
const OVERTIME: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Ended {
        status: i32,
        effects: Effects,
    },
    /// The route does not work here, and the program was not started.
    Unavailable(String),
    Failed(String),
}

pub fn keep(launch: &Launch, program: Program, mut caller: UnixStream) {
    let answer = match start(launch, program) {
        Ok(mut running) => {
            let answer = running.watch(&caller).unwrap_or_else(|it| Answer::Failed(it.to_string()));
            // The processes must be gone before the supervisor is dropped, which removes their
            // files in /dev/shm.
            processes::kill_all();
            answer
        }
        Err(error) => Answer::Unavailable(error.to_string()),
    };
    processes::kill_all();
    let _ = writeln!(caller, "{}", serde_json::to_string(&answer).unwrap_or_default());
    // Wait until the caller has read the outbox, and closes its end.
    let _ = io::copy(&mut caller, &mut io::sink());
    launch.folder.remove();
}

struct Running<'a> {
    launch: &'a Launch<'a>,
    id: Pid,
    /// A socket to the program's first process, which sends the error if it cannot execute the
    /// command.
    line: UnixStream,
    supervisor: Option<Supervisor>,
    status: Option<i32>,
}

fn start<'a>(launch: &'a Launch, mut program: Program) -> io::Result<Running<'a>> {
    let Launch { route, rules, folder, .. } = *launch;
    program.set("TMPDIR", folder.temporary());
    let needs_copy = match route {
        Route::Overlay => false,
        Route::Landlock => true,
        Route::Unconfined => !rules.replaced_files.is_empty(),
    };
    let copy = needs_copy.then(|| ScratchCopy::create(folder, rules, &mut program)).transpose()?;
    let working = copy.as_ref().map_or_else(env::current_dir, |copy| Ok(copy.working_folder()))?;
    prctl::set_child_subreaper(true)?;
    sys::restore_default_action(libc::SIGCHLD);
    SigSet::from(Signal::SIGCHLD).thread_block()?;
    let (mut line, childs_end) = UnixStream::pair()?;
    let id = sys::fork(|| {
        sys::close_in_child(&line);
        enter::become_program(launch, program.clone(), &working, childs_end);
    })?;
    setsid()?;
    let receive = |line: &UnixStream| match sys::receive(line)? {
        (text, descriptors) if text == READY => Ok(descriptors),
        (text, _) if text.is_empty() => Err(io::Error::other("the kernel ended the attempt")),
        (error, _) => Err(io::Error::other(error)),
    };
    if route == Route::Overlay {
        receive(&line)?;
        namespaces::map_users(id)?;
        line.write_all(&[0])?;
    }
    let supervisor = (<[_; 2]>::try_from(receive(&line)?).ok())
        .map(|[calls, gateway]| Supervisor::new(launch, &program, id, copy, calls, gateway.into()))
        .transpose()?;
    line.write_all(&[0])?;
    Ok(Running { launch, id, line, supervisor, status: None })
}

fn free_bytes(folder: &Path) -> u64 {
    statvfs(folder).map_or(u64::MAX, |it| it.blocks_available().saturating_mul(it.fragment_size()))
}

impl Running<'_> {
    fn watch(&mut self, mut caller: &UnixStream) -> io::Result<Answer> {
        let deaths = SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_NONBLOCK)?;
        let folder = self.launch.folder.path();
        let reserve = DISK_RESERVE.min(free_bytes(folder) / 2);
        let (mut filled_disk, mut ended_at) = (false, None);
        let mut deadline = self.launch.rules.time_limit.map(|limit| Instant::now() + limit);
        let last_moment = deadline.map(|at| at + OVERTIME);
        while self.reap() {
            if deadline.take_if(|at| Instant::now() > *at).is_some() {
                processes::signal_all(Signal::SIGTERM);
            }
            if self.status.is_some() && ended_at.is_none() {
                ended_at = Some(Instant::now());
                processes::signal_all(Signal::SIGTERM);
            }
            filled_disk |= self.supervisor.is_some() && free_bytes(folder) < reserve;
            let is_overdue = last_moment.is_some_and(|at| Instant::now() > at);
            if filled_disk || is_overdue || ended_at.is_some_and(|at| at.elapsed() > GRACE) {
                processes::signal_all(Signal::SIGKILL);
            }
            let calls = self.supervisor.as_ref().map(Supervisor::calls);
            let all = [caller.as_fd(), deaths.as_fd()].into_iter().chain(calls);
            let mut ready: Vec<_> = all.map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
            let _ = poll(&mut ready, TICK_MILLISECONDS);
            let has_input = |index| {
                ready
                    .get(index)
                    .and_then(PollFd::revents)
                    .is_some_and(|it| it.contains(PollFlags::POLLIN))
            };
            let (caller_spoke, has_call) = (has_input(0), has_input(2));
            deaths.read_signal()?;
            if caller_spoke {
                // This fails if the caller has died.
                let mut signal = [0];
                caller.read_exact(&mut signal)?;
                if self.status.is_none() {
                    let _ = kill(self.id, Signal::try_from(i32::from(signal[0]))?);
                }
            }
            if let Some(supervisor) = self.supervisor.as_mut().filter(|_| has_call) {
                supervisor.answer_one(&|bytes| free_bytes(folder) > reserve.saturating_add(bytes));
            }
        }
        let mut error = String::new();
        if self.line.read_to_string(&mut error)? > 0 {
            return Ok(Answer::Failed(error));
        }
        let effects = self.supervisor.take().map(Supervisor::finish).unwrap_or_default();
        let effects = Effects { filled_disk, left_processes: ended_at.is_some(), ..effects };
        Ok(Answer::Ended { status: self.status.unwrap_or_default(), effects })
    }

    /// Collects the processes that have ended, and returns whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(id, code)) if id == self.id => self.status = Some(code),
                Ok(WaitStatus::Signaled(id, signal, _)) if id == self.id => {
                    self.status = Some(-(signal as i32));
                }
                Ok(WaitStatus::StillAlive) => return true,
                Err(Errno::ECHILD) => return false,
                _ => {}
            }
        }
    }
}
