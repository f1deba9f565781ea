//! Hooks into a libtorch that we were not compiled against.
//!
//! Every torch symbol is named in this folder. Hooks stay installed for the life of the process.
//! A device's blocks are seen at its allocator where that has hooks, and otherwise in the
//! [`results`] of operators.

mod arguments;
mod autograd;
mod caching_allocator;
mod cpu;
mod operators;
mod record_function;
mod results;
mod runtime;
mod scopes;
mod shapes;
mod storages;
mod stream_ordered;

use std::{path::Path, sync::OnceLock};

pub use autograd::{grad_enabled, nodes_made};
pub use operators::running_operator;
pub use results::follow;
pub use scopes::{learn_arguments, watch_nodes, watch_ops, watch_scopes};

use super::{
    observer::Observer,
    platform::{Library, TorchLibrary},
};

type Installed = Result<(), String>;

/// Installs what every recording needs, once. `operators` are the dispatcher's names, such as
/// `aten::add.Tensor`, and `interpreter` is the address of the function that runs Python's frames.
pub fn install<O: Observer>(folder: &Path, operators: &[String], interpreter: usize) -> Installed {
    static DONE: OnceLock<Installed> = OnceLock::new();
    let install = || {
        let torch = TorchLibrary::loaded(folder, "torch_cpu")?;
        autograd::find(&TorchLibrary::loaded(folder, "c10")?, &torch)?;
        operators::find(&torch, operators, interpreter);
        record_function::find(&torch)?;
        // Callbacks run in this order, and a block has to be known before it is read.
        results::add_callback::<O>();
        scopes::add_callbacks::<O>();
        Ok(())
    };
    DONE.get_or_init(install).clone()
}

/// An allocator, and the way in which it is watched.
#[derive(Clone, Copy, serde::Deserialize)]
pub enum Allocator {
    Cpu,
    /// CUDA's caching allocator, by its trace tracker. CUDA must be initialized.
    CachingByTracker,
    /// The same, by its reports to the profiler and its calls of CUDA.
    CachingByReports,
    /// `backend:cudaMallocAsync`.
    StreamOrdered,
}

/// Installs an allocator's hooks, once.
pub fn watch<O: Observer>(folder: &Path, allocator: Allocator) -> Installed {
    static DONE: [OnceLock<Installed>; 4] = [const { OnceLock::new() }; 4];
    let open = |name: &str| TorchLibrary::loaded(folder, name);
    let install = || {
        match allocator {
            Allocator::Cpu => cpu::install::<O>(&open("c10")?)?,
            Allocator::CachingByTracker => caching_allocator::track::<O>(&open("c10_cuda")?)?,
            Allocator::CachingByReports => caching_allocator::overhear::<O>(&open("c10_cuda")?)?,
            Allocator::StreamOrdered => stream_ordered::install::<O>(&open("c10_cuda")?)?,
        }
        let is_cpu = matches!(allocator, Allocator::Cpu);
        shapes::install(&open(if is_cpu { "torch_cpu" } else { "torch_cuda" })?)
    };
    DONE[allocator as usize].get_or_init(install).clone()
}
