//! NVML, as torch, the recorder and programs that log their GPU use it. A device's handle is its ordinal plus one.

use std::ffi::{CStr, c_char, c_int};

use crate::{
    device::DRIVER_VERSION,
    exports::{OK, Status, Word, answer, answer_text},
    machine::{DEVICE, machine},
    settings::{SETTINGS, visible},
};

const NOT_SUPPORTED: Status = 3;
const NOT_FOUND: Status = 6;
const TOO_SMALL: Status = 7;
/// The branch of NVIDIA's driver that has [`DRIVER_VERSION`].
const DRIVER_RELEASE: &str = "595.00";

fn ordinal(device: Word) -> c_int {
    device as c_int - 1
}

/// torch ignores entries of `CUDA_VISIBLE_DEVICES` from this count up, so the count covers them
/// all.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: &mut u32) -> Status {
    let chosen = visible().into_iter().flatten().take(SETTINGS.devices);
    let highest = chosen.filter_map(|entry| entry.parse::<u32>().ok()).max();
    answer(count, highest.map_or(0, |ordinal| ordinal + 1).max(SETTINGS.devices as u32))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: &mut Word) -> Status {
    // SAFETY: the caller gives a C string.
    let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
    let ordinal = uuid.rsplit('-').next().and_then(|end| Word::from_str_radix(end, 16).ok());
    ordinal.map_or(NOT_FOUND, |ordinal| answer(device, ordinal + 1))
}

export!("nvmlDeviceGetHandleByPciBusId_v2", (_id: Word, device: &mut Word) { answer(device, DEVICE.get() as Word + 1) });
export!("nvmlDeviceGetHandleByIndex_v2", (index: u32, device: &mut Word) { answer(device, index as Word + 1) });
export!("nvmlDeviceGetName", (_device: Word, out: *mut c_char, room: u32) { answer_text(out, room as usize, SETTINGS.gpu.model) });
export!("nvmlSystemGetCudaDriverVersion_v2", (version: &mut c_int) { answer(version, DRIVER_VERSION) });
export!("nvmlDeviceGetComputeRunningProcesses", (_device: Word, count: &mut u32) { answer(count, 0) });

#[repr(C)]
struct Process {
    id: u32,
    bytes: u64,
    instances: [u32; 2],
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    device: Word,
    count: &mut u32,
    out: *mut Process,
) -> Status {
    let us = if SETTINGS.container { 0 } else { std::process::id() };
    let all = [(us, machine().held(ordinal(device))), (1, SETTINGS.others)];
    let listed = &all[..if SETTINGS.namespace || SETTINGS.others == 0 { 1 } else { 2 }];
    if std::mem::replace(count, listed.len() as u32) < listed.len() as u32 {
        return TOO_SMALL;
    }
    for (index, &(id, bytes)) in listed.iter().enumerate() {
        // SAFETY: the caller has said that there is room.
        unsafe { out.add(index).write(Process { id, bytes, instances: [0; 2] }) };
    }
    OK
}

fn total_free_and_used(device: Word) -> [u64; 3] {
    let machine = machine();
    let (total, free) = (machine.capacity(ordinal(device)), machine.free_bytes(ordinal(device)));
    [total, free, total - free]
}

export!("nvmlDeviceGetMemoryInfo", (device: Word, memory: &mut [u64; 3]) {
    answer(memory, total_free_and_used(device))
});
// The fields are a version that the caller sets, and then the total, reserved, free and used bytes.
export!("nvmlDeviceGetMemoryInfo_v2", (device: Word, memory: &mut [u64; 5]) {
    let [total, free, used] = total_free_and_used(device);
    answer(memory, [memory[0], total, 0, free, used])
});

export!("nvmlDeviceGetUUID", (device: Word, out: *mut c_char, room: u32) {
    answer_text(out, room as usize, &format!("GPU-00000000-0000-0000-0000-{:012x}", ordinal(device)))
});
export!("nvmlDeviceGetIndex", (device: Word, index: &mut c_int) { answer(index, ordinal(device)) });
export!("nvmlDeviceGetCudaComputeCapability", (_device: Word, major: &mut c_int, minor: &mut c_int) {
    (*major, *minor) = SETTINGS.gpu.capability;
    OK
});
export_all!(nvmlSystemGet [DriverVersion NVMLVersion], (out: *mut c_char, room: u32) {
    answer_text(out, room as usize, DRIVER_RELEASE)
});
export!("nvmlSystemGetCudaDriverVersion", (version: &mut c_int) { answer(version, DRIVER_VERSION) });
export_all!(
    nvmlDeviceGet [GraphicsRunningProcesses GraphicsRunningProcesses_v3],
    (_device: Word, count: &mut u32) { answer(count, 0) }
);

// No kernel runs, so every gauge reads zero.
export!("nvmlDeviceGetUtilizationRates", (_device: Word, rates: &mut [u32; 2]) { answer(rates, [0; 2]) });
export_all!(
    nvmlDeviceGet [PowerUsage FanSpeed PerformanceState EnforcedPowerLimit PowerManagementLimit],
    (_device: Word, value: &mut u32) { answer(value, 0) }
);
export_all!(
    nvmlDeviceGet [Temperature ClockInfo MaxClockInfo],
    (_device: Word, _which: c_int, value: &mut u32) { answer(value, 0) }
);
export!("nvmlDeviceGetTotalEnergyConsumption", (_device: Word, value: &mut u64) { answer(value, 0) });

no_result!(nvml [Init Init_v2 InitWithFlags Shutdown]);
// A real card without NVLink gives the same answer.
export_all!(nvmlDeviceGet [NvLinkRemoteDeviceType NvLinkRemotePciInfo_v2 GpuFabricInfoV], () { NOT_SUPPORTED });
