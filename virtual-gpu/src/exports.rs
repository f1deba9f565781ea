//! What all the exported functions share, and macros for those that differ only in name.

use std::{
    ffi::{c_char, c_int},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

pub type Status = c_int;
/// A pointer or an integer that is not looked at, or a handle.
pub type Word = usize;

pub const OK: Status = 0;

/// Writes a function's result through the caller's pointer, and returns success.
pub fn answer<T>(out: &mut T, value: T) -> Status {
    *out = value;
    OK
}

/// For a result whose pointer may be null.
pub fn answer_if_asked<T>(out: Option<&mut T>, value: T) -> Status {
    out.map_or(OK, |out| answer(out, value))
}

pub fn new_handle() -> Word {
    static NEXT: AtomicUsize = AtomicUsize::new(0x10000);
    NEXT.fetch_add(64, Relaxed)
}

/// Writes a C string into a caller's buffer of `room` bytes.
pub fn answer_text(out: *mut c_char, room: usize, text: &str) -> Status {
    // SAFETY: the caller has said how large its buffer is.
    let out = unsafe { std::slice::from_raw_parts_mut(out.cast::<u8>(), room) };
    let length = text.len().min(room.saturating_sub(1));
    out.fill(0);
    out[..length].copy_from_slice(&text.as_bytes()[..length]);
    OK
}

macro_rules! export {
    ($name:expr, ($($argument:tt)*) $body:block) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            extern "C" fn function($($argument)*) -> $crate::exports::Status $body
        };
    };
}

/// Exports one function under several names. `[cublasS cublasD] * [gemm dot]` is all four.
macro_rules! export_all {
    ([$($prefix:ident)*] * $names:tt, $arguments:tt $body:block) => {
        $(export_all!($prefix $names, $arguments $body);)*
    };
    ($prefix:ident [$($name:ident)*], $arguments:tt $body:block) => {
        $(export!(concat!(stringify!($prefix), stringify!($name)), $arguments $body);)*
    };
}

/// Functions with no result on the host: they run a kernel, or set or destroy something.
macro_rules! no_result {
    ($($names:tt)*) => { export_all!($($names)*, () { $crate::exports::OK }); };
}

/// Functions whose only result is a new handle, through their first argument.
macro_rules! makes_handle {
    ($($names:tt)*) => {
        export_all!($($names)*, (handle: &mut $crate::exports::Word) {
            $crate::exports::answer(handle, $crate::exports::new_handle())
        });
    };
}
