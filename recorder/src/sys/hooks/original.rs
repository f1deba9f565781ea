//! Finds torch's own functions, and redirects its calls of them to the hooks.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::library::Library;

/// One of torch's functions.
pub struct Original {
    pub name: &'static str,
    pub address: AtomicUsize,
}

impl Original {
    pub const fn new(name: &'static str) -> Self {
        Original { name, address: AtomicUsize::new(0) }
    }

    /// Looks the function up with `dlsym`. A call slot cannot be used, as it may not be bound yet.
    pub fn find(&self, library: &Library) -> Result<(), String> {
        library.exported(self.name).map(|address| self.address.store(address, Relaxed))
    }

    pub fn is_found(&self) -> bool {
        self.address.load(Relaxed) != 0
    }

    /// # Safety
    /// It must have been found, and `F` must be a function pointer with its signature.
    #[inline]
    pub unsafe fn get<F>(&self) -> F {
        // SAFETY: the caller's promise.
        unsafe { std::mem::transmute_copy(&self.address.load(Relaxed)) }
    }
}

/// One of torch's functions, and ours that stands in for it with the same signature.
pub struct Hook {
    pub original: &'static Original,
    pub replacement: usize,
    /// Whether recording would be wrong without it, and not merely poorer.
    pub required: bool,
}

/// Sends `caller`'s calls of each function to its hook.
pub fn redirect(caller: &Library, hooks: &[Hook]) -> Result<(), String> {
    let names: Vec<&str> = hooks.iter().map(|hook| hook.original.name).collect();
    for (hook, slots) in hooks.iter().zip(caller.slots(&names)?) {
        if slots.is_empty() {
            match hook.required {
                true => {
                    return Err(format!(
                        "this build of torch calls {} directly",
                        hook.original.name
                    ));
                }
                false => continue,
            }
        }
        hook.original.find(caller)?;
        for slot in slots {
            // SAFETY: a hook has its original's signature, which the mangled name fixes.
            unsafe { slot.redirect(hook.replacement)? };
        }
    }
    Ok(())
}
