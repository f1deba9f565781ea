//! The runtime's devices, errors and kernels.

use std::ffi::{c_char, c_int};

use cudarc::runtime::sys::cudaError;

use crate::{
    exports::{OK, Status, Word, answer, answer_text},
    machine::{DEVICE, LAST_ERROR, OUT_OF_MEMORY, fail, machine},
    settings::{SETTINGS, device_count},
};

pub const NOT_SUPPORTED: Status = cudaError::cudaErrorNotSupported as _;
const NO_DEVICE: Status = cudaError::cudaErrorNoDevice as _;
const INVALID_DEVICE: Status = cudaError::cudaErrorInvalidDevice as _;
/// The driver claims to be CUDA 13.2's, since a driver runs every older runtime too.
pub const DRIVER_VERSION: c_int = 13_020;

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
    // Report the nearest architecture that torch is compiled for, which is the code that a real
    // card would run. CUB refuses any other number. Builds for CUDA 13 have nothing below 7.5.
    let compiled_for = match SETTINGS.gpu.capability {
        (..8, _) => 75,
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
