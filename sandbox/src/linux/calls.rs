//! The system calls that the keeper sees, and how to read what each one asks for.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::PathBuf,
};

use libc::*;
use nix::{errno::Errno, sys::signal::Signal};

/// Only writes of at least this many bytes are searched for zeros. See [`super::holes`].
const LARGE_WRITE: u32 = 1 << 20;
const WRITING: u32 = (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC) as u32;
const FCHMODAT2: c_long = 452;
/// `FS_IOC_SETFLAGS` and `FS_IOC_FSSETXATTR`, with which `chattr` changes a file that it only reads.
const SET_ATTRIBUTES: [u32; 2] = [0x4008_6602, 0x401C_5820];
const MOST_VECTORS: u64 = UIO_MAXIOV as u64;

/// When the filter stops a call for the keeper. Each `usize` is the index of the argument to test.
#[derive(Clone, Copy)]
pub enum When {
    Always,
    AnyBit(usize, u32),
    AtLeast(usize, u32),
    OneOf(usize, &'static [u32]),
    NotNull(usize),
}

/// A system call that the keeper decides on.
pub struct Call {
    pub number: c_long,
    pub when: When,
    read: fn(&Caller) -> io::Result<Request>,
}

/// What a system call asks for.
pub enum Request {
    Change(Target),
    /// A hard link gives a file a new name, through which it could be changed.
    Link([Target; 2]),
    Rename {
        from: Target,
        to: Target,
        flags: u32,
    },
    /// It changes the working folder.
    Enter(Target),
    /// With no offset, it writes at the descriptor's position.
    Write {
        descriptor: i32,
        offset: Option<u64>,
        bytes: u64,
    },
    Socket {
        family: i32,
        kind: i32,
        protocol: i32,
    },
    /// It binds a socket. The bytes are a `sockaddr`.
    Bind(Vec<u8>),
    /// It connects or sends to each of these `sockaddr`s.
    Reach(Vec<Vec<u8>>),
    Signal {
        target: i32,
        signal: i32,
    },
}

/// A file, as a call names it.
pub struct Target {
    /// Absolute, and perhaps with links and `..` in it.
    pub path: PathBuf,
    /// If its last name is a link, the call means the file that this leads to.
    pub follows: bool,
    pub need: Need,
    /// The call opens the file, and changes neither its name nor its mode.
    pub opens: bool,
}

/// What a call needs of the file that it names.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// The call fails by itself if the file exists, as `mkdir` does.
    Absent,
    /// It fails by itself if the file does not exist.
    Present,
    Either,
    /// The call truncates the file, so its contents need not be copied.
    Emptied,
}

pub enum Reply {
    /// The kernel goes on with the call.
    Continue,
    /// The keeper has done what the call asks, and the call returns success.
    Done,
    Fail(Errno),
    /// The call succeeds, and the keeper then signals these processes.
    Signal(Vec<i32>, Signal),
}

const fn always(number: c_long, read: fn(&Caller) -> io::Result<Request>) -> Call {
    Call { number, when: When::Always, read }
}

const fn only(when: When, number: c_long, read: fn(&Caller) -> io::Result<Request>) -> Call {
    Call { number, when, read }
}

pub const CALLS: [&[Call]; 3] = [FILE_CALLS, OLD_FILE_CALLS, OTHER_CALLS];

const FILE_CALLS: &[Call] = &[
    only(When::AnyBit(2, WRITING), SYS_openat, |it| Ok(open(it.path_at(0)?, it.number(2)))),
    always(SYS_mkdirat, |it| Ok(Request::Change(new_name(it.path_at(0)?)))),
    always(SYS_mknodat, |it| Ok(Request::Change(new_name(it.path_at(0)?)))),
    always(SYS_symlinkat, |it| Ok(Request::Change(new_name(it.path_at(1)?)))),
    always(SYS_unlinkat, |it| Ok(Request::Change(existing(it.path_at(0)?, false)))),
    always(SYS_linkat, |it| {
        let from = existing(it.path_at(0)?, it.number(4) & AT_SYMLINK_FOLLOW != 0);
        Ok(Request::Link([from, new_name(it.path_at(2)?)]))
    }),
    always(SYS_renameat, |it| Ok(rename(it.path_at(0)?, it.path_at(2)?, 0))),
    always(SYS_renameat2, |it| Ok(rename(it.path_at(0)?, it.path_at(2)?, it.number(4) as u32))),
    always(SYS_chdir, |it| Ok(Request::Enter(existing(it.path(0)?, true)))),
    always(SYS_fchmodat, |it| Ok(Request::Change(existing(it.path_at(0)?, true)))),
    always(FCHMODAT2, |it| it.change_at(3)),
    always(SYS_fchownat, |it| it.change_at(4)),
    always(SYS_utimensat, |it| it.change_at(3)),
    always(SYS_truncate, Caller::change_file),
    always(SYS_setxattr, Caller::change_file),
    always(SYS_removexattr, Caller::change_file),
    always(SYS_lsetxattr, Caller::change_name),
    always(SYS_lremovexattr, Caller::change_name),
    always(SYS_fchmod, Caller::change_open_file),
    always(SYS_fchown, Caller::change_open_file),
    always(SYS_fsetxattr, Caller::change_open_file),
    always(SYS_fremovexattr, Caller::change_open_file),
    only(When::OneOf(1, &SET_ATTRIBUTES), SYS_ioctl, Caller::change_open_file),
];

