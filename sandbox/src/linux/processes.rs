//! The program's processes, which are the keeper's descendants.

use nix::{
    errno::Errno,
    sys::{
        signal::{Signal, kill},
        wait::wait,
    },
    unistd::{Pid, getpgid},
};
use procfs::process::{Process, all_processes};

use super::calls::Reply;

/// Whether a process or a thread is one of the program's.
pub fn is_inside(mut id: i32) -> bool {
    while let Ok(stat) = Process::new(id).and_then(|process| process.stat()) {
        if stat.ppid == Pid::this().as_raw() {
            return true;
        }
        id = stat.ppid;
    }
    false
}

pub fn all() -> impl Iterator<Item = Process> {
    all_processes().into_iter().flatten().flatten().filter(|process| is_inside(process.pid))
}

pub fn signal_all(signal: Signal) {
    all().for_each(|process| _ = kill(Pid::from_raw(process.pid), signal));
}

/// Kills all the program's processes, and waits until they are gone.
pub fn kill_all() {
    signal_all(Signal::SIGKILL);
    while wait() != Err(Errno::ECHILD) {
        signal_all(Signal::SIGKILL);
    }
}

/// Lets the program signal only its own processes, so that a launch script's `pkill python` does
/// not end a real run. `target` is a process or a group, as `kill` takes it.
pub fn decide_signal(sender: i32, target: i32, signal: i32) -> Reply {
    if signal == 0 || is_inside(target) {
        return Reply::Continue;
    }
    if target > 0 {
        return Reply::Fail(if Process::new(target).is_ok() { Errno::EPERM } else { Errno::ESRCH });
    }
    // A group may have members outside, so the keeper signals those inside.
    let Ok(signal) = Signal::try_from(signal) else { return Reply::Fail(Errno::EINVAL) };
    let group_of = |id| getpgid(Some(Pid::from_raw(id))).ok();
    let group =
        if target == 0 { group_of(sender) } else { Some(Pid::from_raw(target.saturating_neg())) };
    let is_member = |id: &i32| if target == -1 { *id != sender } else { group_of(*id) == group };
    let members: Vec<i32> = all().map(|process| process.pid).filter(is_member).collect();
    if members.is_empty() { Reply::Fail(Errno::ESRCH) } else { Reply::Signal(members, signal) }
}
