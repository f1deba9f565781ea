//! Names the operator that is running, by unwinding the native stack.
//!
//! Unwinding takes microseconds, but is needed only once for each site. Callbacks would cost time
//! at every operator, or if switched off, miss a site that first runs meanwhile.

use std::{
    ffi::{c_int, c_void},
    sync::OnceLock,
};

use rustc_hash::FxHashMap;

use super::library::Library;

/// Every operator is entered through `at::_ops::NAME::call`, or from Python's `torch.ops` reaches
/// `redispatch`.
const ENTRY_POINTS: &str = "_ZN2at4_ops";
/// The unwinding stops after this many frames. Several nested operators, with all their dispatch
/// layers, take fewer.
const DEEPEST: usize = 192;

struct Table {
    /// By the address of a function.
    names: FxHashMap<usize, String>,
    interpreter: usize,
}

static TABLE: OnceLock<Table> = OnceLock::new();

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: extern "C" fn(*mut c_void, &mut Walk) -> c_int,
        walk: &mut Walk,
    ) -> c_int;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
}

#[repr(C)]
struct Walk {
    depth: usize,
    /// The function of the outermost operator so far.
    operator: usize,
}

pub fn find(torch: &Library, operators: &[String]) -> Result<(), String> {
    // `aten::add.Tensor` is the struct `add_Tensor`.
    let by_struct: FxHashMap<String, &str> = (operators.iter())
        .filter_map(|full| {
            Some((full.strip_prefix("aten::")?.replace('.', "_"), full.split('.').next()?))
        })
        .collect();
    let name = |rest: &str| {
        let (length, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
        Some(by_struct.get(rest.get(..length.parse().ok()?)?)?.to_string())
    };
    let names = torch.exported_with(ENTRY_POINTS, name)?.into_iter().collect();
    // SAFETY: the name is a C string.
    let interpreter =
        unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"_PyEval_EvalFrameDefault".as_ptr()) };
    TABLE.get_or_init(|| Table { names, interpreter: interpreter as usize });
    Ok(())
}

/// The outermost operator that the innermost Python frame has called. If that frame has called
/// none, it may itself be an operator's kernel, as torch has one in Python for `bmm` on CUDA, and
/// the search goes on to the frame before it.
pub fn running_operator() -> Option<&'static str> {
    extern "C" fn visit(frame: *mut c_void, walk: &mut Walk) -> c_int {
        const GO_ON: c_int = 0;
        const STOP: c_int = 4;
        let Some(table) = TABLE.get() else { return STOP };
        // SAFETY: the unwinder has just passed this frame.
        let function = unsafe { _Unwind_GetRegionStart(frame) };
        if table.names.contains_key(&function) {
            walk.operator = function;
        }
        walk.depth += 1;
        let is_done = function == table.interpreter && walk.operator != 0;
        if is_done || walk.depth == DEEPEST { STOP } else { GO_ON }
    }
    let mut walk = Walk { depth: 0, operator: 0 };
    // SAFETY: it only reads this thread's stack, and the tables that exceptions use too.
    unsafe { _Unwind_Backtrace(visit, &mut walk) };
    TABLE.get()?.names.get(&walk.operator).map(String::as_str)
}
