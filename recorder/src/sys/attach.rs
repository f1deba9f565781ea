//! For `whyoom now PID`: gets into an idle Python, and pauses a busy one.

use std::{
    ffi::{c_int, c_void},
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, ThreadId},
    time::Duration,
};

use pyo3::{ffi, prelude::*};

/// The main thread goes on after this long, whatever has become of the one that paused it.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Runs Python code on a new thread, and returns at once. gdb calls this, without the GIL.
///
/// A Python that is ending ends its other threads by unwinding them, which would abort the process at
/// a frame of `std::thread`'s or PyO3's. So this uses neither.
///
/// # Safety
/// `code` must be a C string that is never freed.
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
unsafe extern "C" fn whyoom_run_python(code: *mut c_void) -> c_int {
    type Start = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
    unsafe extern "C-unwind" {
        fn PyGILState_Ensure() -> c_int;
        fn PyGILState_Release(state: c_int);
        fn PyRun_SimpleString(code: *mut c_void) -> c_int;
        fn pthread_create(
            id: &mut libc::pthread_t,
            with: usize,
            start: Start,
            argument: *mut c_void,
        ) -> c_int;
    }
    unsafe extern "C-unwind" fn run(code: *mut c_void) -> *mut c_void {
        super::process::block_signals();
        // SAFETY: Python is running, and this thread has the GIL for the call.
        unsafe {
            libc::pthread_detach(libc::pthread_self());
            if ffi::Py_IsInitialized() != 0 {
                let state = PyGILState_Ensure();
                PyRun_SimpleString(code);
                PyGILState_Release(state);
            }
        }
        std::ptr::null_mut()
    }
    // SAFETY: the caller's promise.
    unsafe { pthread_create(&mut 0, 0, run, code) }
}

#[derive(Clone, Copy, PartialEq)]
enum MainThread {
    Free,
    /// By that thread. Under gevent it is the main one itself, which then has no need to pause.
    AskedToPause(ThreadId),
    Paused,
}

static STATE: Mutex<MainThread> = Mutex::new(MainThread::Free);
static CHANGED: Condvar = Condvar::new();

fn set(mut state: MutexGuard<'static, MainThread>, new: MainThread) {
    *state = new;
    CHANGED.notify_all();
}

fn lock() -> MutexGuard<'static, MainThread> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn wait_while(state: MainThread, longest: Duration) {
    drop(CHANGED.wait_timeout_while(lock(), longest, |now| *now == state));
}

/// Python calls this on the main thread, between two bytecodes. It is native, so that the program's
/// signal handlers run only afterwards, and raise their exceptions in the program's own code.
extern "C" fn pause(_: *mut c_void) -> c_int {
    let wait = || {
        let state = lock();
        if matches!(*state, MainThread::AskedToPause(by) if by != thread::current().id()) {
            set(state, MainThread::Paused);
            wait_while(MainThread::Paused, LONGEST_PAUSE);
        }
    };
    // SAFETY: Python runs pending calls with the GIL held.
    unsafe { Python::attach_unchecked(|py| py.detach(wait)) };
    0
}

/// Asks the main thread to pause at its next safe point, and waits that many seconds for it.
#[pyfunction]
pub fn pause_main_thread(py: Python<'_>, seconds: f64) {
    let asked = MainThread::AskedToPause(thread::current().id());
    set(lock(), asked);
    // SAFETY: `pause` is what that function takes.
    unsafe { ffi::Py_AddPendingCall(Some(pause), std::ptr::null_mut()) };
    py.detach(|| wait_while(asked, Duration::from_secs_f64(seconds)));
}

#[pyfunction]
pub fn resume_main_thread() {
    set(lock(), MainThread::Free);
}
