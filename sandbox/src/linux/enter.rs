//! The process that confines itself, and then becomes the program.
//!
//! It talks with the keeper in turns. It sends [`READY`] or the text of an error, and the keeper
//! answers with one byte.

use std::{
    env, fs,
    io::{self, IoSlice, Read, Write},
    net::{Ipv4Addr, TcpListener},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    sync::mpsc,
    thread,
};

use caps::{CapSet, Capability, CapsHashSet};
use nix::sys::{
    prctl,
    signal::Signal,
    socket::{ControlMessage, MsgFlags, sendmsg},
};
use procfs::process::{FDPermissions, FDTarget, Process};

use super::{during, filter, gateway, landlock, launch::Launch, namespaces, sys};
use crate::{Program, Route};

pub const READY: &str = "+";
/// The capabilities that root keeps, which concern files and users. It cannot mount, load modules
/// or trace.
const KEPT_CAPABILITIES: [Capability; 8] = [
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_FSETID,
    Capability::CAP_SETUID,
    Capability::CAP_SETGID,
    Capability::CAP_IPC_LOCK,
    Capability::CAP_NET_BIND_SERVICE,
];

/// Returns only if the program could not be started, or there is none.
pub fn become_program(launch: &Launch, program: Program, working: &Path, mut keeper: UnixStream) {
    if let Err(error) = start(launch, program, working, &keeper) {
        let _ = keeper.write_all(error.to_string().as_bytes());
    }
}

fn start(
    launch: &Launch,
    mut program: Program,
    working: &Path,
    keeper: &UnixStream,
) -> io::Result<()> {
    let Launch { route, rules, folder, .. } = *launch;
    if route == Route::Overlay {
        namespaces::unshare(rules)?;
        send(keeper, &[])?;
        await_answer(keeper)?;
        namespaces::enter_view(folder, rules, &program)?;
        for (path, contents) in &rules.replaced_files {
            fs::write(path, contents).map_err(during(&path.to_string_lossy()))?;
        }
    }
    env::set_current_dir(working).map_err(during("the working folder cannot be entered"))?;
    if route == Route::Unconfined {
        send(keeper, &[])?;
    } else {
        confine(launch, &mut program, keeper)?;
    }
    await_answer(keeper)?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // Python ignores SIGXFSZ, and the program must not inherit that. `exec` itself resets SIGPIPE.
    sys::restore_default_action(libc::SIGXFSZ);
    launch.signal_mask.thread_set_mask()?;
    program.to_command()?.map_or(Ok(()), |mut command| Err(command.exec()))
}

/// Gives up this process's rights, and sends the keeper two descriptors: the one on which its
/// system calls arrive, and the gateway's socket.
fn confine(launch: &Launch, program: &mut Program, keeper: &UnixStream) -> io::Result<()> {
    let gateway = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(during("loopback"))?;
    // The gateway is used even with `--network`, or made-up weights could be pushed to the Hub.
    gateway::announce(gateway.local_addr()?, program);
    withhold_descriptors()?;
    prctl::set_no_new_privs()?;
    drop_capabilities().map_err(during("capabilities cannot be dropped"))?;
    if launch.route == Route::Landlock {
        landlock::restrict(launch.folder, launch.rules)?;
    }
    // Once the filter is installed, `sendmsg` waits for the keeper's answer. But the keeper cannot
    // answer before it has this very message. So a thread that starts before the filter, and is not
    // subject to it, does the sending.
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        let courier = scope.spawn(move || {
            receiver.recv().map_or(Ok(()), |calls| send(keeper, &[calls, gateway.into()]))
        });
        sender.send(filter::install()?).map_err(io::Error::other)?;
        courier.join().unwrap_or_else(|_| Err(io::Error::other("a thread panicked")))
    })
}

/// Marks inherited descriptors to be closed, since they would reach past any sandbox. Those that
/// can only read a file or a pipe stay open.
fn withhold_descriptors() -> io::Result<()> {
    for open in Process::myself().and_then(|me| me.fd()).map_err(during("/proc"))?.flatten() {
        let is_folder = matches!(&open.target, FDTarget::Path(path) if path.is_dir());
        if open.fd > 2 && (is_folder || open.mode().contains(FDPermissions::WRITE)) {
            sys::close_on_exec(open.fd);
        }
    }
    Ok(())
}

fn drop_capabilities() -> Result<(), caps::errors::CapsError> {
    let kept = &caps::read(None, CapSet::Effective)? & &CapsHashSet::from(KEPT_CAPABILITIES);
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Effective, &kept)?;
    caps::set(None, CapSet::Permitted, &kept)
}

fn send(keeper: &UnixStream, descriptors: &[OwnedFd]) -> io::Result<()> {
    let numbers: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let (text, rights) = ([IoSlice::new(READY.as_bytes())], [ControlMessage::ScmRights(&numbers)]);
    Ok(sendmsg::<()>(keeper.as_raw_fd(), &text, &rights, MsgFlags::empty(), None).map(drop)?)
}

fn await_answer(mut keeper: &UnixStream) -> io::Result<()> {
    keeper.read_exact(&mut [0])
}
