//! What a device says about itself: one attribute at a time, or all at once in a `cudaDeviceProp`.

use std::{ffi::c_int, mem::offset_of};

use cudarc::{
    driver::sys::{CUdevice_attribute, CUdevice_attribute_enum::*},
    runtime::sys::cudaDeviceProp,
};

use crate::{
    device::NOT_SUPPORTED,
    exports::{OK, Status, answer},
    machine::fail,
    remarks,
    settings::SETTINGS,
};

/// `None` for one that is not modelled. The runtime and the driver number their attributes alike.
fn attribute(which: c_int, device: c_int) -> Option<c_int> {
    let (gpu, chip) = (SETTINGS.gpu, SETTINGS.gpu.chip());
    let usable_shared_kib = chip.shared_kib - chip.reserved_kib;
    let all = [
        (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64),
        (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, c_int::MAX),
        (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65_535),
        (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65_535),
        (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10),
        (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, usable_shared_kib << 10),
        (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, chip.shared_kib << 10),
        (CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK, chip.reserved_kib << 10),
        (CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, 64 << 10),
        (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 64 << 10),
        (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 64 << 10),
        (CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32),
        (CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu.multiprocessors),
        (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, chip.threads),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, chip.blocks),
        (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu.capability.0),
        (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu.capability.1),
        (CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device),
        (CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, 0),
        (CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, 0),
        (CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 0),
        // These four only tune speed, so every card gets the same. The clocks are in kHz.
        (CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1_500_000),
        (CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 1_500_000),
        (CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 384),
        (CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 32 << 20),
        // Features, as 1 or 0.
        (CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1),
        (CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS, 1),
        (CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1),
        (CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, 1),
        (CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 1),
        (CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1),
        (CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, 1),
        (CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, (gpu.capability.0 >= 9).into()),
        (CU_DEVICE_ATTRIBUTE_INTEGRATED, 0),
        (CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 0),
        (CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0),
        (CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, 0),
        (CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, 0),
    ];
    all.into_iter().find(|&(attribute, _)| attribute as c_int == which).map(|(_, value)| value)
}

export_all!([cuda cu] * [DeviceGetAttribute], (value: &mut c_int, which: c_int, device: c_int) {
    let Some(found) = attribute(which, device) else {
        remarks::refuse(format!("cudaDeviceGetAttribute({which})").leak());
        return fail(NOT_SUPPORTED);
    };
    answer(value, found)
});

// `cudaDeviceProp` has one layout in CUDA 12 and another in CUDA 13. This library serves both, and
// cudarc compiles only one at a time. So both are written out here, as pairs with these indexes, and
// each build checks the one that cudarc has. `./run test` builds once for each.
const CUDA_12: usize = 0;
const CUDA_13: usize = 1;
const CHECKED: usize = if cfg!(feature = "cuda-13") { CUDA_13 } else { CUDA_12 };

/// The offsets of a field, or of one item of a field that is an array of `int`.
macro_rules! offsets {
    ($field:ident $([$item:literal])?, $in_12:literal, $in_13:literal) => {{
        let offsets = [$in_12, $in_13];
        assert!(offsets[CHECKED] == offset_of!(cudaDeviceProp, $field) $(+ $item * size_of::<c_int>())?);
        offsets
    }};
}

const SIZES: [usize; 2] = [1032, 1008];
const _: () = assert!(SIZES[CHECKED] == size_of::<cudaDeviceProp>());
const NAME: [usize; 2] = offsets!(name, 0, 0);
const UUID: [usize; 2] = offsets!(uuid, 256, 256);
const CAPACITY: [usize; 2] = offsets!(totalGlobalMem, 288, 288);
/// The fields that hold an attribute. Each is an `int`, or a `size_t` whose low half is enough.
#[rustfmt::skip]
const ATTRIBUTES: [(CUdevice_attribute, [usize; 2]); 23] = [
    (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, offsets!(sharedMemPerBlock, 296, 296)),
    (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, offsets!(regsPerBlock, 304, 304)),
    (CU_DEVICE_ATTRIBUTE_WARP_SIZE, offsets!(warpSize, 308, 308)),
    (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, offsets!(maxThreadsPerBlock, 320, 320)),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, offsets!(maxThreadsDim, 324, 324)),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, offsets!(maxThreadsDim[1], 328, 328)),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, offsets!(maxThreadsDim[2], 332, 332)),
    (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, offsets!(maxGridSize, 336, 336)),
    (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, offsets!(maxGridSize[1], 340, 340)),
    (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, offsets!(maxGridSize[2], 344, 344)),
    (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, offsets!(major, 360, 360)),
    (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, offsets!(minor, 364, 364)),
    (CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, offsets!(multiProcessorCount, 388, 384)),
    (CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, offsets!(pciBusID, 584, 568)),
    (CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, offsets!(unifiedAddressing, 604, 588)),
    (CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, offsets!(memoryBusWidth, 612, 592)),
    (CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, offsets!(l2CacheSize, 616, 596)),
    (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, offsets!(maxThreadsPerMultiProcessor, 624, 604)),
    (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, offsets!(sharedMemPerMultiprocessor, 640, 624)),
    (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, offsets!(regsPerMultiprocessor, 648, 632)),
    (CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, offsets!(cooperativeLaunch, 688, 668)),
    (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, offsets!(sharedMemPerBlockOptin, 696, 672)),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, offsets!(maxBlocksPerMultiProcessor, 712, 688)),
];

fn describe(out: &mut [u8], device: c_int, version: usize) -> Status {
    out.fill(0);
    let mut put = |offsets: [usize; 2], bytes: &[u8]| {
        out[offsets[version]..][..bytes.len()].copy_from_slice(bytes);
    };
    put(NAME, SETTINGS.gpu.model.as_bytes());
    put(UUID, &uuid(device));
    put(CAPACITY, &SETTINGS.capacity.to_le_bytes());
    for (which, offsets) in ATTRIBUTES {
        put(offsets, &attribute(which as c_int, device).unwrap_or(0).to_le_bytes());
    }
    OK
}

/// A device's UUID is its ordinal, which lets NVML find the device again.
pub fn uuid(device: c_int) -> [u8; 16] {
    (device as u128).to_be_bytes()
}

/// CUDA 12's headers give the function this name.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties_v2(out: &mut [u8; SIZES[CUDA_12]], device: c_int) -> Status {
    describe(out, device, CUDA_12)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties(out: &mut [u8; SIZES[CUDA_13]], device: c_int) -> Status {
    describe(out, device, CUDA_13)
}
