//! Reads the calling thread's Python frames without the GIL.
//!
//! Taking the GIL inside an allocator hook deadlocks against another thread's
//! `memory_allocated()`. It is not needed: a thread's own frames cannot change while it is in a
//! hook, and they keep their code objects alive.

use std::{
    ffi::{CStr, c_char, c_int},
    marker::PhantomData,
    sync::OnceLock,
};

use pyo3::{ffi, prelude::*};

use super::memory::read;

/// Byte offsets into CPython's private structures, on 64-bit builds with a GIL.
#[derive(Clone, Copy)]
struct Layout {
    /// From the thread state to its newest frame, through a `_PyCFrame` where there is one.
    thread_frame: usize,
    cframe_frame: Option<usize>,
    previous: usize,
    code: usize,
    instruction: usize,
    owner: Option<usize>,
    locals: usize,
    /// Where a code object's instructions start. A 3.10 frame stores an index, and needs no such
    /// offset.
    bytecode: Option<usize>,
    /// Where a code object has its file name. The function's name is in the next word.
    filename: usize,
    linetable: usize,
    /// Where a compact string's characters start: ASCII, then any other.
    characters: [usize; 2],
    /// From a frame object to the interpreter's frame. In 3.10 they are the same.
    frame_data: Option<usize>,
    tuple_items: usize,
}

const PYTHON_3_11: Layout = Layout {
    thread_frame: 56,
    cframe_frame: Some(8),
    previous: 48,
    code: 32,
    instruction: 56,
    owner: Some(69),
    locals: 72,
    bytecode: Some(184),
    filename: 112,
    linetable: 136,
    characters: [48, 72],
    frame_data: Some(24),
    tuple_items: 24,
};
const PYTHON_3_10: Layout = Layout {
    thread_frame: 24,
    cframe_frame: None,
    previous: 24,
    instruction: 96,
    owner: None,
    locals: 352,
    bytecode: None,
    filename: 104,
    linetable: 120,
    frame_data: None,
    ..PYTHON_3_11
};
const PYTHON_3_12: Layout = Layout {
    cframe_frame: Some(0),
    previous: 8,
    code: 0,
    owner: Some(70),
    bytecode: Some(192),
    characters: [40, 56],
    ..PYTHON_3_11
};
const PYTHON_3_13: Layout =
    Layout { thread_frame: 72, cframe_frame: None, bytecode: Some(200), ..PYTHON_3_12 };
const PYTHON_3_14: Layout =
    Layout { owner: Some(74), locals: 80, bytecode: Some(208), tuple_items: 32, ..PYTHON_3_13 };

/// Frames with this owner or a higher one are the interpreter's own entry shims.
const OWNED_BY_INTERPRETER: u8 = 3;
/// 3.14 keeps flags in the low bits of its references.
const TAG_BITS: usize = 3;
const OB_TYPE: usize = 8;
const OB_SIZE: usize = 16;
/// Up to 3.13, a number that no other dictionary has had.
const DICT_VERSION: usize = 24;
const TP_NAME: usize = 24;

type Addr2Line = unsafe extern "C" fn(usize, c_int) -> c_int;
type Addr2Location =
    unsafe extern "C" fn(usize, c_int, *mut c_int, *mut c_int, *mut c_int, *mut c_int) -> c_int;

