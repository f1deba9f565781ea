//! Hooks into a libtorch that we were not compiled against, on Linux x86-64.
//!
//! Every torch symbol is named here or in a file beside this one. Hooks stay installed for the
//! life of the process, and only pass calls on while nothing is being recorded.

mod allocations;
mod library;
mod scopes;
mod shapes;

use std::{
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

pub use allocations::attach_to_cuda_allocator;
use library::Library;
pub use scopes::{watch_ops, watch_scopes};

/// One of torch's functions.
struct Original {
    name: &'static str,
    address: AtomicUsize,
}

impl Original {
    const fn new(name: &'static str) -> Self {
        Original { name, address: AtomicUsize::new(0) }
    }

    /// By `dlsym`, since a slot may still hold the lazy binder's stub.
    fn find(&self, library: &Library) -> Result<(), String> {
        library.exported(self.name).map(|address| self.address.store(address, Relaxed))
    }

    fn is_found(&self) -> bool {
        self.address.load(Relaxed) != 0
    }

    /// # Safety
    /// It must have been found, and `F` must be a function pointer with its signature.
    #[inline]
    unsafe fn get<F>(&self) -> F {
        // SAFETY: the caller's promise.
        unsafe { std::mem::transmute_copy(&self.address.load(Relaxed)) }
    }
}

/// One of torch's functions, and ours that stands in for it with the same signature.
struct Hook {
    original: &'static Original,
    replacement: usize,
    /// Whether recording would be wrong without it, and not merely poorer.
    required: bool,
}

static GRAD_ENABLED: Original = Original::new("_ZN3c108GradMode10is_enabledEv");
static PEEK_SEQUENCE_NUMBER: Original = Original::new("_ZN2at15sequence_number4peekEv");

/// Installs the hooks, once. `cuda` says whether the CUDA allocator's are needed too.
pub fn install(libraries: &Path, cuda: bool) -> Result<(), String> {
    static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
    let install = || {
        let open = |name: &str| {
            Library::loaded(&libraries.join(name)).ok_or(format!("{name} is not loaded"))
        };
        let (c10, torch) = (open("libc10.so")?, open("libtorch_cpu.so")?);
        GRAD_ENABLED.find(&c10)?;
        PEEK_SEQUENCE_NUMBER.find(&torch)?;
        scopes::find(&torch)?;
        if cuda {
            let c10_cuda = open("libc10_cuda.so")?;
            allocations::find_cuda_allocator(&c10_cuda)?;
            redirect(&c10_cuda, &allocations::cuda_hooks())?;
            redirect(&open("libtorch_cuda.so")?, &shapes::hooks())?;
        }
        redirect(&c10, &allocations::cpu_hooks())?;
        redirect(&torch, &shapes::hooks())
    };
    OUTCOME.get_or_init(install).clone()
}

/// Sends `caller`'s calls of each function to its hook.
fn redirect(caller: &Library, hooks: &[Hook]) -> Result<(), String> {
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
