//! NVIDIA's common GPUs, as CUDA describes them. `table.rs` has the sources.

mod names;
mod table;

pub use names::{named, recorded_as};
pub use table::GPUS;

const MIB: u64 = 1 << 20;

/// What a CUDA context and its kernels are assumed to take where nothing is known.
pub const CONTEXT: u64 = 512 * MIB;
/// Public OOM messages show 140 to 240 MiB on a T4, and about 750 MiB on an 80 GB card.
const SMALL_CONTEXT: u64 = 240 * MIB;
pub const LARGE_CONTEXT: u64 = 750 * MIB;
/// With NCCL, such messages show four times a context's size, so NCCL itself takes this many
/// contexts.
pub const NCCL_IN_CONTEXTS: u64 = 3;

/// Ampere. An earlier card emulates bfloat16, and attention then loses its fused kernels.
pub const FIRST_WITH_BFLOAT16: u32 = 8;

/// A model of GPU. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gpu {
    /// As `--gpu` takes it.
    pub name: &'static str,
    /// As `torch.cuda.get_device_name()` gives it.
    pub model: &'static str,
    /// What CUDA reports, which is less than nvidia-smi's figure, and varies a little by driver.
    pub capacity: u64,
    pub capability: (i32, i32),
    pub multiprocessors: i32,
    /// What a CUDA context is assumed to take on it.
    pub context: u64,
}

/// The limits of one multiprocessor, by which torch chooses kernels.
pub struct Chip {
    pub threads: i32,
    pub blocks: i32,
    pub shared_kib: i32,
    /// The part of the shared memory that CUDA reserves in each block.
    pub reserved_kib: i32,
}

impl Gpu {
    /// A card that the table lacks. It is taken to be of the RTX 30 series' generation, and of a
    /// middling size.
    pub fn unlisted(name: &'static str, capacity: u64) -> Self {
        Gpu {
            name,
            model: name,
            capacity,
            capability: (8, 6),
            multiprocessors: 64,
            context: CONTEXT,
        }
    }

    /// Whether one could move a program to it: it is no laptop's, and today's torch has kernels for it.
    pub fn is_worth_suggesting(&self) -> bool {
        self.capability >= (7, 5) && !self.name.contains("Laptop")
    }

    pub fn has_bfloat16(&self) -> bool {
        self.capability.0 as u32 >= FIRST_WITH_BFLOAT16
    }

    /// Whether a card with this capacity is of the same size. Drivers differ by up to a fiftieth.
    pub fn has_size(&self, capacity: u64) -> bool {
        self.capacity.abs_diff(capacity) < capacity / 50
    }

    pub fn chip(&self) -> Chip {
        let (threads, blocks, shared_kib, reserved_kib) = match self.capability {
            (6, 0) => (2048, 32, 64, 0),
            (6, _) | (7, 0) => (2048, 32, 96, 0),
            (7, _) => (1024, 16, 64, 0),
            (8, 0) => (2048, 32, 164, 1),
            (8, 6) => (1536, 16, 100, 1),
            (9 | 10, _) => (2048, 32, 228, 1),
            _ => (1536, 24, 100, 1),
        };
        Chip { threads, blocks, shared_kib, reserved_kib }
    }
}
