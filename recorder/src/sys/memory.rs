//! Reads memory that is not Rust's.

/// Reads a field of a foreign structure.
///
/// # Safety
/// `base + offset` must be the address of an initialized `T`.
#[inline]
pub(super) unsafe fn read<T: Copy>(base: usize, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { ((base + offset) as *const T).read_unaligned() }
}