struct Interpreter {
    layout: Layout,
    code_type: usize,
    /// The code of `Module._wrapped_call_impl`, whose `self` is the module being called.
    module_call: usize,
    line_of: Addr2Line,
    location_of: Option<Addr2Location>,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// Learns this interpreter's layout. `lookup` finds a function of its C API by name.
pub fn prepare(
    module_call: &Bound<'_, PyAny>,
    lookup: impl Fn(&str) -> Option<usize>,
) -> Result<(), String> {
    let version = module_call.py().version_info();
    let layout = match (version.major, version.minor, size_of::<usize>()) {
        (3, 10, 8) => PYTHON_3_10,
        (3, 11, 8) => PYTHON_3_11,
        (3, 12, 8) => PYTHON_3_12,
        (3, 13, 8) => PYTHON_3_13,
        (3, 14 | 15, 8) => PYTHON_3_14,
        (major, minor, _) => return Err(format!("Python {major}.{minor} is not known")),
    };
    let line_of = lookup("PyCode_Addr2Line").ok_or("Python has no PyCode_Addr2Line")?;
    let location_of = lookup("PyCode_Addr2Location");
    // SAFETY: these are the two functions' documented signatures.
    let (line_of, location_of) = unsafe {
        (
            std::mem::transmute::<usize, Addr2Line>(line_of),
            location_of.map(|address| std::mem::transmute::<usize, Addr2Location>(address)),
        )
    };
    INTERPRETER.get_or_init(|| Interpreter {
        layout,
        code_type: module_call.get_type().as_ptr() as usize,
        module_call: module_call.clone().into_ptr() as usize,
        line_of,
        location_of,
    });
    Ok(())
}

/// Whether [`prepare`] has recognized this interpreter.
pub fn is_known_python() -> bool {
    INTERPRETER.get().is_some()
}

/// A frame of the calling thread. It cannot leave the [`walk`] that found it.
pub struct Frame<'walk> {
    python: &'static Interpreter,
    address: usize,
    code: usize,
    pub offset: i32,
    within: PhantomData<&'walk ()>,
}

/// Where in its source a frame is.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Location {
    pub file: String,
    pub function: String,
    pub line: u32,
    /// The end line and both columns; in 3.10, which has none, the bytecode offset.
    pub extent: [i32; 3],
}

/// An `nn.Module` that is being called.
#[derive(Clone, Copy)]
pub struct Module<'walk> {
    pub address: usize,
    pub class: usize,
    within: PhantomData<&'walk ()>,
}

/// Visits the calling thread's frames, innermost first.
#[inline]
pub fn walk(mut visit: impl for<'walk> FnMut(Frame<'walk>)) {
    let Some(python) = INTERPRETER.get() else { return };
    let layout = &python.layout;
    // SAFETY: this call needs no GIL. The offsets are this version's, and only this thread
    // changes its own frames, which it cannot do while it is here.
    unsafe {
        if ffi::Py_IsInitialized() == 0 {
            return;
        }
        let thread = ffi::PyGILState_GetThisThreadState() as usize;
        if thread == 0 {
            return;
        }
        let mut address: usize = read(thread, layout.thread_frame);
        if let Some(offset) = layout.cframe_frame {
            address = read(address, offset);
        }
        while address != 0 {
            if layout.owner.is_none_or(|at| read::<u8>(address, at) < OWNED_BY_INTERPRETER) {
                let code = read::<usize>(address, layout.code) & !TAG_BITS;
                if code != 0 && read::<usize>(code, OB_TYPE) == python.code_type {
                    let offset = match layout.bytecode {
                        Some(start) => read::<usize>(address, layout.instruction)
                            .wrapping_sub(code + start)
                            as i32,
                        None => read::<i32>(address, layout.instruction) * 2,
                    };
                    visit(Frame { python, address, code, offset, within: PhantomData });
                }
            }
            address = read(address, layout.previous);
        }
    }
}

impl<'walk> Frame<'walk> {
    /// Tells code objects apart, even one that reuses a freed one's address.
    #[inline]
    pub fn code_identity(&self) -> u64 {
        let layout = &self.python.layout;
        // SAFETY: the running frame keeps its code alive.
        let (file, lines): (usize, usize) =
            unsafe { (read(self.code, layout.filename), read(self.code, layout.linetable)) };
        (self.code ^ lines.rotate_left(21) ^ file.rotate_left(42)) as u64
    }

