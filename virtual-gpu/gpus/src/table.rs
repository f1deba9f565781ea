//! The GPUs. Where logs disagree on a card's capacity, this is the lowest.
//!
//! Each row ends with the source of its capacity: a repository or an issue on GitHub, or in single
//! quotes, text from a log in a public repository there. Multiprocessors come from such logs too, or
//! from the card's published number of cores.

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
pub const GPUS: [Gpu; 97] = [
    gpu("T4", "Tesla T4", 14_913, (7, 5), 40, SMALL_CONTEXT), // Zheng-Chong/CatVTON#133
    gpu("P100-12GB", "Tesla P100-PCIE-12GB", 12_193, (6, 0), 56, CONTEXT), // '12194 MBytes (12786073600 bytes) (56) Multiprocessors'
    gpu("P100-16GB", "Tesla P100-PCIE-16GB", 16_269, (6, 0), 56, CONTEXT), // 'Tesla P100-PCIE-16GB, 16269MiB'
    gpu("P40", "Tesla P40", 22_905, (6, 1), 30, CONTEXT), // 'Tesla P40, compute capability 6.1, VMM: yes, VRAM: 22905 MiB'
    gpu("V100-16GB", "Tesla V100-SXM2-16GB", 16_130, (7, 0), 80, CONTEXT), // 'Tesla V100-SXM2-16GB, 16130.5MB'
    gpu("V100-32GB", "Tesla V100-PCIE-32GB", 32_510, (7, 0), 80, CONTEXT), // 'Tesla V100-PCIE-32GB, 32510.5MB'
    gpu("A30", "NVIDIA A30", 24_164, (8, 0), 56, CONTEXT), // unconfirmed, but below the nominal size: nvidia-smi prints 'NVIDIA A30, 24576 MiB'
    gpu("A100-40GB", "NVIDIA A100-SXM4-40GB", 40_339, (8, 0), 108, CONTEXT), // bottlerocket-os/bottlerocket#3873 and ekondis/mixbench#47
    gpu("A100-80GB", "NVIDIA A100-SXM4-80GB", 81_051, (8, 0), 108, LARGE_CONTEXT), // bottlerocket-os/bottlerocket#3873 and ekondis/mixbench#47
    gpu("A10G", "NVIDIA A10G", 22_587, (8, 6), 80, CONTEXT), // 'NVIDIA A10G, major=8, minor=6, total_memory=22587MB, multi_processor_count=80'
    gpu("A10", "NVIDIA A10", 22_589, (8, 6), 72, CONTEXT), // 'NVIDIA A10, 22.06 GB total'
    gpu("A40", "NVIDIA A40", 45_416, (8, 6), 84, CONTEXT), // 'NVIDIA A40, major=8, minor=6, total_memory=45416MB, multi_processor_count=84'
    gpu("L4", "NVIDIA L4", 22_518, (8, 9), 58, CONTEXT), // 'NVIDIA L4, 22331/22518 MB, 58MCU'
    gpu("L40S", "NVIDIA L40S", 45_373, (8, 9), 142, CONTEXT), // 'NVIDIA L40S (44.31 GiB each)'
    gpu("L40", "NVIDIA L40", 45_382, (8, 9), 142, CONTEXT), // 'NVIDIA L40, 44945/45382 MB, 142MCU'
    gpu("H100-PCIe", "NVIDIA H100 PCIe", 81_008, (9, 0), 114, LARGE_CONTEXT), // 'NVIDIA H100 PCIe, major=9, minor=0, total_memory=81008MB, multi_processor_count=114'
    gpu("H100", "NVIDIA H100 80GB HBM3", 81_079, (9, 0), 132, LARGE_CONTEXT), // 'NVIDIA H100 80GB HBM3, major=9, minor=0, total_memory=81079MB, multi_processor_count=132'
    gpu("H100-NVL", "NVIDIA H100 NVL", 95_320, (9, 0), 132, LARGE_CONTEXT), // 'NVIDIA H100 NVL, 95320MiB'
    gpu("H200", "NVIDIA H200", 143_156, (9, 0), 132, LARGE_CONTEXT), // 'NVIDIA H200, 143156MiB'
    gpu("B200", "NVIDIA B200", 182_631, (10, 0), 148, LARGE_CONTEXT), // 'NVIDIA B200, major=10, minor=0, total_memory=182631MB, multi_processor_count=148'
    gpu("GTX-1050", "NVIDIA GeForce GTX 1050", 1_998, (6, 1), 5, CONTEXT), // 'NVIDIA GeForce GTX 1050, 1998MiB'
    gpu("GTX-1050-Ti", "NVIDIA GeForce GTX 1050 Ti", 4_040, (6, 1), 6, CONTEXT), // '4040 MBytes (4236312576 bytes) ( 6) Multiprocessor'
    gpu("GTX-1060-3GB", "NVIDIA GeForce GTX 1060 3GB", 3_006, (6, 1), 9, CONTEXT), // its5Q/hashcat-benchmarks
    gpu("GTX-1060-6GB", "NVIDIA GeForce GTX 1060 6GB", 6_063, (6, 1), 10, CONTEXT), // its5Q/hashcat-benchmarks
    gpu("GTX-1070", "NVIDIA GeForce GTX 1070", 8_106, (6, 1), 15, CONTEXT), // its5Q/hashcat-benchmarks
    gpu("GTX-1070-Ti", "NVIDIA GeForce GTX 1070 Ti", 8_105, (6, 1), 19, CONTEXT), // its5Q/hashcat-benchmarks
    gpu("GTX-1080", "NVIDIA GeForce GTX 1080", 8_105, (6, 1), 20, CONTEXT), // its5Q/hashcat-benchmarks
    gpu("GTX-1080-Ti", "NVIDIA GeForce GTX 1080 Ti", 11_169, (6, 1), 28, CONTEXT), // siseci/hashcat-benchmark-comparison
    gpu("GTX-1650", "NVIDIA GeForce GTX 1650", 3_716, (7, 5), 14, CONTEXT), // 'NVIDIA GeForce GTX 1650, compute capability 7.5, VMM: yes, VRAM: 3716 MiB'
    gpu("GTX-1650-SUPER", "NVIDIA GeForce GTX 1650 SUPER", 3_878, (7, 5), 20, CONTEXT), // '3878 MBytes (4066574336 bytes) (20) Multiprocessors'
    gpu("GTX-1650-Ti", "NVIDIA GeForce GTX 1650 Ti", 3_717, (7, 5), 16, CONTEXT), // 'NVIDIA GeForce GTX 1650 Ti, 3.63 GiB, 16 SMs'
    gpu("GTX-1660", "NVIDIA GeForce GTX 1660", 5_751, (7, 5), 22, CONTEXT), // its5Q/hashcat-benchmarks
    gpu("GTX-1660-SUPER", "NVIDIA GeForce GTX 1660 SUPER", 5_746, (7, 5), 22, CONTEXT), // 'NVIDIA GeForce GTX 1660 SUPER, 5746 MiB'
    gpu("GTX-1660-Ti", "NVIDIA GeForce GTX 1660 Ti", 5_748, (7, 5), 24, CONTEXT), // 'GTX 1660 Ti, 5748 MiB total, 5522 MiB free'
    gpu("RTX-2060", "NVIDIA GeForce RTX 2060", 5_738, (7, 5), 30, CONTEXT), // 'NVIDIA GeForce RTX 2060, 5648/5738 MB, 30MCU'
    gpu("RTX-2060-12GB", "NVIDIA GeForce RTX 2060", 11_833, (7, 5), 34, CONTEXT), // 'NVIDIA GeForce RTX 2060, compute capability 7.5, VMM: yes, VRAM: 11833 MiB'
    gpu("RTX-2060-SUPER", "NVIDIA GeForce RTX 2060 SUPER", 7_965, (7, 5), 34, CONTEXT), // its5Q/hashcat-benchmarks
    gpu("RTX-2070", "NVIDIA GeForce RTX 2070", 7_782, (7, 5), 36, CONTEXT), // 'GPU 0: NVIDIA GeForce RTX 2070, 7782 MiB total'
    gpu("RTX-2070-SUPER", "NVIDIA GeForce RTX 2070 SUPER", 7_797, (7, 5), 40, CONTEXT), // 'RTX 2070 SUPER, 7797 MiB reported usable VRAM'
    gpu("RTX-2080", "NVIDIA GeForce RTX 2080", 7_949, (7, 5), 46, CONTEXT), // '7949 MBytes (8335327232 bytes) (46) Multiprocess'
    gpu("RTX-2080-SUPER", "NVIDIA GeForce RTX 2080 SUPER", 7_969, (7, 5), 48, CONTEXT), // 'NVIDIA GeForce RTX 2080 SUPER, 7025/7969 MB, 48MCU'
    gpu("RTX-2080-Ti", "NVIDIA GeForce RTX 2080 Ti", 10_823, (7, 5), 68, CONTEXT), // 'NVIDIA GeForce RTX 2080 Ti, 10823 MiB free'
    gpu("RTX-3050", "NVIDIA GeForce RTX 3050", 7_834, (8, 6), 20, CONTEXT), // 'NVIDIA GeForce RTX 3050, 7.65 GiB VRAM'
    gpu("RTX-3050-6GB", "NVIDIA GeForce RTX 3050", 5_803, (8, 6), 18, CONTEXT), // 'NVIDIA GeForce RTX 3050, compute capability 8.6, VMM: yes, VRAM: 5803 MiB'
    gpu("RTX-3060", "NVIDIA GeForce RTX 3060", 11_908, (8, 6), 28, CONTEXT), // 'NVIDIA GeForce RTX 3060, 11908MiB'
    gpu("RTX-3060-8GB", "NVIDIA GeForce RTX 3060", 7_833, (8, 6), 28, CONTEXT), // no log was found; as the RTX-3060-Ti
    gpu("RTX-3060-Ti", "NVIDIA GeForce RTX 3060 Ti", 7_833, (8, 6), 38, CONTEXT), // 'NVIDIA GeForce RTX 3060 Ti, 7833MiB'
    gpu("RTX-3070", "NVIDIA GeForce RTX 3070", 7_834, (8, 6), 46, CONTEXT), // 'NVIDIA GeForce RTX 3070, 7834 MiB'
    gpu("RTX-3070-Ti", "NVIDIA GeForce RTX 3070 Ti", 7_840, (8, 6), 48, CONTEXT), // 'RTX 3070 Ti, compute capability 8.6, VMM: yes, VRAM: 7840 MiB'
    gpu("RTX-3080", "NVIDIA GeForce RTX 3080", 9_888, (8, 6), 68, CONTEXT), // its5Q/hashcat-benchmarks
    gpu("RTX-3080-12GB", "NVIDIA GeForce RTX 3080", 11_910, (8, 6), 70, CONTEXT), // no log was found; as the RTX-3080-Ti
    gpu("RTX-3080-Ti", "NVIDIA GeForce RTX 3080 Ti", 11_910, (8, 6), 80, CONTEXT), // 'NVIDIA GeForce RTX 3080 Ti, 11910.625MB'
    gpu("RTX-3090", "NVIDIA GeForce RTX 3090", 24_115, (8, 6), 82, CONTEXT), // Jumperkables/cuda-benchmarking
    gpu("RTX-3090-Ti", "NVIDIA GeForce RTX 3090 Ti", 24_110, (8, 6), 84, CONTEXT), // 'NVIDIA GeForce RTX 3090 Ti, 24110MiB'
    gpu("RTX-4060", "NVIDIA GeForce RTX 4060", 7_782, (8, 9), 24, CONTEXT), // 'RTX 4060, compute capability 8.9, VMM: yes, VRAM: 7782 MiB'
    gpu("RTX-4060-Ti-16GB", "NVIDIA GeForce RTX 4060 Ti", 15_944, (8, 9), 34, CONTEXT), // 'RTX 4060 Ti, compute capability 8.9, VMM: yes, VRAM: 15944 MiB'
    gpu("RTX-4060-Ti-8GB", "NVIDIA GeForce RTX 4060 Ti", 7_806, (8, 9), 34, CONTEXT), // 'NVIDIA GeForce RTX 4060 Ti, 7806MiB'
    gpu("RTX-4070", "NVIDIA GeForce RTX 4070", 11_866, (8, 9), 46, CONTEXT), // 'RTX 4070, compute capability 8.9, VMM: yes, VRAM: 11866 MiB'
    gpu("RTX-4070-SUPER", "NVIDIA GeForce RTX 4070 SUPER", 11_891, (8, 9), 56, CONTEXT), // its5Q/hashcat-benchmarks
    gpu("RTX-4070-Ti", "NVIDIA GeForce RTX 4070 Ti", 12_007, (8, 9), 60, CONTEXT), // 'NVIDIA GeForce RTX 4070 Ti, 12007MiB'
    gpu("RTX-4070-Ti-SUPER", "NVIDIA GeForce RTX 4070 Ti SUPER", 15_934, (8, 9), 66, CONTEXT), // 'NVIDIA GeForce RTX 4070 Ti SUPER, major=8, minor=9, total_memory=15934MB, multi_processor_count=66'
    gpu("RTX-4080", "NVIDIA GeForce RTX 4080", 16_049, (8, 9), 76, CONTEXT), // 'NVIDIA GeForce RTX 4080, major=8, minor=9, total_memory=16049MB, multi_processor_count=76'
    gpu("RTX-4080-SUPER", "NVIDIA GeForce RTX 4080 SUPER", 15_937, (8, 9), 80, CONTEXT), // 'RTX 4080 SUPER, compute capability 8.9, VMM: yes, VRAM: 15937 MiB'
    gpu("RTX-4090", "NVIDIA GeForce RTX 4090", 24_081, (8, 9), 128, CONTEXT), // 'NVIDIA GeForce RTX 4090, 24081MiB'
    gpu("RTX-5060", "NVIDIA GeForce RTX 5060", 7_743, (12, 0), 30, CONTEXT), // 'Device: NVIDIA GeForce RTX 5060, 7,743 MiB, compute capability 12.0'
    gpu("RTX-5060-Ti-16GB", "NVIDIA GeForce RTX 5060 Ti", 15_825, (12, 0), 36, CONTEXT), // 'RTX 5060 Ti, compute capability 12.0, VMM: yes, VRAM: 15825 MiB'
    gpu("RTX-5060-Ti-8GB", "NVIDIA GeForce RTX 5060 Ti", 7_743, (12, 0), 36, CONTEXT), // no log was found; as the RTX-5060
    gpu("RTX-5070", "NVIDIA GeForce RTX 5070", 11_765, (12, 0), 48, CONTEXT), // 'NVIDIA GeForce RTX 5070, 11765/11765 MB'
    gpu("RTX-5070-Ti", "NVIDIA GeForce RTX 5070 Ti", 15_808, (12, 0), 70, CONTEXT), // 'RTX 5070 Ti, compute capability 12.0, VMM: yes, VRAM: 15808 MiB'
    gpu("RTX-5080", "NVIDIA GeForce RTX 5080", 15_840, (12, 0), 84, CONTEXT), // 'NVIDIA GeForce RTX 5080, 15840MiB'
    gpu("RTX-5090", "NVIDIA GeForce RTX 5090", 32_109, (12, 0), 170, CONTEXT), // 'RTX 5090, compute capability 12.0, VMM: yes, VRAM: 32109 MiB'
    gpu("RTX-3050-Laptop-4GB", "NVIDIA GeForce RTX 3050 Laptop GPU", 3_759, (8, 6), 16, CONTEXT), // 'GPU: NVIDIA GeForce RTX 3050 Laptop GPU, 3759 MiB'
    gpu("RTX-3050-Laptop-6GB", "NVIDIA GeForce RTX 3050 6GB Laptop GPU", 5_804, (8, 6), 20, CONTEXT), // 'NVIDIA GeForce RTX 3050 6GB Laptop GPU, 5804MiB'
    gpu("RTX-3050-Ti-Laptop", "NVIDIA GeForce RTX 3050 Ti Laptop GPU", 3_902, (8, 6), 20, CONTEXT), // 'NVIDIA GeForce RTX 3050 Ti Laptop GPU, 3902MiB'
    gpu("RTX-3060-Laptop", "NVIDIA GeForce RTX 3060 Laptop GPU", 5_795, (8, 6), 30, CONTEXT), // 'Total Amount Of Global memory: 5.66 MBytes (6076956672 bytes'
    gpu("RTX-3070-Laptop", "NVIDIA GeForce RTX 3070 Laptop GPU", 7_844, (8, 6), 40, CONTEXT), // 'RTX 3070 Laptop GPU, 7.66 GiB'
    gpu("RTX-3070-Ti-Laptop", "NVIDIA GeForce RTX 3070 Ti Laptop GPU", 7_850, (8, 6), 46, CONTEXT), // 'RTX 3070 Ti Laptop GPU, compute capability 8.6, VMM: yes, VRAM: 7850 MiB'
    gpu("RTX-3080-Laptop-16GB", "NVIDIA GeForce RTX 3080 Laptop GPU", 15_993, (8, 6), 48, CONTEXT), // '(NVIDIA GeForce RTX 3080 Laptop GPU, 15993MiB'
    gpu("RTX-3080-Laptop-8GB", "NVIDIA GeForce RTX 3080 Laptop GPU", 7_844, (8, 6), 48, CONTEXT), // no log was found; as the RTX-3070-Laptop
    gpu("RTX-3080-Ti-Laptop", "NVIDIA GeForce RTX 3080 Ti Laptop GPU", 15_993, (8, 6), 58, CONTEXT), // no log was found; as the RTX-3080-Laptop-16GB
    gpu("RTX-4050-Laptop", "NVIDIA GeForce RTX 4050 Laptop GPU", 5_772, (8, 9), 20, CONTEXT), // 'NVIDIA GeForce RTX 4050 Laptop GPU, 5772 MB'
    gpu("RTX-4060-Laptop", "NVIDIA GeForce RTX 4060 Laptop GPU", 7_806, (8, 9), 24, CONTEXT), // 'NVIDIA GeForce RTX 4060 Laptop GPU, 7806MiB'
    gpu("RTX-4070-Laptop", "NVIDIA GeForce RTX 4070 Laptop GPU", 7_782, (8, 9), 36, CONTEXT), // 'RTX 4070 Laptop GPU, compute capability 8.9, VMM: yes, VRAM: 7782 MiB'
    gpu("RTX-4080-Laptop", "NVIDIA GeForce RTX 4080 Laptop GPU", 11_876, (8, 9), 58, CONTEXT), // 'NVIDIA GeForce RTX 4080 Laptop GPU (11876 MiB, 11681 MiB free'
    gpu("RTX-4090-Laptop", "NVIDIA GeForce RTX 4090 Laptop GPU", 16_046, (8, 9), 76, CONTEXT), // 'NVIDIA GeForce RTX 4090 Laptop GPU, 15.67 GiB reported VRAM'
    gpu("RTX-5050-Laptop", "NVIDIA GeForce RTX 5050 Laptop GPU", 7_711, (12, 0), 20, CONTEXT), // 'NVIDIA GeForce RTX 5050 Laptop GPU (7.53 GB VRAM'
    gpu("RTX-5060-Laptop", "NVIDIA GeForce RTX 5060 Laptop GPU", 7_702, (12, 0), 26, CONTEXT), // 'NVIDIA GeForce RTX 5060 Laptop GPU, 7702/7702 MB (1925 MB allocatable), 26MCU'
    gpu("RTX-5070-Laptop", "NVIDIA GeForce RTX 5070 Laptop GPU", 7_705, (12, 0), 36, CONTEXT), // 'RTX 5070 Laptop GPU, compute capability 12.0, VMM: yes, VRAM: 7705 MiB'
    gpu("RTX-5070-Ti-Laptop", "NVIDIA GeForce RTX 5070 Ti Laptop GPU", 11_776, (12, 0), 46, CONTEXT), // 'NVIDIA GeForce RTX 5070 Ti Laptop GPU (11.50 GB VRAM'
    gpu("RTX-5080-Laptop", "NVIDIA GeForce RTX 5080 Laptop GPU", 15_842, (12, 0), 60, CONTEXT), // 'RTX 5080 Laptop GPU. Num GPUs = 1. Max memory: 15.471 GB. Platform: Linux.'
    gpu("RTX-5090-Laptop", "NVIDIA GeForce RTX 5090 Laptop GPU", 23_983, (12, 0), 82, CONTEXT), // 'RTX 5090 Laptop GPU, compute capability 12.0, VMM: yes, VRAM: 23983 MiB'
    gpu("Quadro-RTX-6000", "Quadro RTX 6000", 24_218, (7, 5), 72, CONTEXT), // 'name: Quadro RTX 6000 computeCapability: 7.5 coreClock: 1.77GHz coreCount: 72 deviceMemorySize: 23.65GiB'
    gpu("RTX-6000-Ada", "NVIDIA RTX 6000 Ada Generation", 45_496, (8, 9), 142, CONTEXT), // reported with ECC, and not confirmed; without it, 'RTX 6000 Ada Generation, 48520MiB'
    gpu("RTX-A4000", "NVIDIA RTX A4000", 14_993, (8, 6), 48, CONTEXT), // its5Q/hashcat-benchmarks, it seems with ECC
    gpu("RTX-A5000", "NVIDIA RTX A5000", 22_721, (8, 6), 64, CONTEXT), // 'NVIDIA RTX A5000, 22721MiB', it seems with ECC
    gpu("RTX-A6000", "NVIDIA RTX A6000", 48_676, (8, 6), 84, CONTEXT), // 'NVIDIA RTX A6000, major=8, minor=6, total_memory=48676MB'
    gpu("RTX-PRO-6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 97_250, (12, 0), 188, LARGE_CONTEXT), // 'NVIDIA RTX PRO 6000 Blackwell Server Edition, 97250 MB VRAM'
];
