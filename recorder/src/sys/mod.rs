//! All of whyoom's `unsafe` code, behind small safe types.
#![allow(unsafe_code)]

pub mod driver;
pub mod frames;
pub mod interpreter;

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub mod hooks;

/// The hooks know one calling convention and one object format. Elsewhere there are none.
#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
pub mod hooks {
    const ELSEWHERE: &str = "the native hooks need Linux on x86-64";

    pub fn install(_: &std::path::Path, _: bool) -> Result<(), String> {
        Err(ELSEWHERE.into())
    }
    pub fn attach_to_cuda_allocator() -> Result<(), String> {
        Err(ELSEWHERE.into())
    }
    pub fn watch_scopes(_: bool) {}
    pub fn watch_ops(_: bool) {}
    pub fn grad_enabled() -> bool {
        false
    }
    pub fn nodes_made() -> u64 {
        0
    }
}

/// Reads a field of a foreign structure.
///
/// # Safety
/// `base + offset` must be the address of an initialized `T`.
#[inline]
unsafe fn read<T: Copy>(base: usize, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { ((base + offset) as *const T).read_unaligned() }
}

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

/// The process's resident memory, where the system tells.
pub fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? * 1024)
}
