//! Finds the objects that only each other refer to, as the garbage collector does.

use std::{
    collections::HashMap,
    ffi::{c_int, c_void},
    hash::{BuildHasherDefault, Hasher},
};

use pyo3::{ffi, prelude::*, types::PyList};

type Object = *mut ffi::PyObject;

/// Keeps objects that are neighbours in memory neighbours in the table, which saves most cache misses.
#[derive(Default)]
struct ByAddress(u64);

impl Hasher for ByAddress {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a pointer is hashed as a usize");
    }

    fn write_usize(&mut self, address: usize) {
        // Each MiB starts at a place of its own, and the top bits tell a group's entries apart.
        let scatter = |number: u64| number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let address = address as u64;
        self.0 = ((scatter(address >> 20) >> 32) + (address >> 4)) | (scatter(address) >> 57 << 57);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// # Safety
/// The GIL must be held, and `object` be alive and tracked by the collector.
unsafe fn each_referent(object: Object, mut visit: &mut dyn FnMut(Object)) {
    unsafe extern "C" fn call(referent: Object, visit: *mut c_void) -> c_int {
        // SAFETY: it is the closure that was passed to `traverse` below.
        unsafe { (*visit.cast::<&mut dyn FnMut(Object)>())(referent) };
        0
    }
    // SAFETY: the slot is null or a `traverseproc`, which runs no Python code.
    unsafe {
        let slot = ffi::PyType_GetSlot(ffi::Py_TYPE(object), ffi::Py_tp_traverse);
        if let Some(traverse) = std::mem::transmute::<*mut c_void, Option<ffi::traverseproc>>(slot)
        {
            traverse(object, call, (&raw mut visit).cast());
        }
    }
}

/// Those of `objects`, which come from `gc.get_objects()`, that nothing outside the list leads to.
///
/// Whatever has more references than the others and the list account for is held from outside,
/// and so is everything that it leads to.
pub fn unreachable<'py>(objects: &Bound<'py, PyList>) -> Vec<Bound<'py, PyAny>> {
    let pointers: Vec<Object> = objects.iter().map(|object| object.as_ptr()).collect();
    // SAFETY: the GIL is held throughout, no Python code runs, and the list keeps each one alive.
    unsafe {
        let mut outside: HashMap<Object, isize, BuildHasherDefault<ByAddress>> =
            pointers.iter().map(|&object| (object, ffi::Py_REFCNT(object) - 1)).collect();
        for &object in &pointers {
            each_referent(object, &mut |to| outside.get_mut(&to).into_iter().for_each(|n| *n -= 1));
        }
        let mut held: Vec<Object> = pointers.iter().copied().filter(|at| outside[at] > 0).collect();
        outside.retain(|_, count| *count <= 0);
        while let Some(object) = held.pop() {
            each_referent(object, &mut |to| held.extend(outside.remove(&to).map(|_| to)));
        }
        objects.iter().filter(|object| outside.contains_key(&object.as_ptr())).collect()
    }
}
