//! The driver's view of a device, through its own library and NVML. With no driver there is none.

use std::ffi::{CStr, c_int};

use libloading::Library;
use nvml_wrapper::{Nvml, enums::device::UsedGpuMemory};

/// Not `libcuda.so`, which may be the toolkit's stub.
const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// Only a library that stands in for a GPU has this symbol.
const VIRTUAL: &str = "whyoom_virtual_gpu";
const CAPTURE_MODE_RELAXED: c_int = 2;

pub struct Driver {
    library: Library,
    nvml: Option<Nvml>,
    pub is_virtual: bool,
}

pub struct Reading {
    pub name: String,
    pub capacity: u64,
    pub used: u64,
    /// This process's use, if NVML can tell.
    pub ours: Option<u64>,
}

/// Calls a function of the driver's. `None` if it is missing or fails.
macro_rules! call {
    ($driver:expr, $name:literal $(, $argument:expr => $kind:ty)*) => {
        ($driver.library.get::<unsafe extern "C" fn($($kind),*) -> c_int>($name.as_bytes()).ok())
            .and_then(|function| (function($($argument),*) == 0).then_some(()))
    };
}

impl Driver {
    /// Call it only after torch has initialized CUDA: it never does so itself.
    pub fn load() -> Option<Self> {
        // SAFETY: torch has loaded this library already, and the symbol is not called.
        unsafe {
            let library = Library::new(LIBRARY).ok()?;
            let is_virtual = library.get::<unsafe extern "C" fn()>(VIRTUAL.as_bytes()).is_ok();
            Some(Driver { library, nvml: Nvml::init().ok(), is_virtual })
        }
    }

    /// Its major and minor number.
    pub fn compute_capability(&self, ordinal: u8) -> Option<(u32, u32)> {
        const MAJOR: c_int = 75;
        const MINOR: c_int = 76;
        let (mut device, mut major, mut minor) = (0, 0, 0);
        // SAFETY: these are the documented signatures.
        unsafe {
            call!(self, "cuDeviceGet", &mut device => &mut c_int, ordinal.into() => c_int)?;
            call!(self, "cuDeviceGetAttribute", &mut major => &mut u32, MAJOR => c_int, device => c_int)?;
            call!(self, "cuDeviceGetAttribute", &mut minor => &mut u32, MINOR => c_int, device => c_int)?;
        }
        Some((major, minor))
    }

    pub fn read(&self, ordinal: u8) -> Option<Reading> {
        let (mut device, mut flags, mut active) = (0, 0, 0);
        let (mut name, mut uuid) = ([0u8; 256], [0u8; 16]);
        // SAFETY: these are the documented signatures, and each buffer has the size that is expected.
        unsafe {
            call!(self, "cuDeviceGet", &mut device => &mut c_int, ordinal.into() => c_int)?;
            call!(self, "cuDevicePrimaryCtxGetState", device => c_int, &mut flags => &mut u32, &mut active => &mut c_int)?;
            call!(self, "cuDeviceGetName", name.as_mut_ptr() => *mut u8, 255 => c_int, device => c_int)?;
            call!(self, "cuDeviceGetUuid", &mut uuid => &mut [u8; 16], device => c_int)?;
        }
        let name = CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into();
        let managed = self.in_nvml(uuid);
        if active == 0 {
            // The program has no context there, and the driver's own figure would create one.
            let memory = managed?.memory_info().ok()?;
            let used = memory.total.saturating_sub(memory.free);
            return Some(Reading { name, capacity: memory.total, used, ours: Some(0) });
        }
        let (free, capacity) = self.free_and_total(device)?;
        let processes = managed.and_then(|device| device.running_compute_processes().ok());
        let ours = processes.into_iter().flatten().find_map(|one| match one.used_gpu_memory {
            UsedGpuMemory::Used(bytes) if one.pid == std::process::id() => Some(bytes),
            _ => None,
        });
        Some(Reading { name, capacity, used: capacity.saturating_sub(free), ours })
    }

    /// In the default mode, a call on any thread may invalidate the program's capture of a graph.
    fn free_and_total(&self, device: c_int) -> Option<(u64, u64)> {
        let (mut mode, mut context, mut free, mut total) = (CAPTURE_MODE_RELAXED, 0, 0, 0);
        // SAFETY: these are the documented signatures. The context is active, and every path pops
        // and releases it again, and restores the mode.
        unsafe {
            call!(self, "cuThreadExchangeStreamCaptureMode", &mut mode => &mut c_int)?;
            let retained = call!(self, "cuDevicePrimaryCtxRetain", &mut context => &mut usize, device => c_int);
            let read = retained.and_then(|()| {
                let read = call!(self, "cuCtxPushCurrent_v2", context => usize).and_then(|()| {
                    let read = call!(self, "cuMemGetInfo_v2", &mut free => &mut usize, &mut total => &mut usize);
                    call!(self, "cuCtxPopCurrent_v2", &mut context => &mut usize);
                    read
                });
                call!(self, "cuDevicePrimaryCtxRelease_v2", device => c_int);
                read
            });
            call!(self, "cuThreadExchangeStreamCaptureMode", &mut mode => &mut c_int);
            read.map(|()| (free as u64, total as u64))
        }
    }

    /// NVML numbers devices its own way, so they are matched by UUID.
    fn in_nvml(&self, uuid: [u8; 16]) -> Option<nvml_wrapper::Device<'_>> {
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let parts = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
        self.nvml.as_ref()?.device_by_uuid(format!("GPU-{}", parts.join("-"))).ok()
    }
}
