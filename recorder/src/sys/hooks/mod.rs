//! Hooks into a libtorch that we were not compiled against, on Linux x86-64.
//!
//! Every torch symbol is named in this folder. Hooks stay installed for the life of the process.

mod allocations;
mod arguments;
mod autograd;
mod library;
mod operators;
mod original;
mod scopes;
mod shapes;

use std::{path::Path, sync::OnceLock};

pub use allocations::attach_to_cuda_allocator;
pub use autograd::{grad_enabled, nodes_made};
pub use operators::running_operator;
pub use scopes::{learn_arguments, watch_ops, watch_scopes};

use self::{library::Library, original::redirect};
use super::observer::Observer;

/// Installs the hooks, once. `cuda` says whether the CUDA allocator's are needed too, and
/// `operators` are the dispatcher's names, such as `aten::add.Tensor`.
pub fn install<O: Observer>(
    libraries: &Path,
    cuda: bool,
    operators: &[String],
) -> Result<(), String> {
    static INSTALLED: OnceLock<Result<(), String>> = OnceLock::new();
    let install = || {
        let open = |name: &str| {
            Library::loaded(&libraries.join(name)).ok_or(format!("{name} is not loaded"))
        };
        let (c10, torch) = (open("libc10.so")?, open("libtorch_cpu.so")?);
        autograd::find(&c10, &torch)?;
        operators::find(&torch, operators)?;
        scopes::add_callbacks::<O>(&torch)?;
        if cuda {
            let c10_cuda = open("libc10_cuda.so")?;
            allocations::find_cuda_allocator(&c10_cuda)?;
            redirect(&c10_cuda, &allocations::cuda_hooks::<O>())?;
            redirect(&open("libtorch_cuda.so")?, &shapes::hooks())?;
        }
        redirect(&c10, &allocations::cpu_hooks::<O>())?;
        redirect(&torch, &shapes::hooks())
    };
    INSTALLED.get_or_init(install).clone()
}
