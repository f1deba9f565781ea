//! The seccomp filter, which stops the system calls that the keeper decides on.

use std::{io, mem::offset_of, os::fd::OwnedFd};

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W,
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_USER_NOTIF, seccomp_data, sock_filter,
};

use super::{
    calls::{CALLS, When},
    during, sys,
};

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xC000_003E;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xC000_00B7;
/// The number of `mseal`, from Linux 6.10. Newer calls are refused, since one of them might change
/// files in a way that the keeper does not know.
const LAST_KNOWN_CALL: u32 = 462;
/// These calls could open files without the filter seeing how. They fail as on an older kernel, and
/// programs do without them.
const ABSENT: [libc::c_long; 2] = [libc::SYS_io_uring_setup, libc::SYS_openat2];
const NO_SUCH_CALL: u32 = SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

/// The low or high half of an argument, on a little-endian machine.
fn load_argument(index: usize, half: usize) -> sock_filter {
    load(offset_of!(seccomp_data, args) + 8 * index + 4 * half)
}

fn give(result: u32) -> sock_filter {
    instruction(BPF_RET, result)
}

/// Runs `body` if the loaded value passes the test.
fn when(test: u32, value: u32, body: &[sock_filter]) -> Vec<sock_filter> {
    let jump = sock_filter { jf: body.len() as u8, ..instruction(BPF_JMP | test, value) };
    [&[jump], body].concat()
}

fn program() -> Vec<sock_filter> {
    let (ask, allow) = ([give(SECCOMP_RET_USER_NOTIF)], give(SECCOMP_RET_ALLOW));
    let ask_if =
        |argument: sock_filter, test, value| [vec![argument], when(test, value, &ask)].concat();
    let mut all = vec![load(offset_of!(seccomp_data, arch))];
    all.push(sock_filter { jt: 1, ..instruction(BPF_JMP | BPF_JEQ, ARCHITECTURE) });
    all.extend([give(NO_SUCH_CALL), load(offset_of!(seccomp_data, nr))]);
    all.extend(when(BPF_JGT, LAST_KNOWN_CALL, &[give(NO_SUCH_CALL)]));
    for number in ABSENT {
        all.extend(when(BPF_JEQ, number as u32, &[give(NO_SUCH_CALL)]));
    }
    for call in CALLS.iter().copied().flatten() {
        let tests = match call.when {
            When::Always => ask.into(),
            When::AnyBit(index, bits) => ask_if(load_argument(index, 0), BPF_JSET, bits),
            When::AtLeast(index, least) => ask_if(load_argument(index, 0), BPF_JGE, least),
            When::OneOf(index, values) => {
                values.iter().flat_map(|it| ask_if(load_argument(index, 0), BPF_JEQ, *it)).collect()
            }
            When::NotNull(index) => {
                [0, 1].map(|half| ask_if(load_argument(index, half), BPF_JGT, 0)).concat()
            }
        };
        all.extend(when(BPF_JEQ, call.number as u32, &[tests, vec![allow]].concat()));
    }
    all.push(allow);
    all
}

pub fn install() -> io::Result<OwnedFd> {
    // With this flag, of Linux 5.19, a signal does not interrupt a call that the keeper has taken.
    sys::install_filter(&program(), libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
        .or_else(|_| sys::install_filter(&program(), 0))
        .map_err(during("seccomp is refused"))
}
