//! Decides what the program may connect or send to: its own processes, and the gateway.

use std::{
    collections::{BTreeSet, HashSet},
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use libc::{
    AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, IPPROTO_TCP, IPPROTO_UDP, SOCK_DGRAM, SOCK_STREAM,
};
use nix::{errno::Errno, ifaddrs::getifaddrs};
use procfs::{
    net::TcpState,
    process::{FDTarget, Process},
};

use super::{calls::Caller, launch::Launch, processes};
use crate::Route;

pub enum Endpoint {
    Internet(SocketAddr),
    /// A Unix socket with a path.
    File(PathBuf),
    /// A Unix socket with a name that is in no folder.
    Abstract(Vec<u8>),
    /// No address, or one of a family whose sockets [`Connections::permit_socket`] decides on.
    Other,
}

impl Endpoint {
    /// From the bytes of a `sockaddr`.
    pub fn read(caller: &Caller, address: &[u8]) -> io::Result<Self> {
        let Some((family, rest)) = address.split_first_chunk() else { return Ok(Endpoint::Other) };
        let internet = |host: Option<IpAddr>| {
            let port = u16::from_be_bytes(*rest.first_chunk()?);
            Some(Endpoint::Internet(SocketAddr::new(host?.to_canonical(), port)))
        };
        let host_from = |start: usize| rest.get(start..).unwrap_or_default();
        let endpoint = match (i32::from(u16::from_ne_bytes(*family)), rest) {
            (AF_INET, _) => internet(host_from(2).first_chunk::<4>().map(|it| (*it).into())),
            (AF_INET6, _) => internet(host_from(6).first_chunk::<16>().map(|it| (*it).into())),
            (AF_UNIX, [0, name @ ..]) => Some(Endpoint::Abstract(name.into())),
            (AF_UNIX, [_, ..]) => {
                let path = rest.split(|byte| *byte == 0).next().unwrap_or_default();
                Some(Endpoint::File(caller.absolute(libc::AT_FDCWD, path)?))
            }
            _ => Some(Endpoint::Other),
        };
        Ok(endpoint.ok_or(Errno::EINVAL)?)
    }
}

pub struct Connections {
    allows_network: bool,
    /// The program has a network namespace, in which every socket is its own.
    is_isolated: bool,
    gateway: SocketAddr,
    local: Vec<IpAddr>,
    /// The Unix sockets that the program has made in folders.
    bound: HashSet<PathBuf>,
    pub unreachable: BTreeSet<String>,
}

impl Connections {
    pub fn new(launch: &Launch, gateway: SocketAddr) -> Self {
        Connections {
            allows_network: launch.rules.allows_network,
            is_isolated: launch.route == Route::Overlay,
            gateway,
            local: local_addresses(),
            bound: HashSet::new(),
            unreachable: BTreeSet::new(),
        }
    }

    /// Allows Unix, TCP and UDP sockets, whose every destination [`Self::permit`] gets to check,
    /// and netlink sockets, which talk only to the kernel.
    pub fn permit_socket(&self, family: i32, kind: i32, protocol: i32) -> io::Result<()> {
        match (family, kind, protocol) {
            (AF_UNIX | AF_NETLINK, ..)
            | (AF_INET | AF_INET6, SOCK_STREAM, 0 | IPPROTO_TCP)
            | (AF_INET | AF_INET6, SOCK_DGRAM, 0 | IPPROTO_UDP) => Ok(()),
            _ if self.allows_network => Ok(()),
            _ => Err(Errno::EAFNOSUPPORT.into()),
        }
    }

    pub fn note_bound(&mut self, socket: PathBuf) {
        self.bound.insert(socket);
    }

    pub fn permit(&mut self, caller: &Caller, endpoint: Endpoint) -> io::Result<()> {
        match endpoint {
            Endpoint::Internet(address) if !self.allows_network => {
                self.permit_address(caller, address)
            }
            // Even `--network` opens no outside Unix socket, since Docker, tmux or systemd would
            // act on the program's behalf outside the sandbox.
            Endpoint::File(path) if !self.bound.contains(&path) => Err(Errno::ECONNREFUSED.into()),
            Endpoint::Abstract(name) if !is_programs_name(caller, &name) => {
                Err(Errno::ECONNREFUSED.into())
            }
            _ => Ok(()),
        }
    }

    fn permit_address(&mut self, caller: &Caller, address: SocketAddr) -> io::Result<()> {
        let host = address.ip();
        if !(host.is_loopback() || host.is_unspecified() || self.local.contains(&host)) {
            self.unreachable.insert(address.to_string());
            return Err(Errno::ENETUNREACH.into());
        }
        // glibc connects to port 0, and sends nothing, to learn how to sort addresses.
        if address == self.gateway || address.port() == 0 {
            return Ok(());
        }
        let listeners_seen_by = |id| Process::new(id).map(|it| listeners(&it, address.port()));
        let inside = listeners_seen_by(caller.thread).map_err(io::Error::other)?;
        if !inside.is_empty() && (self.is_isolated || inside.is_subset(&programs_sockets())) {
            return Ok(());
        }
        if listeners_seen_by(std::process::id() as i32).is_ok_and(|outside| !outside.is_empty()) {
            self.unreachable.insert(address.to_string());
        }
        Err(Errno::ECONNREFUSED.into())
    }
}

/// The inodes of the sockets that receive on `port`, in the network namespace of `process`.
fn listeners(process: &Process, port: u16) -> HashSet<u64> {
    let tcp = [process.tcp(), process.tcp6()].into_iter().flatten().flatten();
    let udp = [process.udp(), process.udp6()].into_iter().flatten().flatten();
    (tcp.filter(|it| it.state == TcpState::Listen).map(|it| (it.local_address, it.inode)))
        .chain(udp.map(|it| (it.local_address, it.inode)))
        .filter_map(|(address, inode)| (address.port() == port).then_some(inode))
        .collect()
}

fn is_programs_name(caller: &Caller, name: &[u8]) -> bool {
    // /proc shows each zero byte, such as the first, as `@`.
    let shown = PathBuf::from(format!("@{}", String::from_utf8_lossy(name).replace('\0', "@")));
    let sockets = Process::new(caller.thread).and_then(|it| it.unix()).unwrap_or_default();
    let (mut named, own) =
        (sockets.iter().filter(|it| it.path.as_ref() == Some(&shown)), programs_sockets());
    named.any(|it| own.contains(&it.inode))
}

/// The machine's own addresses, including loopback's.
pub fn local_addresses() -> Vec<IpAddr> {
    let all = getifaddrs().into_iter().flatten().filter_map(|interface| {
        let address = interface.address?;
        let old = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        old.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
    });
    all.collect()
}

fn programs_sockets() -> HashSet<u64> {
    let descriptors = processes::all().filter_map(|process| process.fd().ok()).flatten().flatten();
    let inode = |target| if let FDTarget::Socket(inode) = target { Some(inode) } else { None };
    descriptors.filter_map(|open| inode(open.target)).collect()
}
