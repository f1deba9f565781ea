//! The process itself.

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
