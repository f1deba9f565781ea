//! The runtime's devices, their properties, errors and kernels.

use std::ffi::{c_char, c_int};

use crate::{
    exports::{OK, Status, Word, answer, answer_text},
    machine::{DEVICE, LAST_ERROR, OUT_OF_MEMORY, fail, machine},
    settings::{SETTINGS, device_count},
};

pub const NOT_SUPPORTED: Status = 801;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;
/// A driver runs every older runtime.
pub const DRIVER_VERSION: c_int = 13_020;

/// By `cudaDeviceAttr`, which the driver numbers alike.
pub fn attribute(which: c_int, device: c_int) -> Option<c_int> {
    let (gpu, chip) = (SETTINGS.gpu, SETTINGS.gpu.chip());
    Some(match which {
        // The most threads in a block, in all and along each axis; the most blocks along each.
        1..=3 => 1024,
        4 => 64,
        5 => c_int::MAX,
        6 | 7 => 65_535,
        // Shared memory in a block, without and with opting in; in a multiprocessor; reserved.
        8 => 48 << 10,
        97 => (chip.shared_kib - chip.reserved_kib) << 10,
        81 => chip.shared_kib << 10,
        111 => chip.reserved_kib << 10,
        // Constant memory; registers in a block and in a multiprocessor; the warp's size.
        9 | 12 | 82 => 64 << 10,
        10 => 32,
        16 => gpu.multiprocessors,
        39 => chip.threads,
        106 => chip.blocks,
        75 => gpu.capability.0,
        76 => gpu.capability.1,
        33 => device,
        // Two clocks in kHz, the bus's width and the L2 cache, which only tune speed.
        13 | 36 => 1_500_000,
        37 => 384,
        38 => 32 << 20,
        // Mapped host memory, concurrent kernels, unified addresses, cooperative launches, and
        // virtual memory.
        19 | 31 | 41 | 95 | 102 => 1,
        120 => (gpu.capability.0 >= 9).into(),
        // Integrated; the compute mode; PCI numbers; RDMA, fabrics and multicast.
        18 | 20 | 34 | 50 | 110 | 116 | 128 | 132 => 0,
        _ => return None,
    })
}

export_all!([cuda cu] * [DeviceGetAttribute], (value: &mut c_int, which: c_int, device: c_int) {
    let Some(found) = attribute(which, device) else {
        crate::remarks::refuse(format!("cudaDeviceGetAttribute({which})").leak());
        return fail(NOT_SUPPORTED);
    };
    answer(value, found)
});

/// The attributes in a `cudaDeviceProp`, and their offsets in CUDA 12 and in CUDA 13. Each is an
/// `int`, or the low half of a `size_t`.
#[rustfmt::skip]
const PROPERTIES: [(c_int, [usize; 2]); 23] = [
    (8, [296, 296]), (12, [304, 304]), (10, [308, 308]), (1, [320, 320]), (2, [324, 324]),
    (3, [328, 328]), (4, [332, 332]), (5, [336, 336]), (6, [340, 340]), (7, [344, 344]),
    (75, [360, 360]), (76, [364, 364]), (16, [388, 384]), (33, [584, 568]), (41, [604, 588]),
    (37, [612, 592]), (38, [616, 596]), (39, [624, 604]), (81, [640, 624]), (82, [648, 632]),
    (95, [688, 668]), (97, [696, 672]), (106, [712, 688]),
];
const UUID_AT: usize = 256;
const CAPACITY_AT: usize = 288;

fn describe(out: &mut [u8], device: c_int, version: usize) -> Status {
    out.fill(0);
    let mut put = |at: usize, bytes: &[u8]| out[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, SETTINGS.gpu.model.as_bytes());
    put(UUID_AT, &uuid(device));
    put(CAPACITY_AT, &SETTINGS.capacity.to_le_bytes());
    for (which, at) in PROPERTIES {
        put(at[version], &attribute(which, device).unwrap_or(0).to_le_bytes());
    }
    OK
}

pub fn uuid(device: c_int) -> [u8; 16] {
    (device as u128).to_be_bytes()
}