#[cfg(not(target_arch = "x86_64"))]
const OLD_FILE_CALLS: &[Call] = &[];
#[cfg(target_arch = "x86_64")]
const OLD_FILE_CALLS: &[Call] = &[
    only(When::AnyBit(1, WRITING), SYS_open, |it| Ok(open(it.path(0)?, it.number(1)))),
    always(SYS_creat, |it| Ok(open(it.path(0)?, O_CREAT | O_TRUNC))),
    always(SYS_mkdir, |it| Ok(Request::Change(new_name(it.path(0)?)))),
    always(SYS_mknod, |it| Ok(Request::Change(new_name(it.path(0)?)))),
    always(SYS_symlink, |it| Ok(Request::Change(new_name(it.path(1)?)))),
    always(SYS_link, |it| Ok(Request::Link([existing(it.path(0)?, false), new_name(it.path(1)?)]))),
    always(SYS_rename, |it| Ok(rename(it.path(0)?, it.path(1)?, 0))),
    always(SYS_unlink, Caller::change_name),
    always(SYS_rmdir, Caller::change_name),
    always(SYS_lchown, Caller::change_name),
    always(SYS_chmod, Caller::change_file),
    always(SYS_chown, Caller::change_file),
    always(SYS_utime, Caller::change_file),
    always(SYS_utimes, Caller::change_file),
    always(SYS_futimesat, |it| Ok(Request::Change(existing(it.path_at(0)?, true)))),
];

const OTHER_CALLS: &[Call] = &[
    only(When::AtLeast(2, LARGE_WRITE), SYS_write, |it| Ok(it.write(None, it.arguments[2]))),
    only(When::AtLeast(2, LARGE_WRITE), SYS_pwrite64, |it| {
        Ok(it.write(Some(it.arguments[3]), it.arguments[2]))
    }),
    always(SYS_writev, |it| {
        let length = |index| it.word(it.arguments[1], index * size_of::<iovec>() as u64 + 8);
        let lengths =
            (0..it.arguments[2].min(MOST_VECTORS)).map(|index| length(index).unwrap_or(0));
        Ok(it.write(None, lengths.fold(0, u64::saturating_add)))
    }),
    always(SYS_socket, |it| {
        let kind = it.number(1) & !(SOCK_CLOEXEC | SOCK_NONBLOCK);
        Ok(Request::Socket { family: it.number(0), kind, protocol: it.number(2) })
    }),
    always(SYS_bind, |it| Ok(Request::Bind(it.address(it.arguments[1], it.arguments[2])?))),
    always(SYS_connect, |it| {
        Ok(Request::Reach(vec![it.address(it.arguments[1], it.arguments[2])?]))
    }),
    only(When::NotNull(4), SYS_sendto, |it| {
        Ok(Request::Reach(vec![it.address(it.arguments[4], it.arguments[5])?]))
    }),
    always(SYS_sendmsg, |it| it.destinations(1)),
    always(SYS_sendmmsg, |it| it.destinations(it.arguments[2].min(MOST_VECTORS))),
    always(SYS_kill, |it| Ok(it.signal(it.number(0), 1))),
    always(SYS_tkill, |it| Ok(it.signal(it.number(0).max(1), 1))),
    always(SYS_rt_sigqueueinfo, |it| Ok(it.signal(it.number(0).max(1), 1))),
    always(SYS_tgkill, |it| Ok(it.signal(it.number(0).max(1), 2))),
    always(SYS_rt_tgsigqueueinfo, |it| Ok(it.signal(it.number(0).max(1), 2))),
    always(SYS_pidfd_send_signal, |it| match it.descriptor_fact(it.number(0), "Pid") {
        Some(target) => Ok(it.signal(target as i32, 1)),
        None => Err(Errno::ESRCH.into()),
    }),
];

pub fn existing(path: PathBuf, follows: bool) -> Target {
    Target { path, follows, need: Need::Present, opens: false }
}

pub fn new_name(path: PathBuf) -> Target {
    Target { path, follows: false, need: Need::Absent, opens: false }
}

fn open(path: PathBuf, flags: i32) -> Request {
    let has = |wanted| flags & wanted == wanted;
    let need = match () {
        () if has(O_CREAT | O_EXCL) => Need::Absent,
        () if has(O_TRUNC) => Need::Emptied,
        () if has(O_CREAT) => Need::Either,
        () => Need::Present,
    };
    // O_NOFOLLOW is ignored, since the link may be the scratch copy's stand-in for a file.
    Request::Change(Target { path, follows: need != Need::Absent, need, opens: true })
}

