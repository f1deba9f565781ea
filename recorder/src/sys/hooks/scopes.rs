//! Follows torch's RecordFunction scopes: operators, backward nodes, the optimizer, the DataLoader.

use std::{
    ffi::{CStr, c_char},
    sync::OnceLock,
};

use super::{Original, library::Library};
use crate::{record::scopes, sys::read};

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

/// A start callback returns a `unique_ptr`, which here means through a pointer given first.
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

pub fn find(torch: &Library) -> Result<(), String> {
    [&NAME, &DISABLE, &REENABLE, &ADD].iter().try_for_each(|function| function.find(torch))
}

/// Adds the callback at first use, and then turns it on or off.
fn switch(handle: &OnceLock<u64>, on: bool, scope: usize, start: Start, end: Option<End>) {
    if !ADD.is_found() {
        return;
    }
    let scopes = std::array::from_fn(|index| index == scope);
    let callback = Callback { start, end, sampling_probability: 1.0, scopes, needs: [false; 3] };
    // SAFETY: all three were found, have these signatures, and take torch's own lock.
    unsafe {
        let handle = *handle.get_or_init(|| ADD.get::<extern "C" fn(Callback) -> u64>()(callback));
        (if on { &REENABLE } else { &DISABLE }).get::<extern "C" fn(u64)>()(handle);
    }
}

pub fn watch_scopes(on: bool) {
    static HANDLES: [OnceLock<u64>; 2] = [OnceLock::new(), OnceLock::new()];
    switch(&HANDLES[0], on, BACKWARD_FUNCTION, node_starts, None);
    switch(&HANDLES[1], on, USER_SCOPE, scope_starts, Some(scope_ends));
}

/// Operator callbacks slow every op, so they are on only while there are names to learn.
pub fn watch_ops(on: bool) {
    static HANDLE: OnceLock<u64> = OnceLock::new();
    switch(&HANDLE, on, FUNCTION, op_starts, Some(op_ends));
}

/// # Safety
/// `scope` must be a RecordFunction that outlives the result.
unsafe fn name<'a>(scope: usize) -> &'a [u8] {
    // SAFETY: the method returns a C string that the RecordFunction owns.
    unsafe { CStr::from_ptr(NAME.get::<extern "C" fn(usize) -> *const c_char>()(scope)).to_bytes() }
}

extern "C" fn node_starts(context: &mut usize, scope: usize) -> &mut usize {
    // SAFETY: torch passes a live RecordFunction, which is larger than either offset.
    let (name, numbers) =
        unsafe { (name(scope), SEQUENCE_NUMBER.map(|offset| read(scope, offset))) };
    scopes::node_starts(name, numbers);
    *context = 0;
    context
}

extern "C" fn scope_starts(context: &mut usize, scope: usize) -> &mut usize {
    // SAFETY: torch passes a live RecordFunction.
    scopes::scope_starts(scope, unsafe { name(scope) });
    *context = 0;
    context
}

extern "C" fn scope_ends(scope: usize, _: usize) {
    scopes::scope_ends(scope);
}

extern "C" fn op_starts(context: &mut usize, scope: usize) -> &mut usize {
    // SAFETY: torch passes a live RecordFunction, and the name is used before this returns.
    scopes::op_starts(scope, || unsafe { name(scope) });
    *context = 0;
    context
}

extern "C" fn op_ends(scope: usize, _: usize) {
    scopes::op_ends(scope);
}
