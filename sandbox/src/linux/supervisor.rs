//! Answers the system calls that the filter stops.
//!
//! The keeper reads a call's arguments, and the kernel then reads them again. A second thread could
//! change them in between, so what only the keeper decides holds against mistakes, not against malice.

use std::{
    io,
    net::TcpListener,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
};

use nix::{errno::Errno, sys::signal::kill, unistd::Pid};

use super::{
    calls::{Caller, Reply, Request, Target, existing, new_name},
    connections::{Connections, Endpoint},
    during,
    gateway::Gateway,
    holes::Holes,
    launch::Launch,
    processes, renames, sys,
    writes::{HasRoom, Writes},
};
use crate::{Effects, Program, Route, copy::ScratchCopy};

pub struct Supervisor {
    route: Route,
    folder: PathBuf,
    calls: OwnedFd,
    writes: Writes,
    holes: Holes,
    connections: Connections,
    gateway: Gateway,
}

impl Supervisor {
    pub fn new(
        launch: &Launch,
        program: &Program,
        first_process: Pid,
        copy: Option<ScratchCopy>,
        calls: OwnedFd,
        gateway: TcpListener,
    ) -> io::Result<Self> {
        Caller::new(first_process.as_raw(), [0; 6])
            .map_err(during("a child's memory cannot be read"))?;
        Ok(Supervisor {
            route: launch.route,
            folder: launch.folder.path().into(),
            calls,
            writes: Writes::new(launch, copy),
            holes: Holes::default(),
            connections: Connections::new(launch, gateway.local_addr()?),
            gateway: Gateway::start(gateway, program),
        })
    }

    pub fn calls(&self) -> BorrowedFd<'_> {
        self.calls.as_fd()
    }

    pub fn answer_one(&mut self, has_room: HasRoom) {
        let Ok(call) = sys::next_call(&self.calls) else { return };
        // A call that cannot be understood fails.
        let reply = Caller::new(call.pid as i32, call.data.args)
            .and_then(|caller| self.decide(&caller, caller.request(call.data.nr.into())?, has_room))
            .unwrap_or_else(|it| {
                Reply::Fail(it.raw_os_error().map_or(Errno::EACCES, Errno::from_raw))
            });
        let (error, flags) = match reply {
            Reply::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Reply::Fail(errno) => (-(errno as i32), 0),
            Reply::Done | Reply::Signal(..) => (0, 0),
        };
        sys::answer_call(
            &self.calls,
            libc::seccomp_notif_resp { id: call.id, val: 0, error, flags },
        );
        if let Reply::Signal(targets, signal) = reply {
            targets.into_iter().for_each(|id| _ = kill(Pid::from_raw(id), signal));
        }
    }

    fn decide(
        &mut self,
        caller: &Caller,
        request: Request,
        has_room: HasRoom,
    ) -> io::Result<Reply> {
        self.holes.punch_last_write_of(caller.thread);
        let mut permit = |target: &Target| self.writes.permit(caller, target, has_room);
        match request {
            Request::Change(target) => drop(permit(&target)?),
            Request::Link(targets) => targets.iter().try_for_each(|it| permit(it).map(drop))?,
            Request::Rename { from, to, flags } => {
                let (from, to) = (permit(&from)?, permit(&to)?);
                if self.route == Route::Overlay {
                    return renames::across_layers(caller, &from, &to, flags, has_room);
                }
                if from.starts_with(&self.folder) && to.starts_with(&self.folder) {
                    return renames::across_folders(&from, &to, flags);
                }
            }
            Request::Enter(target) => drop(self.writes.resolve(caller, &target, Some(has_room))),
            Request::Write { descriptor, offset, bytes } => {
                self.holes.note_write(caller, descriptor, offset, bytes);
            }
            Request::Socket { family, kind, protocol } => {
                self.connections.permit_socket(family, kind, protocol)?;
            }
            Request::Bind(address) => {
                if let Endpoint::File(path) = Endpoint::read(caller, &address)? {
                    self.connections.note_bound(permit(&new_name(path))?);
                }
            }
            Request::Reach(addresses) => {
                for address in addresses {
                    let mut endpoint = Endpoint::read(caller, &address)?;
                    if let Endpoint::File(path) = &mut endpoint {
                        *path = self.writes.resolve(caller, &existing(path.clone(), true), None)?;
                    }
                    self.connections.permit(caller, endpoint)?;
                }
            }
            Request::Signal { target, signal } => {
                return Ok(processes::decide_signal(caller.thread, target, signal));
            }
        }
        Ok(Reply::Continue)
    }

    /// Called once the program's processes are gone.
    pub fn finish(self) -> Effects {
        Effects {
            unreachable: self.connections.unreachable,
            refused_by_gateway: self.gateway.refused(),
            ..self.writes.finish()
        }
    }
}
