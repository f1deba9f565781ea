//! Gets from a hook, which has no GIL, to a point where Python code may run.

use std::{
    ffi::{c_int, c_void},
    sync::OnceLock,
};

use pyo3::{ffi, prelude::*};

/// The function to run at that safe point.
pub static AT_SAFE_POINT: OnceLock<fn(Python<'_>) -> PyResult<()>> = OnceLock::new();

/// Has the main thread call [`AT_SAFE_POINT`] between two of its bytecodes.
/// Returns false if Python's queue is full.
pub fn request_safe_point() -> bool {
    extern "C" fn trampoline(_: *mut c_void) -> c_int {
        // SAFETY: Python runs pending calls with the GIL held.
        let result = unsafe {
            Python::attach_unchecked(|py| {
                AT_SAFE_POINT.get().map_or(Ok(()), |run| run(py)).map_err(|error| error.restore(py))
            })
        };
        if result.is_ok() { 0 } else { -1 }
    }
    // SAFETY: both functions are documented to need no GIL.
    unsafe {
        ffi::Py_IsInitialized() != 0
            && ffi::Py_AddPendingCall(Some(trampoline), std::ptr::null_mut()) == 0
    }
}

type EnterTracing = unsafe extern "C" fn(*mut ffi::PyThreadState);
static ENTER_TRACING: OnceLock<EnterTracing> = OnceLock::new();

/// `lookup` finds a function of the interpreter's C API by name.
pub fn prepare(lookup: impl Fn(&str) -> Option<usize>) {
    if let Some(address) = lookup("PyThreadState_EnterTracing") {
        // SAFETY: this is its documented signature.
        ENTER_TRACING
            .get_or_init(|| unsafe { std::mem::transmute::<usize, EnterTracing>(address) });
    }
}

/// Hides the calling thread from profilers and debuggers. Since 3.12 they may watch every thread,
/// except one that is marked as running a trace function. The mark lasts as long as the thread's
/// state.
pub fn hide_from_monitors(_: Python<'_>) {
    if let Some(enter) = ENTER_TRACING.get() {
        // SAFETY: the GIL is held, so this thread has a state.
        unsafe { enter(ffi::PyThreadState_Get()) }
    }
}
