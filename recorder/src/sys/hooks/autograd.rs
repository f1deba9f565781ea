//! Autograd's thread-local state.

use super::{library::Library, original::Original};

static GRAD_ENABLED: Original = Original::new("_ZN3c108GradMode10is_enabledEv");
static PEEK_SEQUENCE_NUMBER: Original = Original::new("_ZN2at15sequence_number4peekEv");

pub fn find(c10: &Library, torch: &Library) -> Result<(), String> {
    GRAD_ENABLED.find(c10)?;
    PEEK_SEQUENCE_NUMBER.find(torch)
}

#[inline]
pub fn grad_enabled() -> bool {
    // SAFETY: it is `bool()`, and only reads a thread-local.
    GRAD_ENABLED.is_found() && unsafe { GRAD_ENABLED.get::<extern "C" fn() -> bool>()() }
}

/// How many autograd nodes the calling thread has made.
#[inline]
pub fn nodes_made() -> u64 {
    if !PEEK_SEQUENCE_NUMBER.is_found() {
        return 0;
    }
    // SAFETY: it is `uint64_t()`, and only reads a thread-local.
    unsafe { PEEK_SEQUENCE_NUMBER.get::<extern "C" fn() -> u64>()() }
}
