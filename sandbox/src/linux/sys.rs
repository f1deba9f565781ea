//! The system calls that have no safe wrapper.

use std::{
    ffi::CString,
    io::{self, IoSliceMut},
    mem,
    net::{Ipv4Addr, UdpSocket},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::{ffi::OsStrExt, net::UnixStream},
    },
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
};

use nix::{
    errno::Errno,
    sys::socket::{ControlMessageOwned, MsgFlags, recvmsg},
    unistd::{ForkResult, Pid},
};

/// Runs `child` in a new process, which then exits without running any destructor of the parent's.
pub fn fork(child: impl FnOnce()) -> io::Result<Pid> {
    // SAFETY: `crate::run` asks that no other thread holds a lock, and the child never returns.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            let has_panicked = catch_unwind(AssertUnwindSafe(child)).is_err();
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(has_panicked.into()) }
        }
    }
}

/// For a child of [`fork`], which must not keep the parent's end of a socket open.
pub fn close_in_child(parents: &impl AsRawFd) {
    // SAFETY: the owner is in a frame that the child never returns to.
    unsafe { libc::close(parents.as_raw_fd()) };
}

pub fn close_on_exec(descriptor: RawFd) {
    // SAFETY: this sets a flag, and fails harmlessly if the descriptor is not open.
    unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
}

pub fn restore_default_action(signal: libc::c_int) {
    // SAFETY: the default action runs no code of this process.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// One message, and the descriptors that came with it.
pub fn receive(socket: &UnixStream) -> io::Result<(String, Vec<OwnedFd>)> {
    let (mut text, mut space) = ([0; 4096], nix::cmsg_space!([RawFd; 2]));
    let (parts, flags) = (&mut [IoSliceMut::new(&mut text)], MsgFlags::MSG_CMSG_CLOEXEC);
    let message = recvmsg::<()>(socket.as_raw_fd(), parts, Some(&mut space), flags)?;
    let mut descriptors = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(all) = control {
            // SAFETY: the kernel has just made these, and nothing else owns them.
            descriptors.extend(all.into_iter().map(|one| unsafe { OwnedFd::from_raw_fd(one) }));
        }
    }
    let length = message.bytes;
    Ok((String::from_utf8_lossy(&text[..length]).into(), descriptors))
}

/// Makes a mount, and all mounts below it, read-only. Device files stop working there too.
pub fn make_read_only(mount: &Path) -> io::Result<()> {
    let path = CString::new(mount.as_os_str().as_bytes())?;
    let change = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NODEV,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    let (call, flags, size) = (libc::SYS_mount_setattr, libc::AT_RECURSIVE, size_of_val(&change));
    // SAFETY: both pointers are valid for the call, which only reads them.
    let result =
        unsafe { libc::syscall(call, libc::AT_FDCWD, path.as_ptr(), flags, &change, size) };
    Ok(Errno::result(result).map(drop)?)
}

/// Switches on the loopback interface of a new network namespace, and gives it `aliases` as
/// addresses.
pub fn bring_loopback_up(aliases: &[Ipv4Addr]) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let configure = |name: &str, kind: libc::c_ulong, fill: &dyn Fn(&mut libc::ifreq)| {
        // SAFETY: all zeros is a valid `ifreq`.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
        fill(&mut request);
        // SAFETY: both kinds of request read one `ifreq`.
        Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), kind as _, &request) })
    };
    let flags = (libc::IFF_UP | libc::IFF_RUNNING) as _;
    configure("lo", libc::SIOCSIFFLAGS, &|request| request.ifr_ifru.ifru_flags = flags)?;
    for (index, alias) in aliases.iter().enumerate() {
        // A `sockaddr_in`: the port, and then the address.
        let mut address = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: [0; 14] };
        address.sa_data[2..6].copy_from_slice(&alias.octets().map(|byte| byte as _));
        configure(&format!("lo:{index}"), libc::SIOCSIFADDR, &|request| {
            request.ifr_ifru.ifru_addr = address
        })?;
    }
    Ok(())
}

/// Filters this thread and all that it starts. Returns the descriptor on which calls arrive.
pub fn install_filter(filter: &[libc::sock_filter], flags: libc::c_ulong) -> nix::Result<OwnedFd> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    // SAFETY: the kernel only reads the program, which outlives the call.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    // SAFETY: with that flag, the result is a new descriptor.
    Errno::result(result).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) })
}

pub fn next_call(listener: &OwnedFd) -> nix::Result<libc::seccomp_notif> {
    // SAFETY: all zeros is a valid `seccomp_notif`, and is what the kernel requires.
    let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
    // SAFETY: this request writes one `seccomp_notif`.
    let result = unsafe {
        libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV as _, &mut call)
    };
    Errno::result(result).map(|_| call)
}

/// Errors are ignored: they mean that the calling thread has died or been interrupted.
pub fn answer_call(listener: &OwnedFd, mut answer: libc::seccomp_notif_resp) {
    // SAFETY: this request uses one `seccomp_notif_resp`.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND as _, &mut answer) };
}
