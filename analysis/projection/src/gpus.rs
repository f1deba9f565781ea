//! Common GPUs, by the memory that CUDA reports for them.

const MIB: u64 = 1 << 20;

/// What a CUDA context and its kernels are assumed to take where nothing was measured.
pub const CONTEXT: u64 = 512 * MIB;

/// Slightly under what the cards report, since that varies with the driver and with ECC.
pub const GPUS: [(&str, u64); 12] = [
    ("RTX-4060", 7_700 * MIB),
    ("RTX-2080-Ti", 10_800 * MIB),
    ("RTX-3060", 11_800 * MIB),
    ("T4", 14_900 * MIB),
    ("V100-16GB", 16_100 * MIB),
    ("L4", 22_400 * MIB),
    ("RTX-3090", 24_000 * MIB),
    ("RTX-4090", 24_000 * MIB),
    ("V100-32GB", 32_400 * MIB),
    ("A100-40GB", 40_300 * MIB),
    ("A100-80GB", 80_900 * MIB),
    ("H100", 80_900 * MIB),
];

/// Case, spaces and dashes do not matter.
pub fn capacity(name: &str) -> Option<u64> {
    let bare = |text: &str| text.to_lowercase().replace([' ', '-', '_'], "").replace("rtx", "");
    GPUS.iter().find(|(known, _)| bare(known) == bare(name)).map(|&(_, capacity)| capacity)
}
