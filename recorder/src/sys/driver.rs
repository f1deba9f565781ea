//! The driver's view of a device, through cudarc and NVML. With no driver there is none.

use std::{ffi::CStr, ptr};

use cudarc::driver::sys as cu;
use nvml_wrapper::{Nvml, enums::device::UsedGpuMemory};

/// cudarc panics on a missing symbol, so each is looked for first.
const SYMBOLS: [&str; 9] = [
    "cuDeviceGet",
    "cuDeviceGetName",
    "cuDeviceGetUuid",
    "cuDevicePrimaryCtxGetState",
    "cuDevicePrimaryCtxRetain",
    "cuDevicePrimaryCtxRelease_v2",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuMemGetInfo_v2",
];

/// Only a library that stands in for a GPU has this symbol.
const VIRTUAL: &[u8] = b"whyoom_virtual_gpu";

pub struct Driver {
    nvml: Option<Nvml>,
    pub is_virtual: bool,
}

pub struct Reading {
    pub name: String,
    pub capacity: u64,
    pub used: u64,
    /// This process's use and the others', if NVML lists this process.
    pub split: Option<(u64, u64)>,
}

impl Driver {
    /// Call it only after torch has initialized CUDA: it never does so itself.
    pub fn load() -> Option<Self> {
        // SAFETY: torch has loaded this library already, and the symbols are not called here.
        let complete = unsafe {
            cu::is_culib_present()
                && SYMBOLS
                    .iter()
                    .all(|name| cu::culib().get::<unsafe extern "C" fn()>(name.as_bytes()).is_ok())
        };
        // SAFETY: the library is loaded, and the symbol is not called.
        let is_virtual = || unsafe { cu::culib().get::<unsafe extern "C" fn()>(VIRTUAL).is_ok() };
        complete.then(|| Driver { nvml: Nvml::init().ok(), is_virtual: is_virtual() })
    }

    /// `None` for a device on which the program has no context: reading it would create one.
    pub fn read(&self, ordinal: u8) -> Option<Reading> {
        let ok = |result: cu::CUresult| result.result().ok();
        let (mut device, mut flags, mut active, mut context) = (0, 0, 0, ptr::null_mut());
        let (mut name, mut uuid) = ([0u8; 256], cu::CUuuid { bytes: [0; 16] });
        let (mut free, mut total) = (0, 0);
        // SAFETY: every pointer is to a local of the size that the call expects. The context is
        // retained only if it is active, and is popped and released again on every path.
        unsafe {
            ok(cu::cuDeviceGet(&mut device, ordinal.into()))?;
            ok(cu::cuDevicePrimaryCtxGetState(device, &mut flags, &mut active))
                .filter(|()| active != 0)?;
            ok(cu::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            ok(cu::cuDeviceGetUuid(&mut uuid, device))?;
            ok(cu::cuDevicePrimaryCtxRetain(&mut context, device))?;
            let read = ok(cu::cuCtxPushCurrent_v2(context)).and_then(|()| {
                let read = ok(cu::cuMemGetInfo_v2(&mut free, &mut total));
                let _ = cu::cuCtxPopCurrent_v2(&mut context);
                read
            });
            let _ = cu::cuDevicePrimaryCtxRelease_v2(device);
            read?;
        }
        Some(Reading {
            name: CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into(),
            capacity: total as u64,
            used: total.saturating_sub(free) as u64,
            split: self.split(uuid.bytes.map(|byte| u8::from_ne_bytes(byte.to_ne_bytes()))),
        })
    }

    /// NVML numbers devices its own way, so they are matched by UUID.
    fn split(&self, uuid: [u8; 16]) -> Option<(u64, u64)> {
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let parts = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
        let device = self.nvml.as_ref()?.device_by_uuid(format!("GPU-{}", parts.join("-"))).ok()?;
        let (mut ours, mut others) = (None, 0);
        for process in device.running_compute_processes().ok()? {
            match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) if process.pid == std::process::id() => {
                    ours = Some(bytes)
                }
                UsedGpuMemory::Used(bytes) => others += bytes,
                UsedGpuMemory::Unavailable => {}
            }
        }
        Some((ours?, others))
    }
}
