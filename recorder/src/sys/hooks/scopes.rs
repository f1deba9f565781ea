//! Follows torch's RecordFunction scopes: operators, backward nodes, the optimizer, the DataLoader.

use std::{
    ffi::{CStr, c_char},
    sync::OnceLock,
};

use super::{arguments, library::Library, original::Original};
use crate::sys::{memory::read, observer::Observer};

static ADD: Original = Original::new("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE");
static DISABLE: Original = Original::new("_ZN2at15disableCallbackEm");
static REENABLE: Original = Original::new("_ZN2at16reenableCallbackEm");
static NAME: Original = Original::new("_ZNK2at14RecordFunction4nameEv");

/// Indexes of `at::RecordScope`.
const FUNCTION: usize = 0;
const BACKWARD_FUNCTION: usize = 1;
const USER_SCOPE: usize = 7;

/// Where a RecordFunction has its sequence number, with libstdc++'s new and its old strings.
const SEQUENCE_NUMBER: [usize; 2] = [200, 176];

/// A start callback returns a `unique_ptr`. In the C++ ABI, it does so through a hidden first
/// argument.
type Start = extern "C" fn(&mut usize, usize) -> &mut usize;
type End = extern "C" fn(usize, usize);

/// `at::RecordFunctionCallback`.
#[repr(C)]
struct Callback {
    start: Start,
    end: Option<End>,
    sampling_probability: f64,
    scopes: [bool; 10],
    needs: [bool; 3],
}

/// torch's handles of our callbacks.
struct Handles {
    scopes: [u64; 2],
    ops: u64,
}

static HANDLES: OnceLock<Handles> = OnceLock::new();

/// Registers the callbacks with torch, switched off.
pub fn add_callbacks<O: Observer>(torch: &Library) -> Result<(), String> {
    [&NAME, &DISABLE, &REENABLE, &ADD].iter().try_for_each(|function| function.find(torch))?;
    let add = |scope: usize, start: Start, end: Option<End>| {
        let (scopes, needs) =
            (std::array::from_fn(|index| index == scope), [scope == FUNCTION, false, false]);
        let callback = Callback { start, end, sampling_probability: 1.0, scopes, needs };
        // SAFETY: it was found, has this signature, and takes torch's own lock.
        let handle = unsafe { ADD.get::<extern "C" fn(Callback) -> u64>()(callback) };
        switch(handle, false);
        handle
    };
    HANDLES.get_or_init(|| Handles {
        scopes: [
            add(BACKWARD_FUNCTION, node_starts::<O>, None),
            add(USER_SCOPE, scope_starts::<O>, Some(scope_ends::<O>)),
        ],
        ops: add(FUNCTION, op_starts::<O>, Some(op_ends::<O>)),
    });
    Ok(())
}

fn switch(handle: u64, on: bool) {
    // SAFETY: there is a handle only once both were found. They take torch's own lock.
    unsafe { (if on { &REENABLE } else { &DISABLE }).get::<extern "C" fn(u64)>()(handle) }
}

pub fn watch_scopes(on: bool) {
    HANDLES.get().iter().flat_map(|all| all.scopes).for_each(|handle| switch(handle, on));
}

/// Operator callbacks slow every operator down.
pub fn watch_ops(on: bool) {
    HANDLES.get().iter().for_each(|all| switch(all.ops, on));
}

/// Returns whether operators' arguments can be read. `concatenate` must call
/// `torch.cat([tensor, tensor], 0)`, and `tensor` is the addresses of that 7 × 13 CPU tensor's
/// `TensorImpl`, `StorageImpl` and data.
pub fn learn_arguments<E>(
    tensor: [usize; 3],
    concatenate: impl FnOnce() -> Result<(), E>,
) -> Result<bool, E> {
    arguments::expect(Some(tensor));
    watch_ops(true);
    let called = concatenate();
    watch_ops(false);
    arguments::expect(None);
    called.map(|()| arguments::are_readable())
}

/// # Safety
/// `scope` must be a RecordFunction that outlives the result.
unsafe fn name<'a>(scope: usize) -> &'a [u8] {
    // SAFETY: the method returns a C string that the RecordFunction owns.
    unsafe { CStr::from_ptr(NAME.get::<extern "C" fn(usize) -> *const c_char>()(scope)).to_bytes() }
}

extern "C" fn node_starts<O: Observer>(context: &mut usize, scope: usize) -> &mut usize {
    // SAFETY: torch passes a live RecordFunction, which is larger than either offset.
    let (name, numbers) =
        unsafe { (name(scope), SEQUENCE_NUMBER.map(|offset| read(scope, offset))) };
    O::node_starts(name, numbers);
    *context = 0;
    context
}

extern "C" fn scope_starts<O: Observer>(context: &mut usize, scope: usize) -> &mut usize {
    // SAFETY: torch passes a live RecordFunction.
    O::scope_starts(scope, unsafe { name(scope) });
    *context = 0;
    context
}

extern "C" fn scope_ends<O: Observer>(scope: usize, _: usize) {
    O::scope_ends(scope);
}

extern "C" fn op_starts<O: Observer>(context: &mut usize, scope: usize) -> &mut usize {
    // SAFETY: torch passes a live RecordFunction, and both are used before this returns.
    let (name, arguments) = unsafe { (name(scope), arguments::storages(scope)) };
    O::op_starts(scope, name, arguments);
    *context = 0;
    context
}

extern "C" fn op_ends<O: Observer>(scope: usize, _: usize) {
    O::op_ends(scope);
}
