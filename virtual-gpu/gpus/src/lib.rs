//! NVIDIA's common GPUs, as CUDA describes them. docs/rehearsing.md has the sources.

mod table;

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
    pub fn chip(&self) -> Chip {
        let (threads, blocks, shared_kib, reserved_kib) = match self.capability {
            (7, 0) => (2048, 32, 96, 0),
            (7, _) => (1024, 16, 64, 0),
            (8, 0) => (2048, 32, 164, 1),
            (8, 6) => (1536, 16, 100, 1),
            (9 | 10, _) => (2048, 32, 228, 1),
            _ => (1536, 24, 100, 1),
        };
        Chip { threads, blocks, shared_kib, reserved_kib }
    }
}

/// The part of a name that tells GPUs apart: `GeForce RTX4060Ti` gives `4060ti`.
fn words(name: &str) -> String {
    let bare = name.to_lowercase().replace([' ', '-', '_'], "");
    ["nvidia", "geforce", "tesla", "rtx"].iter().fold(bare, |bare, word| bare.replace(word, ""))
}

/// Finds a GPU by name. Case, spaces, dashes and brand names do not matter. For a family such as
/// `a100`, it takes the smallest member, since what fits that fits the others.
pub fn named(name: &str) -> Option<Gpu> {
    let wanted = words(name);
    let is_it = |gpu: &Gpu| words(gpu.name) == wanted || words(gpu.model) == wanted;
    let is_of_family = |gpu: &Gpu| {
        gpu.name
            .rsplit_once('-')
            .is_some_and(|(family, _)| !wanted.is_empty() && words(family) == wanted)
    };
    let with_unit = |gpu: &Gpu| words(gpu.name) == format!("{wanted}gb");
    let all = || GPUS.into_iter();
    all()
        .find(is_it)
        .or(all().find(with_unit))
        .or(all().filter(is_of_family).min_by_key(|gpu| gpu.capacity))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_forgiving() {
        let cases = [
            ("a100", "A100-40GB"),
            ("A100 80", "A100-80GB"),
            ("4090", "RTX-4090"),
            ("NVIDIA GeForce RTX 3080 Ti", "RTX-3080-Ti"),
            ("rtx3080", "RTX-3080"),
            ("tesla t4", "T4"),
            ("a10", "A10"),
        ];
        for (given, taken) in cases {
            assert_eq!(named(given).map(|gpu| gpu.name), Some(taken), "{given}");
        }
        for unknown in ["", "rtx", "A1", "GTX-1080"] {
            assert_eq!(named(unknown), None);
        }
    }

    #[test]
    fn each_gpu_is_found_by_its_own_name() {
        assert!(GPUS.iter().all(|&gpu| named(gpu.name) == Some(gpu)));
    }
}
