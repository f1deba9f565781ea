//! What the report must admit: the functions that were refused, and the sizes that were estimated.

use std::{collections::BTreeSet, ffi::c_char, io::Write, sync::Mutex};

use crate::exports::{Status, answer_text};

/// Each is a `whyoom_trace::RemarkKind` and its subject.
static REMARKS: Mutex<BTreeSet<(&str, &str)>> = Mutex::new(BTreeSet::new());

fn is_new(kind: &'static str, subject: &'static str) -> bool {
    REMARKS.lock().is_ok_and(|mut all| all.insert((kind, subject)))
}

pub fn refuse(function: &'static str) {
    if is_new("Refused", function) {
        let _ = writeln!(std::io::stderr(), "whyoom: the virtual GPU does not model {function}.");
    }
}

/// Functions that say their name, and fail with their library's status for "not supported".
macro_rules! not_modelled {
    ($status:expr, [$($prefix:ident)*] * $names:tt) => { $(not_modelled!($status, $prefix $names);)* };
    ($status:expr, $prefix:ident [$($name:ident)*]) => {$(
        export!(concat!(stringify!($prefix), stringify!($name)), () {
            $crate::remarks::refuse(concat!(stringify!($prefix), stringify!($name)));
            $status
        });
    )*};
}

/// The real library would take memory for this, and only a real GPU shows how much.
pub fn left_out(what: &'static str) {
    is_new("LeftOut", what);
}

pub fn estimated(what: &'static str) {
    is_new("Estimated", what);
}

/// Writes the remarks, one on each line. The recorder also recognises the virtual GPU by this
/// symbol.
#[unsafe(no_mangle)]
extern "C" fn whyoom_virtual_gpu(out: *mut c_char, room: usize) -> Status {
    let all = REMARKS.lock().map(|all| all.clone()).unwrap_or_default();
    let lines: Vec<String> = all.iter().map(|(kind, what)| format!("{kind} {what}")).collect();
    answer_text(out, room, &lines.join("\n"))
}
