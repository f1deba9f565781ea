//! Gets from a hook, which has no GIL, to a point where Python code may run.

use std::{
    ffi::{c_int, c_void},
    sync::OnceLock,
};

use pyo3::{ffi, prelude::*};

/// What to run there.
pub static AT_SAFE_POINT: OnceLock<fn(Python<'_>) -> PyResult<()>> = OnceLock::new();

/// Has the main thread call [`AT_SAFE_POINT`] between two of its bytecodes.
/// Returns false if Python's queue is full.
pub fn request_safe_point() -> bool {
    extern "C" fn trampoline(_: *mut c_void) -> c_int {
        // SAFETY: Python runs pending calls with the GIL held.
        let outcome = unsafe {
            Python::attach_unchecked(|py| {
                AT_SAFE_POINT.get().map_or(Ok(()), |run| run(py)).map_err(|error| error.restore(py))
            })
        };
        if outcome.is_ok() { 0 } else { -1 }
    }
    // SAFETY: both functions are documented to need no GIL.
    unsafe {
        ffi::Py_IsInitialized() != 0
            && ffi::Py_AddPendingCall(Some(trampoline), std::ptr::null_mut()) == 0
    }
}