fn rename(from: PathBuf, to: PathBuf, flags: u32) -> Request {
    let to = Target { path: to, follows: false, need: Need::Either, opens: false };
    Request::Rename { from: existing(from, false), to, flags }
}

/// A thread that waits in a system call.
pub struct Caller {
    pub thread: i32,
    arguments: [u64; 6],
    memory: File,
}

impl Caller {
    pub fn new(thread: i32, arguments: [u64; 6]) -> io::Result<Self> {
        Ok(Caller { thread, arguments, memory: File::open(format!("/proc/{thread}/mem"))? })
    }

    pub fn request(&self, number: c_long) -> io::Result<Request> {
        let call = CALLS.iter().copied().flatten().find(|call| call.number == number);
        (call.ok_or(Errno::ENOSYS)?.read)(self)
    }

    /// The path of one of the thread's entries in /proc, such as `cwd`.
    pub fn own(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.thread).into()
    }

    /// A number that /proc gives for a descriptor, such as `pos`.
    pub fn descriptor_fact(&self, descriptor: i32, name: &str) -> Option<u64> {
        let facts = fs::read_to_string(self.own(&format!("fdinfo/{descriptor}"))).ok()?;
        facts
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.trim().parse().ok())
    }

    pub fn absolute(&self, folder: i32, path: &[u8]) -> io::Result<PathBuf> {
        let start = match folder {
            _ if path.starts_with(b"/") => "/".into(),
            AT_FDCWD => fs::read_link(self.own("cwd"))?,
            _ if path.is_empty() => self.own(&format!("fd/{folder}")),
            _ => fs::read_link(self.own(&format!("fd/{folder}"))).map_err(|_| Errno::EBADF)?,
        };
        Ok(start.join(OsStr::from_bytes(path)))
    }

    fn number(&self, index: usize) -> i32 {
        self.arguments[index] as i32
    }

    fn word(&self, structure: u64, offset: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.memory.read_exact_at(&mut bytes, structure.wrapping_add(offset))?;
        Ok(u64::from_ne_bytes(bytes))
    }

    /// Reads a C string argument. A null pointer gives an empty one, by which a call means the file
    /// of its descriptor.
    fn text(&self, index: usize) -> io::Result<Vec<u8>> {
        if self.arguments[index] == 0 {
            return Ok(Vec::new());
        }
        let mut bytes = vec![0; PATH_MAX as usize];
        // The read ends early where the memory does.
        let read = self.memory.read_at(&mut bytes, self.arguments[index])?;
        bytes
            .truncate(bytes[..read].iter().position(|byte| *byte == 0).ok_or(Errno::ENAMETOOLONG)?);
        Ok(bytes)
    }

    fn path(&self, index: usize) -> io::Result<PathBuf> {
        self.absolute(AT_FDCWD, &self.text(index)?)
    }

    /// The argument at `index` is a folder's descriptor, and the next one a path from there.
    fn path_at(&self, index: usize) -> io::Result<PathBuf> {
        self.absolute(self.number(index), &self.text(index + 1)?)
    }

    fn change_file(&self) -> io::Result<Request> {
        Ok(Request::Change(existing(self.path(0)?, true)))
    }

    fn change_name(&self) -> io::Result<Request> {
        Ok(Request::Change(existing(self.path(0)?, false)))
    }

    fn change_open_file(&self) -> io::Result<Request> {
        Ok(Request::Change(existing(self.absolute(self.number(0), b"")?, true)))
    }

    fn change_at(&self, flags: usize) -> io::Result<Request> {
        let follows = self.number(flags) & AT_SYMLINK_NOFOLLOW == 0;
        Ok(Request::Change(existing(self.path_at(0)?, follows)))
    }

    fn write(&self, offset: Option<u64>, bytes: u64) -> Request {
        let bytes = if bytes < LARGE_WRITE.into() { 0 } else { bytes };
        Request::Write { descriptor: self.number(0), offset, bytes }
    }

    fn address(&self, pointer: u64, length: u64) -> io::Result<Vec<u8>> {
        let length = if pointer == 0 { 0 } else { length as u32 as usize };
        let mut bytes = vec![0; length.min(size_of::<sockaddr_storage>())];
        self.memory.read_exact_at(&mut bytes, pointer)?;
        Ok(bytes)
    }

    /// The addresses that `sendmsg` or `sendmmsg` sends to. Each message's header starts with a
    /// pointer to its address, and that address's length.
    fn destinations(&self, messages: u64) -> io::Result<Request> {
        let address = |index| {
            let (first, offset) = (self.arguments[1], index * size_of::<mmsghdr>() as u64);
            self.address(self.word(first, offset)?, self.word(first, offset + 8)?)
        };
        (0..messages).map(address).collect::<io::Result<_>>().map(Request::Reach)
    }

    fn signal(&self, target: i32, signal: usize) -> Request {
        Request::Signal { target, signal: self.number(signal) }
    }
}