/// CUDA 12's headers give the function this name.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties_v2(out: &mut [u8; 1032], device: c_int) -> Status {
    describe(out, device, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties(out: &mut [u8; 1008], device: c_int) -> Status {
    describe(out, device, 1)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceCount(count: &mut c_int) -> Status {
    *count = device_count() as c_int;
    if *count == 0 { fail(NO_DEVICE) } else { OK }
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDevice(device: &mut c_int) -> Status {
    answer(device, DEVICE.get())
}

#[unsafe(no_mangle)]
extern "C" fn cudaSetDevice(device: c_int) -> Status {
    if device as usize >= device_count() {
        return fail(INVALID_DEVICE);
    }
    if !machine().make_context(device) {
        return fail(OUT_OF_MEMORY);
    }
    DEVICE.set(device);
    OK
}

export_all!([cuda cu] * [DriverGetVersion], (version: &mut c_int) { answer(version, DRIVER_VERSION) });
export!("cudaDeviceCanAccessPeer", (can: &mut c_int) { answer(can, 0) });
export!("cudaDeviceGetPCIBusId", (out: *mut c_char, room: c_int, device: c_int) {
    answer_text(out, room as usize, &format!("0000:{device:02x}:00.0"))
});
export!("cudaPeekAtLastError", () { LAST_ERROR.get() });
export!("cudaGetLastError", () { LAST_ERROR.take() });

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(error: Status) -> *const c_char {
    cudaGetErrorString(error)
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaGetErrorString(error: Status) -> *const c_char {
    let text = match error {
        OK => c"no error",
        OUT_OF_MEMORY => c"out of memory",
        NO_DEVICE => c"no CUDA-capable device is detected",
        INVALID_DEVICE => c"invalid device ordinal; give `whyoom rehearse` more --gpus",
        NOT_SUPPORTED => c"operation not supported by whyoom's virtual GPU",
        _ => c"an error of whyoom's virtual GPU",
    };
    text.as_ptr()
}

/// The start of a `cudaFuncAttributes`. Callers clear the rest, or do not read it.
#[repr(C)]
struct Kernel {
    memory: [usize; 3],
    most_threads: c_int,
    registers: c_int,
    versions: [c_int; 2],
    cache_mode: c_int,
    most_dynamic_shared: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn cudaFuncGetAttributes(out: &mut Kernel) -> Status {
    // A card runs the nearest code that torch was compiled for, and CUB refuses any other number.
    let compiled_for = match SETTINGS.gpu.capability {
        (7, 5..) => 75,
        (8, 6..) => 86,
        (major, _) => 10 * major,
    };
    let kernel = Kernel {
        memory: [0; 3],
        most_threads: 1024,
        registers: 32,
        versions: [compiled_for; 2],
        cache_mode: 0,
        most_dynamic_shared: 48 << 10,
    };
    answer(out, kernel)
}

export_all!(
    [cuda cu] * [OccupancyMaxActiveBlocksPerMultiprocessor OccupancyMaxActiveBlocksPerMultiprocessorWithFlags],
    (blocks: &mut c_int, _kernel: Word, threads: c_int) {
        let chip = SETTINGS.gpu.chip();
        answer(blocks, (chip.threads / threads.max(1)).clamp(1, chip.blocks))
    }
);

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary() -> &'static Word {
    &0
}

export!("__cudaPopCallConfiguration", (grid: &mut [u32; 3], block: &mut [u32; 3], shared: &mut usize, stream: &mut Word) {
    (*grid, *block, *shared) = ([1; 3], [1; 3], 0);
    answer(stream, 0)
});

makes_handle!(__cuda[GetKernel]);
no_result!(__cuda [
    LaunchKernel PushCallConfiguration RegisterFatBinaryEnd RegisterFunction RegisterVar
    UnregisterFatBinary InitModule
]);
no_result!(cuda [
    LaunchKernel LaunchKernelExC LaunchCooperativeKernel FuncSetAttribute FuncSetCacheConfig
    KernelSetAttributeForDevice DeviceEnablePeerAccess ProfilerStart ProfilerStop
]);
not_modelled!(fail(NOT_SUPPORTED), cudaLibrary [
    GetGlobal GetKernel GetKernelCount GetManaged GetUnifiedFunction LoadData LoadFromFile Unload
]);
