//! For `whyoom now PID`: gets into an idle Python, and pauses a busy one.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use pyo3::{ffi, prelude::*};

use super::process::spawn;

/// The main thread goes on after this long, whatever has become of the one that paused it.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Runs Python code on a new thread, and returns at once. gdb calls this, without the GIL.
///
/// # Safety
/// `code` must be a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn whyoom_run_python(code: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    let code = unsafe { CStr::from_ptr(code) }.to_owned();
    let run = move || {
        _ = Python::try_attach(|py| {
            py.run(&code, Some(&pyo3::types::PyDict::new(py)), None).is_ok()
        })
    };
    spawn("whyoom-attach", run).map_or(-1, |_| 0)
}

#[derive(Clone, Copy, PartialEq)]
enum MainThread {
    Free,
    AskedToPause,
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
        if *state == MainThread::AskedToPause {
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
    set(lock(), MainThread::AskedToPause);
    // SAFETY: `pause` is what that function takes.
    unsafe { ffi::Py_AddPendingCall(Some(pause), std::ptr::null_mut()) };
    py.detach(|| wait_while(MainThread::AskedToPause, Duration::from_secs_f64(seconds)));
}

#[pyfunction]
pub fn resume_main_thread() {
    set(lock(), MainThread::Free);
}
