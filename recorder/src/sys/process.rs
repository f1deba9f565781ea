//! Forks, threads, exit handlers and file descriptors of the process.

use std::{
    io,
    thread::{self, JoinHandle},
};

/// Runs the first function before each `fork()`, and the others after it in parent and child.
pub fn around_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    #[cfg(unix)]
    // SAFETY: the three are safe functions, and Python never unloads an extension module.
    unsafe {
        libc::pthread_atfork(Some(before), Some(parent), Some(child));
    }
    #[cfg(not(unix))]
    let _ = (before, parent, child);
}

/// Only glibc hands the status to an exit handler.
pub const KNOWS_EXIT_STATUS: bool = cfg!(all(target_os = "linux", target_env = "gnu"));

/// Calls `handler` with the exit status, after Python has shut down.
pub fn at_exit(handler: fn(i32)) {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::{c_int, c_void};
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        static HANDLER: std::sync::OnceLock<(u32, fn(i32))> = std::sync::OnceLock::new();
        extern "C" fn call(status: c_int, _: *mut c_void) {
            // A forked child inherits the registration.
            if let Some(&(_, handler)) = HANDLER.get().filter(|it| it.0 == std::process::id()) {
                let _ = std::panic::catch_unwind(|| handler(status & 0xFF));
            }
        }
        let _ = HANDLER.set((std::process::id(), handler));
        // SAFETY: `call` ignores its argument, and Python never unloads an extension module.
        unsafe { on_exit(call, std::ptr::null_mut()) };
    }
    let _ = handler;
}

/// Starts a thread that blocks all signals, so that each reaches one of the program's own threads.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    /// As much as Python's own threads have.
    const STACK_BYTES: usize = 8 << 20;
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(|| {
        block_signals();
        work()
    })
}

pub(super) fn block_signals() {
    #[cfg(unix)]
    // SAFETY: the set is filled before it is used, and only this thread's mask changes.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
    }
}

/// Gives this thread its own, empty table of file descriptors. The program then cannot close or
/// inherit what the thread opens, and the thread can never write to one of the program's files by a
/// reused number.
pub fn use_own_descriptors() {
    #[cfg(target_os = "linux")]
    // SAFETY: the thread owns no descriptor yet, and closes only its own table's copies.
    unsafe {
        // Docker forbids the second way, and kernels before 5.9 lack the first.
        if libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) != 0
            && libc::unshare(libc::CLONE_FILES) == 0
        {
            close_descriptors_from(0);
        }
    }
}

/// # Safety
/// Nothing may use a descriptor numbered `first` or higher afterwards, unless it opens it anew.
#[cfg(target_os = "linux")]
unsafe fn close_descriptors_from(first: i32) {
    let open = std::fs::read_dir("/proc/thread-self/fd").into_iter().flatten().flatten();
    let numbers: Vec<i32> =
        open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for number in numbers.into_iter().filter(|&number| number >= first) {
        // SAFETY: the caller's promise.
        unsafe { libc::close(number) };
    }
}

/// Runs `work` in a grandchild of this process, whose parent exits at once. So a program that later
/// replaces this process finds no child that it did not start. Returns whether it could fork.
#[cfg(target_os = "linux")]
pub fn run_detached(_: pyo3::Python<'_>, work: &dyn Fn()) -> bool {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use pyo3::ffi;
    // SAFETY: the GIL is held, and Python is told of the fork as `os.fork` would tell it. The command
    // has started no other thread. Neither new process returns to the owners of its descriptors.
    unsafe {
        ffi::PyOS_BeforeFork();
        let child = libc::fork();
        if child == 0 {
            block_signals();
            libc::setsid();
            if libc::fork() == 0 {
                ffi::PyOS_AfterFork_Child();
                // Whoever reads the command's output must not have to wait for this process too.
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
                libc::dup2(null, libc::STDIN_FILENO);
                libc::dup2(null, libc::STDOUT_FILENO);
                close_descriptors_from(libc::STDERR_FILENO + 1);
                let _ = catch_unwind(AssertUnwindSafe(work));
            }
            libc::_exit(0);
        }
        ffi::PyOS_AfterFork_Parent();
        if child > 0 {
            libc::waitpid(child, std::ptr::null_mut(), 0);
        }
        child > 0
    }
}

/// The watcher of `whyoom run` reads `/proc`, so other systems have no use for this.
#[cfg(not(target_os = "linux"))]
pub fn run_detached(_: pyo3::Python<'_>, _: &dyn Fn()) -> bool {
    false
}
