//! Gets from a RecordFunction to the storages of its operator's arguments.
//!
//! The offsets differ between builds of torch, so they are learnt from one call whose arguments
//! are known: `torch.cat([tensor, tensor], 0)`.

use std::{cell::Cell, slice, sync::OnceLock};

use whyoom_trace::{Device, limits};

use crate::sys::{
    memory::read,
    observer::{Argument, Storage},
};

/// An `IValue` is a word and a tag.
const VALUE: usize = 16;
const TAG: usize = 8;
/// Where a RecordFunction has its inputs, with libstdc++'s new and its old strings.
const INPUTS: [usize; 2] = [208, 184];
/// Where a `ListImpl` has its vector: after a vtable and the reference counts.
const ITEMS: usize = 16;
/// Where a `DataPtr` has its device: after the data, its context and its deleter.
const DEVICE: usize = 24;
/// No `TensorImpl` is smaller.
const TENSOR_BYTES: usize = 176;
/// A `TensorImpl` has up to this many sizes in itself. For more, it has a pointer in their place.
const INLINE_SIZES: usize = 5;
/// The known tensor's number of dimensions, and then those, as a `TensorImpl` has them.
const KNOWN_SIZES: [usize; 3] = [2, 7, 13];

#[derive(Clone, Copy)]
struct Layout {
    inputs: usize,
    tensor_tag: u32,
    list_tag: u32,
    /// In a `TensorImpl`.
    storage: usize,
    elements: usize,
    dimensions: usize,
    /// In a `StorageImpl`.
    data: usize,
}

static LAYOUT: OnceLock<Layout> = OnceLock::new();

thread_local! {
    /// The addresses of the known tensor's `TensorImpl`, `StorageImpl` and data.
    static KNOWN: Cell<Option<[usize; 3]>> = const { Cell::new(None) };
}

/// The next operator on this thread is the known call, if there is a `tensor`.
pub fn expect(tensor: Option<[usize; 3]>) {
    KNOWN.set(tensor);
}

pub fn are_readable() -> bool {
    LAYOUT.get().is_some()
}

/// # Safety
/// `scope` must be a starting RecordFunction whose callback needs inputs, and outlive the result.
#[inline]
pub unsafe fn storages<'a>(scope: usize) -> impl Iterator<Item = Argument<'a>> + Clone {
    // SAFETY: the caller's promise, and the layout has been checked against known objects.
    unsafe {
        let layout = LAYOUT.get().or_else(|| learn(scope));
        layout.into_iter().flat_map(move |layout| {
            let (first, count): (usize, usize) =
                (read(scope, layout.inputs), read(scope, layout.inputs + 8));
            (0..count)
                .flat_map(move |index| layout.values(first + VALUE * index))
                .filter_map(|value| layout.argument(value))
        })
    }
}

impl Layout {
    /// A list's items, or else the value itself.
    #[inline]
    unsafe fn values(&self, value: usize) -> impl Iterator<Item = usize> + Clone {
        // SAFETY: the tag says that the word points at a list.
        let range = unsafe {
            match read::<u32>(value, TAG) == self.list_tag {
                true => read(read(value, 0), ITEMS)..read(read(value, 0), ITEMS + 8),
                false => value..value + VALUE,
            }
        };
        range.step_by(VALUE)
    }

    #[inline]
    unsafe fn argument<'a>(&self, value: usize) -> Option<Argument<'a>> {
        // SAFETY: the tag says that the word points at a tensor. Even an undefined one is an
        // object, whose storage is null.
        unsafe {
            let tensor: usize =
                (read::<u32>(value, TAG) == self.tensor_tag).then(|| read(value, 0))?;
            let storage = Some(read::<usize>(tensor, self.storage)).filter(|&at| at != 0)?;
            let [kind, ordinal]: [u8; 2] = read(storage, self.data + DEVICE);
            let (device, address) = (Device::of_type(kind, ordinal), read(storage, self.data));
            let dimensions: usize = read(tensor, self.dimensions);
            let sizes = tensor + self.dimensions + 8;
            let dims = match dimensions {
                0..=INLINE_SIZES => slice::from_raw_parts(sizes as *const u64, dimensions),
                _ if dimensions > limits::DIMENSIONS => &[],
                _ => slice::from_raw_parts(read(sizes, 0), dimensions),
            };
            Some(Argument {
                storage: Storage { device, address },
                elements: read(tensor, self.elements),
                dims,
            })
        }
    }
}

#[cold]
unsafe fn learn(scope: usize) -> Option<&'static Layout> {
    /// The dispatcher keeps boxed arguments in its own frame, a few above this one.
    const NEARBY: usize = 64 << 10;
    let [tensor, storage, data] = KNOWN.take()?;
    let here = &raw const tensor as usize;
    // SAFETY: each word is read from an object that is known to be there and to be larger, and a
    // pointer is followed only once its target has been made plausible.
    unsafe {
        let field = |object, bytes, wanted| {
            (8..bytes).step_by(8).find(|&at| read::<usize>(object, at) == wanted)
        };
        let inputs = INPUTS.into_iter().find(|&at| {
            read::<usize>(scope, at + 8) == 2 && (here..here + NEARBY).contains(&read(scope, at))
        })?;
        let list: usize = read(scope, inputs);
        let (first, end): (usize, usize) =
            (read(read(list, 0), ITEMS), read(read(list, 0), ITEMS + 8));
        if end.wrapping_sub(first) != 2 * VALUE || read::<usize>(first, 0) != tensor {
            return None;
        }
        let layout = Layout {
            inputs,
            tensor_tag: read(first, TAG),
            list_tag: read(list, TAG),
            storage: field(tensor, 64, storage)?,
            elements: field(tensor, TENSOR_BYTES, KNOWN_SIZES[1] * KNOWN_SIZES[2])?,
            dimensions: (8..TENSOR_BYTES - 24)
                .step_by(8)
                .find(|&at| read::<[usize; 3]>(tensor, at) == KNOWN_SIZES)?,
            data: field(storage, 64, data)?,
        };
        (layout.argument(first)?.storage.device == Device::Cpu)
            .then(|| LAYOUT.get_or_init(|| layout))
    }
}
