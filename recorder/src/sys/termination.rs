//! Lets a trace say that SIGTERM ended it, where a kill or a crash leaves no ending at all.
//!
//! If the program has no handler of its own, this one holds the signal back until the ending is
//! written, and then lets it end the process as usual. Python does not see it: `signal.getsignal`
//! still gives `SIG_DFL`, and `signal.signal` replaces it.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

/// The id of the process whose trace is being written, or 0.
static WRITER: AtomicU32 = AtomicU32::new(0);
static HAS_ARRIVED: AtomicBool = AtomicBool::new(false);

pub fn has_arrived() -> bool {
    HAS_ARRIVED.load(SeqCst)
}

/// The trace is closed, so the signal has nothing to wait for.
pub fn release() {
    WRITER.store(0, SeqCst);
}

#[cfg(not(unix))]
pub fn watch() {}

#[cfg(unix)]
pub fn watch() {
    WRITER.store(std::process::id(), SeqCst);
    // The kernel spares a container's first process the default action.
    if current_action() == libc::SIG_DFL && std::process::id() != 1 {
        // SAFETY: the handler makes only calls that are safe in one.
        unsafe { libc::signal(libc::SIGTERM, handle as *const () as libc::sighandler_t) };
    }
}

#[cfg(unix)]
fn current_action() -> libc::sighandler_t {
    // SAFETY: all zeros is a valid `sigaction`, and the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGTERM, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}

#[cfg(unix)]
extern "C" fn handle(signal: libc::c_int) {
    /// Writing takes about 30 ms, unless the interrupted thread holds the recorder's lock.
    const MOST_MILLISECONDS: u32 = 500;
    // A library that has replaced this handler may call it, and expects to live on.
    if current_action() != handle as *const () as libc::sighandler_t {
        return;
    }
    HAS_ARRIVED.store(true, SeqCst);
    for _ in (0..MOST_MILLISECONDS).take_while(|_| WRITER.load(SeqCst) == std::process::id()) {
        // SAFETY: with no descriptors, this only sleeps.
        unsafe { libc::poll(std::ptr::null_mut(), 0, 1) };
    }
    // SAFETY: both are safe in a handler. The signal is delivered as the handler returns.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
