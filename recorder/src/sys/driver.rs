//! What NVIDIA's driver says about a GPU, through cudarc and NVML. Both load it only at run time.

use std::{
    ffi::{CStr, c_int, c_void},
    ptr,
};

use cudarc::driver::sys::{
    self as cuda, CUdevice,
    CUdevice_attribute::{
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    },
    CUresult, CUstreamCaptureMode, CUuuid,
};
use nvml_wrapper::{Nvml, enums::device::UsedGpuMemory};

/// Every function that this file calls. cudarc panics on a missing one, so each is looked up first.
const FUNCTIONS: [&str; 11] = [
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetName",
    "cuDeviceGetUuid",
    "cuDevicePrimaryCtxGetState",
    "cuDevicePrimaryCtxRelease_v2",
    "cuDevicePrimaryCtxRetain",
    "cuMemGetInfo_v2",
    "cuThreadExchangeStreamCaptureMode",
];
/// Only the virtual GPU exports this function.
const VIRTUAL_GPU: &str = "whyoom_virtual_gpu";

/// Proof that cudarc has loaded the driver which torch uses, with all of [`FUNCTIONS`].
pub struct Driver {
    nvml: Option<Nvml>,
    pub is_virtual: bool,
}

/// A GPU's memory at one moment. Sizes are in bytes.
pub struct Reading {
    pub name: String,
    pub capacity: u64,
    /// By all processes together.
    pub used: u64,
    /// By this process, if NVML can tell.
    pub ours: Option<u64>,
}

fn succeeded(result: CUresult) -> Option<()> {
    (result == CUresult::CUDA_SUCCESS).then_some(())
}

/// The address of a function in the library that cudarc has chosen.
fn cudarcs_function(name: &str) -> Option<*mut c_void> {
    // SAFETY: loading the driver, or its stub, starts nothing. The function is not called.
    // `culib` panics only if there is no library, which is ruled out first.
    unsafe {
        cuda::is_culib_present().then_some(())?;
        cuda::culib().get::<*mut c_void>(name.as_bytes()).ok().map(|address| *address)
    }
}

/// cudarc tries `libcuda.so` before `libcuda.so.1`, which is the one that torch uses. The first may
/// be the CUDA toolkit's stub, which is only for linking. They are the same library if a function
/// has the same address in both.
#[cfg(unix)]
fn cudarc_has_torchs_driver() -> bool {
    // SAFETY: both names are C strings, and with RTLD_NOLOAD, nothing is loaded or run.
    let torchs = unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        (!driver.is_null()).then(|| libc::dlsym(driver, c"cuDeviceGet".as_ptr()))
    };
    torchs.is_some() && torchs == cudarcs_function("cuDeviceGet")
}

/// On Windows, the toolkit has no stub that could be loaded.
#[cfg(not(unix))]
fn cudarc_has_torchs_driver() -> bool {
    true
}

impl Driver {
    /// `None` if there is no usable driver. This never initializes CUDA, so call it only once torch has.
    pub fn load() -> Option<Self> {
        let has = |name: &str| cudarcs_function(name).is_some();
        (cudarc_has_torchs_driver() && FUNCTIONS.into_iter().all(has))
            .then(|| Driver { nvml: Nvml::init().ok(), is_virtual: has(VIRTUAL_GPU) })
    }

    fn device(&self, ordinal: u8) -> Option<CUdevice> {
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        succeeded(unsafe { cuda::cuDeviceGet(&mut device, ordinal.into()) }).map(|()| device)
    }

    /// The major and the minor number, such as (8, 6).
    pub fn compute_capability(&self, ordinal: u8) -> Option<(u32, u32)> {
        let device = self.device(ordinal)?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            succeeded(unsafe { cuda::cuDeviceGetAttribute(&mut value, which, device) })?;
            u32::try_from(value).ok()
        };
        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            .zip(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR))
    }

    pub fn read(&self, ordinal: u8) -> Option<Reading> {
        let device = self.device(ordinal)?;
        let (mut flags, mut has_context) = (0, 0);
        let (mut name, mut uuid) = ([0u8; 256], CUuuid { bytes: [0; 16] });
        // SAFETY: each pointer is to a local of the size that the call expects.
        unsafe {
            succeeded(cuda::cuDevicePrimaryCtxGetState(device, &mut flags, &mut has_context))?;
            succeeded(cuda::cuDeviceGetName(
                name.as_mut_ptr().cast(),
                name.len() as c_int - 1,
                device,
            ))?;
            succeeded(cuda::cuDeviceGetUuid(&mut uuid, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into();
        let in_nvml = self.nvml_device(uuid);
        if has_context == 0 {
            // Asking the driver for free memory would create a context, which takes hundreds of MiB.
            let memory = in_nvml?.memory_info().ok()?;
            let used = memory.total.saturating_sub(memory.free);
            return Some(Reading { name, capacity: memory.total, used, ours: Some(0) });
        }
        let (free, capacity) = self.free_and_total(device)?;
        let processes = in_nvml.and_then(|device| device.running_compute_processes().ok());
        let ours = processes.into_iter().flatten().find_map(|one| match one.used_gpu_memory {
            UsedGpuMemory::Used(bytes) if one.pid == std::process::id() => Some(bytes),
            _ => None,
        });
        Some(Reading { name, capacity, used: capacity.saturating_sub(free), ours })
    }

    /// For a device on which the program has a context already.
    ///
    /// The program may be capturing a CUDA graph, and in the default capture mode, a call on any
    /// thread may invalidate that. So this thread switches to the relaxed mode meanwhile.
    fn free_and_total(&self, device: CUdevice) -> Option<(u64, u64)> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let (mut context, mut free, mut total) = (ptr::null_mut(), 0, 0);
        // SAFETY: each pointer is to a local. Every path pops and releases the context again, and
        // restores the mode.
        unsafe {
            succeeded(cuda::cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let retained = succeeded(cuda::cuDevicePrimaryCtxRetain(&mut context, device));
            let read = retained.and_then(|()| {
                let read = succeeded(cuda::cuCtxPushCurrent_v2(context)).and_then(|()| {
                    let read = succeeded(cuda::cuMemGetInfo_v2(&mut free, &mut total));
                    cuda::cuCtxPopCurrent_v2(&mut context);
                    read
                });
                cuda::cuDevicePrimaryCtxRelease_v2(device);
                read
            });
            cuda::cuThreadExchangeStreamCaptureMode(&mut mode);
            read.map(|()| (free as u64, total as u64))
        }
    }

    /// NVML numbers devices in its own way, so they are matched by UUID.
    fn nvml_device(&self, uuid: CUuuid) -> Option<nvml_wrapper::Device<'_>> {
        let hex: String = uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let parts = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
        self.nvml.as_ref()?.device_by_uuid(format!("GPU-{}", parts.join("-"))).ok()
    }
}
