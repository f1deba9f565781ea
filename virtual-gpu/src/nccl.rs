//! NCCL, for a rank whose peers are not there. Collectives move nothing, and wait for nobody.

use std::{ffi::c_int, io::Write};

use cudarc::nccl::sys::ncclResult_t;

use crate::{
    exports::{OK, Status, Word, answer},
    machine::{DEVICE, machine},
    remarks,
    settings::SETTINGS,
};

const CUDA_ERROR: Status = ncclResult_t::ncclUnhandledCudaError as _;
const INVALID_USAGE: Status = ncclResult_t::ncclInvalidUsage as _;

/// A communicator differs from another only in its size and its rank, so its handle is those two
/// numbers, with the rank in this many low bits.
const RANK_BITS: u32 = 32;

#[repr(C)]
struct UniqueId([u8; 128]);

fn join(communicator: &mut Word, size: c_int, rank: c_int) -> Status {
    join_on(DEVICE.get(), communicator, size, rank)
}

fn join_on(device: c_int, communicator: &mut Word, size: c_int, rank: c_int) -> Status {
    let mut machine = machine();
    if size > 1 && SETTINGS.nccl > 0 && machine.have_communicator.insert(device) {
        remarks::estimated("the memory of NCCL");
        if !machine.take(device, SETTINGS.nccl) {
            let _ = writeln!(std::io::stderr(), "NCCL WARN Cuda failure 2 'out of memory'");
            return CUDA_ERROR;
        }
    }
    answer(communicator, (size as Word) << RANK_BITS | rank as Word)
}

export!("ncclGetUniqueId", (id: &mut UniqueId) { answer(id, UniqueId([1; 128])) });
export_all!(ncclCommInit [Rank RankConfig], (communicator: &mut Word, size: c_int, _id: UniqueId, rank: c_int) {
    join(communicator, size, rank)
});
export!("ncclCommInitRankScalable", (communicator: &mut Word, size: c_int, rank: c_int) { join(communicator, size, rank) });

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitAll(
    communicators: *mut Word,
    size: c_int,
    devices: *const c_int,
) -> Status {
    let device = |rank: c_int| match devices.is_null() {
        true => rank,
        // SAFETY: the caller lists each rank's device.
        false => unsafe { *devices.add(rank as usize) },
    };
    // SAFETY: the caller gives room for one on each device.
    let all = unsafe { std::slice::from_raw_parts_mut(communicators, size as usize) };
    all.iter_mut()
        .zip(0..)
        .map(|(one, rank)| join_on(device(rank), one, size, rank))
        .max()
        .unwrap_or(OK)
}

// The new communicator keeps its parent's size. Only the other ranks could say how many have the
// same colour, and torch does not ask.
export!("ncclCommSplit", (parent: Word, colour: c_int, _key: c_int, communicator: &mut Word) {
    answer(communicator, if colour < 0 { 0 } else { parent })
});
export!("ncclCommCount", (communicator: Word, size: &mut c_int) { answer(size, (communicator >> RANK_BITS) as c_int) });
export!("ncclCommUserRank", (communicator: Word, rank: &mut c_int) { answer(rank, communicator as c_int) });
export!("ncclCommGetAsyncError", (_communicator: Word, error: &mut Status) { answer(error, OK) });
export!("ncclCommRegister", (_communicator: Word, address: Word, _size: usize, handle: &mut Word) { answer(handle, address) });
export!("ncclRedOpCreatePreMulSum", (operation: &mut c_int) { answer(operation, 0) });

no_result!(nccl [
    AllGather AllGatherConfig AllReduce AllReduceConfig AlltoAll AlltoAllConfig Bcast Broadcast
    BroadcastConfig Gather GatherConfig Reduce ReduceConfig ReduceScatter ReduceScatterConfig Send
    Recv GroupStart GroupEnd RedOpDestroy CommAbort CommDeregister CommDestroy CommFinalize
]);
not_modelled!(INVALID_USAGE, nccl [
    CommGetUniqueId CommGrow CommMemStats CommResume CommRevoke CommShrink CommSuspend CommWindowDeregister
    CommWindowRegister DevCommCreate DevCommDestroy GetLsaMultimemDevicePointer
    GetMultimemDeviceLeInfo GetPeerDeviceLeInfo GetPeerDevicePointer GroupSimulateEnd MemAlloc
    MemFree PutSignal SetEncryption Signal WaitSignal WinGetUserPtr
]);
