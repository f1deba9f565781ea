//! Common GPUs, by the memory that CUDA reports for them.

const MIB: u64 = 1 << 20;

/// What a CUDA context and its kernels are assumed to take where nothing is known.
pub const CONTEXT: u64 = 512 * MIB;
/// Public OOM messages show 140 to 240 MiB on a T4, and about 750 MiB on an 80 GB card.
const SMALL_CONTEXT: u64 = 240 * MIB;
pub const LARGE_CONTEXT: u64 = 750 * MIB;

#[derive(Clone, Copy)]
pub struct Gpu {
    pub name: &'static str,
    /// Slightly under what the card reports, since that varies with the driver and with ECC.
    pub capacity: u64,
    pub context: u64,
}

const fn gpu(name: &'static str, mib: u64, context: u64) -> Gpu {
    Gpu { name, capacity: mib * MIB, context }
}

pub const GPUS: [Gpu; 12] = [
    gpu("RTX-4060", 7_700, CONTEXT),
    gpu("RTX-2080-Ti", 10_800, CONTEXT),
    gpu("RTX-3060", 11_800, CONTEXT),
    gpu("T4", 14_900, SMALL_CONTEXT),
    gpu("V100-16GB", 16_100, CONTEXT),
    gpu("L4", 22_400, CONTEXT),
    gpu("RTX-3090", 24_000, CONTEXT),
    gpu("RTX-4090", 24_000, CONTEXT),
    gpu("V100-32GB", 32_400, CONTEXT),
    gpu("A100-40GB", 40_300, CONTEXT),
    gpu("A100-80GB", 80_900, LARGE_CONTEXT),
    gpu("H100", 80_900, LARGE_CONTEXT),
];

/// Case, spaces and dashes do not matter.
pub fn named(name: &str) -> Option<Gpu> {
    let bare = |text: &str| text.to_lowercase().replace([' ', '-', '_'], "").replace("rtx", "");
    GPUS.into_iter().find(|gpu| bare(gpu.name) == bare(name))
}
