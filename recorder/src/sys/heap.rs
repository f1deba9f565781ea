//! Finds garbage as Python's collector does, but frees nothing. It looks only at the newest
//! objects, so it takes the same time and memory in a heap of any size.

use std::{
    collections::HashMap,
    ffi::{c_int, c_void},
    hash::{BuildHasherDefault, Hasher},
    iter::successors,
};

use pyo3::{
    ffi,
    prelude::*,
    types::{PyList, PyType},
};

use super::{frames::is_known_python, memory::read};

type Object = *mut ffi::PyObject;
type Table<T> = HashMap<Object, T, BuildHasherDefault<ByAddress>>;

/// Keeps objects that are neighbours in memory neighbours in the table, which saves most cache misses.
#[derive(Default)]
struct ByAddress(u64);

impl Hasher for ByAddress {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a pointer is hashed as a usize");
    }

    fn write_usize(&mut self, address: usize) {
        // Each MiB of addresses maps to its own stretch of the table. The table compares the top
        // seven bits of a hash first, so those are scattered.
        let scatter = |number: u64| number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let address = address as u64;
        self.0 = ((scatter(address >> 20) >> 32) + (address >> 4)) | (scatter(address) >> 57 << 57);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// At most this many references are followed from one object. Skipping one is safe: its target then
/// seems to be held from outside, and is not taken for garbage.
const MOST_EDGES: usize = 20_000;
/// A census stops once it has met this many references for each object that it may take.
const EDGES_PER_OBJECT: usize = 8;

/// A `PyGC_Head`, which lies just before each object that the collector tracks.
const HEAD_BYTES: usize = 16;
const NEXT: usize = 0;
const PREVIOUS: usize = 8;
const FLAG_BITS: usize = 3;
/// A `struct gc_generation`. The three lie side by side, the youngest first.
const GENERATION_BYTES: usize = 24;

/// # Safety
/// The GIL must be held, and `object` be alive and tracked by the collector.
unsafe fn each_referent(object: Object, mut visit: impl FnMut(Object)) {
    type Visit<'a> = &'a mut dyn FnMut(Object) -> bool;
    unsafe extern "C" fn call(referent: Object, visit: *mut c_void) -> c_int {
        // SAFETY: it is the closure that was passed to `traverse` below.
        unsafe { (*visit.cast::<Visit>())(referent).into() }
    }
    let mut count = 0;
    let mut counted: Visit = &mut |referent| {
        visit(referent);
        count += 1;
        count >= MOST_EDGES
    };
    // SAFETY: the slot is null or a `traverseproc`, which runs no Python code.
    unsafe {
        let slot = ffi::PyType_GetSlot(ffi::Py_TYPE(object), ffi::Py_tp_traverse);
        if let Some(traverse) = std::mem::transmute::<*mut c_void, Option<ffi::traverseproc>>(slot)
        {
            traverse(object, call, (&raw mut counted).cast());
        }
    }
}

/// The tracked objects of that generation or a younger one, newest first. `gc.get_objects()` would
/// list a heap of any size whole.
///
/// # Safety
/// No Python code may run until the last use of the result or its items.
unsafe fn tracked(py: Python<'_>, generation: usize) -> impl Iterator<Item = Object> + use<> {
    // SAFETY: in every known version, each generation is a ring of heads with the generation's own
    // at its ends, and a new list joins the end of the youngest.
    let link = |head: usize, way| unsafe { read::<usize>(head, way) } & !FLAG_BITS;
    let youngest =
        is_known_python().then(|| link(PyList::empty(py).as_ptr() as usize - HEAD_BYTES, NEXT));
    let rings = youngest.into_iter().flat_map(move |first| {
        (0..=generation.min(2)).map(move |age| first + age * GENERATION_BYTES)
    });
    rings.flat_map(move |ring| {
        let heads = successors(Some(link(ring, PREVIOUS)), move |&head| Some(link(head, PREVIOUS)));
        heads.take_while(move |&head| head != ring).map(|head| (head + HEAD_BYTES) as Object)
    })
}

/// # Safety
/// `object` must be alive.
unsafe fn is_instance(object: Object, class: &Bound<'_, PyType>) -> bool {
    // SAFETY: both are types, and the call runs no Python code.
    unsafe { ffi::PyType_IsSubtype(ffi::Py_TYPE(object), class.as_type_ptr()) != 0 }
}

/// Like `gc.get_referents`, but it stops after [`MOST_EDGES`].
pub fn referents<'py>(object: &Bound<'py, PyAny>) -> Vec<Bound<'py, PyAny>> {
    let mut found = Vec::new();
    // SAFETY: the GIL is held, and the object keeps its referents alive.
    unsafe {
        if ffi::PyObject_GC_IsTracked(object.as_ptr()) != 0 {
            each_referent(object.as_ptr(), |to| {
                found.push(Bound::from_borrowed_ptr(object.py(), to))
            });
        }
    }
    found
}