    #[inline]
    pub fn module(&self) -> Option<Module<'walk>> {
        if self.code != self.python.module_call {
            return None;
        }
        // SAFETY: this function's first local is `self`, which the frame keeps alive.
        unsafe {
            let address = read::<usize>(self.address, self.python.layout.locals) & !TAG_BITS;
            (address != 0).then(|| Module {
                address,
                class: read(address, OB_TYPE),
                within: PhantomData,
            })
        }
    }

    /// A hash that tells one call of a module from the next. Successive frames often have the same
    /// address, so it uses the call's `kwargs`, which are new each time, and its first argument.
    #[inline]
    pub fn call_identity(&self) -> Option<u64> {
        if self.code != self.python.module_call {
            return None;
        }
        let layout = &self.python.layout;
        // SAFETY: this function's locals are `self`, a tuple and a dictionary, which the frame
        // keeps alive.
        unsafe {
            let [module, arguments, keywords] =
                read::<[usize; 3]>(self.address, layout.locals).map(|word| word & !TAG_BITS);
            if arguments == 0 || keywords == 0 {
                return None;
            }
            let first = match read::<usize>(arguments, OB_SIZE) {
                0 => 0,
                _ => read(arguments, layout.tuple_items),
            };
            let version: usize = read(keywords, DICT_VERSION);
            Some((module ^ usize::rotate_left(first, 21) ^ version.rotate_left(42)) as u64)
        }
    }

    /// `None` for a frame with no line, such as 3.13's trampoline around `__init__`.
    pub fn location(&self) -> Option<Location> {
        let (python, mut extent) = (self.python, [self.offset; 3]);
        // SAFETY: the frame keeps its code and that code's strings alive, and both functions
        // only read the code's immutable line table.
        unsafe {
            let line = u32::try_from((python.line_of)(self.code, self.offset)).ok()?;
            if let Some(location_of) = python.location_of {
                let [column, end_line, end_column] = &mut extent;
                location_of(self.code, self.offset, &mut 0, column, end_line, end_column);
            }
            let text = |offset| string(read(self.code, offset), &python.layout);
            let (file, function) = (text(python.layout.filename), text(python.layout.filename + 8));
            Some(Location { file, function, line, extent })
        }
    }
}

impl Module<'_> {
    pub fn class_name(&self) -> String {
        // SAFETY: a live object keeps its type alive, and every type has a C string for a name.
        unsafe { CStr::from_ptr(read::<*const c_char>(self.class, TP_NAME)) }
            .to_string_lossy()
            .into()
    }
}

/// # Safety
/// `object` must be a live `str`.
unsafe fn string(object: usize, layout: &Layout) -> String {
    const COMPACT: u32 = 0x20;
    const ASCII: u32 = 0x40;
    // SAFETY: a compact string holds `length` characters of `width` bytes after its header.
    unsafe {
        let (length, state): (usize, u32) = (read(object, 16), read(object, 32));
        if state & COMPACT == 0 {
            return "?".into();
        }
        let start = object + layout.characters[usize::from(state & ASCII == 0)];
        let character = |index: usize| match state >> 2 & 7 {
            1 => u32::from(read::<u8>(start, index)),
            2 => u32::from(read::<u16>(start, 2 * index)),
            _ => read(start, 4 * index),
        };
        (0..length).map(|index| char::from_u32(character(index)).unwrap_or('\u{fffd}')).collect()
    }
}

/// A frame's local, cell and free variables, by slot.
///
/// Before 3.13, `f_locals` stores a copy in the frame, which would keep deleted tensors alive.
pub fn fast_locals<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Vec<Option<Bound<'py, PyAny>>>> {
    let py = frame.py();
    let is_frame = frame.get_type().is(py.import("types")?.getattr("FrameType")?);
    let Some(python) = INTERPRETER.get().filter(|_| is_frame && py.version_info() < (3, 13)) else {
        return Ok(Vec::new());
    };
    // 3.10 gives every cell a slot after the locals. Later, an argument's cell is in its own slot.
    let count = py
        .import("whyoom._search.stack_frames")?
        .call_method1("slot_names", (frame.getattr("f_code")?,))?
        .len()?;
    let object = frame.as_ptr() as usize;
    // SAFETY: it is a frame object of this layout, with `count` slots that each hold null or an
    // object. We hold the GIL, and run no Python code between reading a slot and owning it.
    unsafe {
        let data = python.layout.frame_data.map_or(object, |offset| read(object, offset));
        let slot = |index| read(data, python.layout.locals + 8 * index);
        Ok((0..count).map(|index| Bound::from_borrowed_ptr_or_opt(py, slot(index))).collect())
    }
}
