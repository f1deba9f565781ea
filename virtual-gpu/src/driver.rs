//! The driver: contexts, and the virtual memory behind expandable segments.
//!
//! A context's handle is its device's ordinal plus one.

use std::{
    cell::Cell,
    ffi::{c_char, c_int},
};

use cudarc::driver::sys::{CUresult, CUstreamCaptureMode};

use crate::{
    device::{NOT_SUPPORTED, cudaGetErrorString},
    exports::{OK, Status, Word, answer, answer_if_asked, answer_text, new_handle},
    machine::{
        ALIGNMENT, Allocation, CAPTURE_MODE, DEVICE, OUT_OF_MEMORY, address_space, machine, release,
    },
    memory::cudaMemGetInfo,
    properties::uuid,
    settings::{SETTINGS, device_count},
};

const INVALID_CONTEXT: Status = CUresult::CUDA_ERROR_INVALID_CONTEXT as _;
const CAPTURE_MODE_RELAXED: c_int = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as _;

thread_local! {
    static PUSHED: Cell<Option<c_int>> = const { Cell::new(None) };
}

/// Looks a driver function up by name, among this library's own exports.
fn entry_point(name: *const c_char, function: &mut Word, status: Option<&mut c_int>) -> Status {
    // SAFETY: both are C strings, and the first names this library, which stays loaded.
    *function = unsafe {
        libc::dlsym(
            libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD),
            name,
        )
    } as Word;
    answer_if_asked(status, (*function == 0).into())
}

export!("cudaGetDriverEntryPoint", (name: *const c_char, function: &mut Word, _flags: u64, status: Option<&mut c_int>) {
    entry_point(name, function, status)
});
export!(
    "cudaGetDriverEntryPointByVersion",
    (name: *const c_char, function: &mut Word, _version: u32, _flags: u64, status: Option<&mut c_int>) {
        entry_point(name, function, status)
    }
);

// Through this, `cuda.bindings` looks up every function that it knows.
export!(
    "cuGetProcAddress_v2",
    (name: *const c_char, function: &mut Word, _version: c_int, _flags: u64, status: Option<&mut c_int>) {
        entry_point(name, function, status)
    }
);

export!("cuDeviceGetCount", (count: &mut c_int) { answer(count, device_count() as c_int) });
export!("cuDeviceGet", (device: &mut c_int, ordinal: c_int) { answer(device, ordinal) });
export!("cuDeviceGetUuid", (out: &mut [u8; 16], device: c_int) { answer(out, uuid(device)) });
export!("cuDeviceGetName", (out: *mut c_char, room: c_int) { answer_text(out, room as usize, SETTINGS.gpu.model) });
export!("cuGetErrorString", (error: Status, text: &mut *const c_char) { answer(text, cudaGetErrorString(error)) });
export!("cuCtxGetCurrent", (context: &mut Word) { answer(context, DEVICE.get() as Word + 1) });

export!("cuDevicePrimaryCtxGetState", (device: c_int, flags: &mut u32, is_active: &mut c_int) {
    *flags = 0;
    answer(is_active, machine().has_context(device).into())
});
export!("cuDevicePrimaryCtxRetain", (context: &mut Word, device: c_int) {
    if machine().make_context(device) { answer(context, device as Word + 1) } else { OUT_OF_MEMORY }
});
export_all!(cuCtx [PushCurrent PushCurrent_v2], (context: Word) {
    PUSHED.set(Some(context as c_int - 1));
    OK
});
export_all!(cuCtx [PopCurrent PopCurrent_v2], (context: Option<&mut Word>) {
    answer_if_asked(context, PUSHED.take().map_or(0, |device| device as Word + 1))
});

// The name that `cuGetProcAddress` is asked for. It goes by the runtime's device.
export!("cuMemGetInfo", (free: &mut u64, total: &mut u64) { cudaMemGetInfo(free, total) });
export_all!(cuDevice [TotalMem TotalMem_v2], (bytes: &mut u64) { answer(bytes, SETTINGS.capacity) });

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64) -> Status {
    let Some(device) = PUSHED.get() else { return INVALID_CONTEXT };
    let mut machine = machine();
    if let Some(capture) = &mut machine.capture {
        // No source says that this call is safe during a capture, so the worst is assumed.
        capture.is_invalid |= CAPTURE_MODE.get() != CAPTURE_MODE_RELAXED;
    }
    *free = machine.free_bytes(device);
    answer(total, machine.capacity(device))
}

export!("cuMemGetAllocationGranularity", (size: &mut usize) { answer(size, ALIGNMENT) });

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(address: &mut Word, size: usize) -> Status {
    let Some(start) = address_space(size) else { return OUT_OF_MEMORY };
    machine().allocations.insert(start, Allocation { device: Some(DEVICE.get()), size });
    answer(address, start)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: Word) -> Status {
    if let Some(allocation) = machine().allocations.remove(&address) {
        release(address, allocation.size);
    }
    OK
}

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
struct Placement {
    kinds: [c_int; 3],
    device: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(handle: &mut Word, size: usize, placement: &Placement) -> Status {
    let mut machine = machine();
    if !machine.take(placement.device, size as u64) {
        return OUT_OF_MEMORY;
    }
    *handle = new_handle();
    machine.handles.insert(*handle, Allocation { device: Some(placement.device), size });
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: Word) -> Status {
    let mut machine = machine();
    if let Some(allocation) = machine.handles.remove(&handle) {
        machine.give_back(allocation);
    }
    OK
}

makes_handle!(cuModule [Load LoadData LoadDataEx GetFunction]);
no_result!(cu [
    Init CtxSetCurrent CtxSynchronize DevicePrimaryCtxRelease_v2 MemMap MemUnmap MemSetAccess
    MemsetD32Async StreamWriteValue32 ModuleUnload FuncSetAttribute FuncSetCacheConfig LaunchKernel
    LaunchKernelEx LaunchCooperativeKernel LogsUnregisterCallback
]);
export!("cuLogsRegisterCallback", (_callback: Word, _data: Word, handle: Option<&mut Word>) {
    answer_if_asked(handle, new_handle())
});
// NVIDIA's own libraries ask for undocumented tables of functions. NVRTC wants only a cache from
// here, and works without it.
export!("cuGetExportTable", (table: &mut Word) {
    *table = 0;
    NOT_SUPPORTED
});
// A tensor map is opaque, and only kernels read it.
export!("cuTensorMapEncodeTiled", (map: &mut [u8; 128]) { answer(map, [0; 128]) });
not_modelled!(NOT_SUPPORTED, cu [
    FuncGetAttribute PointerGetAttribute LinkAddData_v2 LinkComplete LinkCreate_v2
    MemGetAddressRange MemExportToShareableHandle MemImportFromShareableHandle
    MemRetainAllocationHandle MemGetAllocationPropertiesFromHandle
    MulticastAddDevice MulticastBindMem MulticastCreate MulticastUnbind
    CtxFromGreenCtx GreenCtxCreate GreenCtxDestroy GreenCtxStreamCreate
    DevSmResourceSplitByCount DeviceGetDevResource DevResourceGenerateDesc
]);
not_modelled!(NOT_SUPPORTED, cuFile [BufDeregister BufRegister HandleDeregister HandleRegister Read ReadAsync Write WriteAsync]);