/// Every tracked instance of a class.
pub fn instances<'py>(class: &Bound<'py, PyType>) -> Vec<Bound<'py, PyAny>> {
    // SAFETY: no Python code runs, and an object with no references is one that is being freed.
    unsafe {
        tracked(class.py(), 2)
            .filter(|&object| ffi::Py_REFCNT(object) > 0 && is_instance(object, class))
            .map(|object| Bound::from_borrowed_ptr(class.py(), object))
            .collect()
    }
}

/// The newest objects, each with the number of references to it that the others do not account for.
struct Census {
    objects: Vec<Object>,
    outside: Table<isize>,
}

impl Census {
    /// # Safety
    /// No Python code may run while it is used.
    unsafe fn take(py: Python<'_>, generation: usize, most: usize) -> Self {
        let mut edges = 0;
        // SAFETY: the caller's promise keeps each one alive.
        unsafe {
            let is_affordable = |&object: &Object| {
                each_referent(object, |_| edges += 1);
                edges <= EDGES_PER_OBJECT * most
            };
            let alive = tracked(py, generation).filter(|&object| ffi::Py_REFCNT(object) > 0);
            let objects: Vec<Object> = alive.take(most).take_while(is_affordable).collect();
            let mut outside: Table<isize> =
                objects.iter().map(|&object| (object, ffi::Py_REFCNT(object))).collect();
            for &object in &objects {
                each_referent(object, |to| outside.get_mut(&to).into_iter().for_each(|n| *n -= 1));
            }
            Census { objects, outside }
        }
    }
}

/// Finds the garbage among the `most` newest objects that leads to an instance of `wanted`. Objects
/// nearer to such an instance come first, and at most `kept` are returned.
///
/// An object that is referred to from outside those objects is alive, and so is all that it leads
/// to.
pub fn garbage<'py>(
    wanted: &Bound<'py, PyType>,
    generation: usize,
    [most, kept]: [usize; 2],
) -> Vec<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held throughout, and no Python code runs.
    unsafe {
        let Census { mut objects, mut outside } = Census::take(wanted.py(), generation, most);
        let mut held: Vec<Object> = objects.iter().copied().filter(|at| outside[at] > 0).collect();
        outside.retain(|_, count| *count <= 0);
        while let Some(object) = held.pop() {
            each_referent(object, |to| held.extend(outside.remove(&to).map(|_| to)));
        }
        objects.retain(|object| outside.contains_key(object));
        // Walk the references backwards from the instances. Only some are sorted, and only a part
        // of the result is instances, which bounds the time and leaves room for what holds them.
        let mut edges: Vec<(Object, Object)> = Vec::new();
        for &from in objects.iter().take(10 * kept) {
            each_referent(from, |to| edges.extend(outside.get(&to).map(|_| (to, from))));
        }
        edges.sort_unstable();
        let instances = objects.into_iter().filter(|&object| is_instance(object, wanted));
        let mut found: Vec<Object> = instances.take(kept / 4).collect();
        found.iter().for_each(|object| _ = outside.remove(object));
        let mut next = 0;
        while let Some(&object) = found.get(next).filter(|_| found.len() < kept) {
            let after = &edges[edges.partition_point(|&(to, _)| to < object)..];
            let referrers = after.iter().take_while(|&&(to, _)| to == object);
            found.extend(referrers.filter_map(|(_, from)| outside.remove(from).map(|_| *from)));
            next += 1;
        }
        found.truncate(kept);
        found.into_iter().map(|object| Bound::from_borrowed_ptr(wanted.py(), object)).collect()
    }
}

/// The lists among the `most` newest objects that have one reference, which none of them holds.
pub fn unowned_lists(py: Python<'_>, most: usize) -> Vec<Bound<'_, PyAny>> {
    // SAFETY: the GIL is held throughout, and no Python code runs.
    unsafe {
        let Census { objects, outside } = Census::take(py, 2, most);
        let is_unowned = |&object: &Object| {
            ffi::PyList_CheckExact(object) != 0
                && ffi::Py_REFCNT(object) == 1
                && outside[&object] == 1
        };
        objects
            .into_iter()
            .filter(is_unowned)
            .map(|list| Bound::from_borrowed_ptr(py, list))
            .collect()
    }
}

/// The instances of `wanted` among the `most` newest objects to which something else refers than
/// those objects, as C++ code may.
pub fn held_from_outside<'py>(wanted: &Bound<'py, PyType>, most: usize) -> Vec<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held throughout, and no Python code runs.
    unsafe {
        let Census { objects, outside } = Census::take(wanted.py(), 2, most);
        objects
            .into_iter()
            .filter(|&object| outside[&object] > 0 && is_instance(object, wanted))
            .map(|object| Bound::from_borrowed_ptr(wanted.py(), object))
            .collect()
    }
}
