//! Turns the storages that operators show into allocations and frees, for a device whose allocator
//! has no hooks.

use whyoom_trace::{Dtype, Route};

use super::{
    events,
    state::{State, on_event},
    thread::THREAD,
};
use crate::sys::observer::{Argument, Owner, Request};

pub fn storage_is_seen(owner: Owner, bytes: u64, tensor: Argument, dtype: Dtype) {
    let Argument { storage, elements, dims } = tensor;
    let device = storage.device;
    if THREAD.with(|it| it.is_ours.get() || (it.is_rehearsals.get() && device.is_host())) {
        return;
    }
    let meet = |state: &mut State| {
        if state.owners.memory_of(owner.id()) == Some(storage) {
            return false;
        }
        release(state, owner.id());
        state.owners.resized_again().into_iter().for_each(|owner| release(state, owner));
        let total = state.journal.allocated(device) + bytes;
        if total > state.owners.checked_up_to(device) {
            end_resized(state);
            state.owners.set_checked(device, state.journal.allocated(device) + bytes);
        }
        state.routes.tell(&mut state.journal, device, Route::Operators);
        // A block that has no owner yet was listed as the recording began.
        let had_owner = state.owners.add(owner, storage);
        had_owner || state.journal.block_at(device, storage.address).is_none()
    };
    if on_event(meet) == Some(true) {
        // Of a view, the dimensions say nothing about its storage.
        let each = dtype.bytes().unwrap_or(1);
        let (is_whole, flat) =
            (dtype.bytes().is_none() || elements * each == bytes, [bytes / each]);
        let request = Request { device, stream: 0, requested: bytes, size: bytes };
        events::alloc(storage.address, request, Some((if is_whole { dims } else { &flat }, dtype)));
    }
}

pub fn storage_ends(owner: usize) {
    on_event(|state| {
        if let Some(storage) = state.owners.forget(owner) {
            events::note_free(state, storage.device, storage.address);
        }
    });
}

/// A storage may be emptied or resized with no operator, as FSDP does. So that such a one sets no
/// false peak, this is called before each marked rise, and before each search.
pub fn end_resized(state: &mut State) {
    state.owners.resized().into_iter().for_each(|owner| release(state, owner));
}

fn release(state: &mut State, owner: usize) {
    if let Some(storage) = state.owners.release(owner) {
        events::note_free(state, storage.device, storage.address);
    }
}
