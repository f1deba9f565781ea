//! The GPUs. Where logs disagree on a card's capacity, this is the lowest.

use crate::{CONTEXT, Gpu, LARGE_CONTEXT, MIB, SMALL_CONTEXT};

const fn gpu(
    name: &'static str,
    model: &'static str,
    mib: u64,
    capability: (i32, i32),
    multiprocessors: i32,
    context: u64,
) -> Gpu {
    Gpu { name, model, capacity: mib * MIB, capability, multiprocessors, context }
}

#[rustfmt::skip]
pub const GPUS: [Gpu; 43] = [
    gpu("T4", "Tesla T4", 14_930, (7, 5), 40, SMALL_CONTEXT),
    gpu("V100-16GB", "Tesla V100-SXM2-16GB", 16_130, (7, 0), 80, CONTEXT),
    gpu("V100-32GB", "Tesla V100-PCIE-32GB", 32_510, (7, 0), 80, CONTEXT),
    gpu("RTX-2060", "NVIDIA GeForce RTX 2060", 5_917, (7, 5), 30, CONTEXT),
    gpu("RTX-2070", "NVIDIA GeForce RTX 2070", 7_982, (7, 5), 36, CONTEXT),
    gpu("RTX-2080", "NVIDIA GeForce RTX 2080", 7_949, (7, 5), 46, CONTEXT),
    gpu("RTX-2080-Ti", "NVIDIA GeForce RTX 2080 Ti", 10_823, (7, 5), 68, CONTEXT),
    gpu("RTX-3050", "NVIDIA GeForce RTX 3050", 7_885, (8, 6), 20, CONTEXT),
    gpu("RTX-3060", "NVIDIA GeForce RTX 3060", 11_931, (8, 6), 28, CONTEXT),
    gpu("RTX-3060-Ti", "NVIDIA GeForce RTX 3060 Ti", 7_972, (8, 6), 38, CONTEXT),
    gpu("RTX-3070", "NVIDIA GeForce RTX 3070", 7_819, (8, 6), 46, CONTEXT),
    gpu("RTX-3080", "NVIDIA GeForce RTX 3080", 10_002, (8, 6), 68, CONTEXT),
    gpu("RTX-3080-Ti", "NVIDIA GeForce RTX 3080 Ti", 11_910, (8, 6), 80, CONTEXT),
    gpu("RTX-3090", "NVIDIA GeForce RTX 3090", 24_238, (8, 6), 82, CONTEXT),
    gpu("RTX-4060", "NVIDIA GeForce RTX 4060", 7_782, (8, 9), 24, CONTEXT),
    gpu("RTX-4060-Ti-16GB", "NVIDIA GeForce RTX 4060 Ti", 15_944, (8, 9), 34, CONTEXT),
    gpu("RTX-4070", "NVIDIA GeForce RTX 4070", 11_873, (8, 9), 46, CONTEXT),
    gpu("RTX-4070-Ti", "NVIDIA GeForce RTX 4070 Ti", 12_007, (8, 9), 60, CONTEXT),
    gpu("RTX-4080", "NVIDIA GeForce RTX 4080", 16_049, (8, 9), 76, CONTEXT),
    gpu("RTX-4090", "NVIDIA GeForce RTX 4090", 24_091, (8, 9), 128, CONTEXT),
    gpu("RTX-5060-Ti-16GB", "NVIDIA GeForce RTX 5060 Ti", 15_841, (12, 0), 36, CONTEXT),
    gpu("RTX-5070", "NVIDIA GeForce RTX 5070", 11_774, (12, 0), 48, CONTEXT),
    gpu("RTX-5070-Ti", "NVIDIA GeForce RTX 5070 Ti", 15_858, (12, 0), 70, CONTEXT),
    gpu("RTX-5080", "NVIDIA GeForce RTX 5080", 15_880, (12, 0), 84, CONTEXT),
    gpu("RTX-5090", "NVIDIA GeForce RTX 5090", 32_101, (12, 0), 170, CONTEXT),
    gpu("RTX-A4000", "NVIDIA RTX A4000", 16_117, (8, 6), 48, CONTEXT),
    gpu("RTX-A5000", "NVIDIA RTX A5000", 24_114, (8, 6), 64, CONTEXT),
    gpu("RTX-A6000", "NVIDIA RTX A6000", 48_676, (8, 6), 84, CONTEXT),
    gpu("RTX-6000-Ada", "NVIDIA RTX 6000 Ada Generation", 48_539, (8, 9), 142, CONTEXT),
    gpu("RTX-PRO-6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 97_250, (12, 0), 188, LARGE_CONTEXT),
    gpu("A10", "NVIDIA A10", 22_516, (8, 6), 72, CONTEXT),
    gpu("A10G", "NVIDIA A10G", 22_587, (8, 6), 80, CONTEXT),
    gpu("A30", "NVIDIA A30", 24_164, (8, 0), 56, CONTEXT),
    gpu("A40", "NVIDIA A40", 45_416, (8, 6), 84, CONTEXT),
    gpu("L4", "NVIDIA L4", 22_518, (8, 9), 58, CONTEXT),
    gpu("L40S", "NVIDIA L40S", 45_373, (8, 9), 142, CONTEXT),
    gpu("A100-40GB", "NVIDIA A100-SXM4-40GB", 40_339, (8, 0), 108, CONTEXT),
    gpu("A100-80GB", "NVIDIA A100-SXM4-80GB", 81_051, (8, 0), 108, LARGE_CONTEXT),
    gpu("H100", "NVIDIA H100 80GB HBM3", 81_079, (9, 0), 132, LARGE_CONTEXT),
    gpu("H100-PCIe", "NVIDIA H100 PCIe", 81_008, (9, 0), 114, LARGE_CONTEXT),
    gpu("H100-NVL", "NVIDIA H100 NVL", 95_320, (9, 0), 132, LARGE_CONTEXT),
    gpu("H200", "NVIDIA H200", 143_156, (9, 0), 132, LARGE_CONTEXT),
    gpu("B200", "NVIDIA B200", 182_631, (10, 0), 148, LARGE_CONTEXT),
];
