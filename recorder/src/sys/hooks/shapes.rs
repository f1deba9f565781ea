//! Learns an allocation's dimensions and dtype from the tensor factory that is making it.

use std::cell::Cell;

use whyoom_trace::{Dtype, limits};

use super::original::{Hook, Original};

static EMPTY: Original = Original::new(
    "_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeESt8optionalINS1_12MemoryFormatEE",
);
static EMPTY_STRIDED: Original = Original::new(
    "_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE",
);
static RESIZE_IMPL_CPU: Original = Original::new(
    "_ZN2at6native16resize_impl_cpu_EPN3c1010TensorImplENS1_8ArrayRefIlEENS1_16OptionalArrayRefIlEEb",
);
static RESIZE_CUDA: Original = Original::new(
    "_ZN2at6native12resize_cuda_ERKNS_6TensorEN3c108ArrayRefIlEESt8optionalINS4_12MemoryFormatEE",
);
static RESIZE: Original = Original::new(
    "_ZN2at6native7resize_ERKNS_6TensorEN3c108ArrayRefIlEESt8optionalINS4_12MemoryFormatEE",
);

/// The sizes that the running factory was given. They live until it returns.
#[derive(Clone, Copy)]
struct Pending {
    dims: *const u64,
    count: usize,
    resizes: bool,
}

struct Factory {
    pending: Cell<Option<Pending>>,
    /// The dtype of the last tensor made. An operator often makes an empty tensor and then resizes
    /// it, and resizing is not told the dtype.
    dtype: Cell<Dtype>,
}

thread_local! {
    static FACTORY: Factory = const { Factory { pending: Cell::new(None), dtype: Cell::new(Dtype::UNKNOWN) } };
}

/// Also runs when an out-of-memory exception unwinds through the hook.
struct ClearOnExit<'a>(&'a Factory);

impl Drop for ClearOnExit<'_> {
    fn drop(&mut self) {
        self.0.pending.set(None);
    }
}

type Word = usize;

/// Defines a hook that passes on six argument registers and four stack words, which covers each
/// of these functions. The sizes are in the second and third word of them all.
macro_rules! shape_hook {
    ($name:ident, $original:ident, $dtype_word:expr) => {
        extern "C-unwind" fn $name(
            a: Word,
            b: Word,
            c: Word,
            d: Word,
            e: Word,
            f: Word,
            g: Word,
            h: Word,
            i: Word,
            j: Word,
        ) -> Word {
            type Any = extern "C-unwind" fn(
                Word,
                Word,
                Word,
                Word,
                Word,
                Word,
                Word,
                Word,
                Word,
                Word,
            ) -> Word;
            let dtype_word: Option<usize> = $dtype_word;
            FACTORY.with(|factory| {
                if let Some(word) = dtype_word {
                    factory.dtype.set(Dtype([a, b, c, d, e, f, g, h][word] as u8));
                }
                let resizes = dtype_word.is_none();
                factory.pending.set(Some(Pending { dims: b as *const u64, count: c, resizes }));
                let _clear = ClearOnExit(factory);
                // SAFETY: found before the hook was installed. It takes only integer words, and
                // under this calling convention a callee ignores extra ones.
                unsafe { $original.get::<Any>()(a, b, c, d, e, f, g, h, i, j) }
            })
        }
    };
}

shape_hook!(empty, EMPTY, Some(5));
shape_hook!(empty_strided, EMPTY_STRIDED, Some(7));
shape_hook!(resize_impl_cpu, RESIZE_IMPL_CPU, None);
shape_hook!(resize_cuda, RESIZE_CUDA, None);
shape_hook!(resize, RESIZE, None);

pub fn hooks() -> [Hook; 5] {
    let hook = |original, function: *const ()| Hook {
        original,
        replacement: function as usize,
        required: false,
    };
    [
        hook(&EMPTY, empty as _),
        hook(&EMPTY_STRIDED, empty_strided as _),
        hook(&RESIZE_IMPL_CPU, resize_impl_cpu as _),
        hook(&RESIZE_CUDA, resize_cuda as _),
        hook(&RESIZE, resize as _),
    ]
}

/// Hands the pending shape to the first allocation inside a factory, and to no other.
#[inline]
pub fn take(bytes: u64, with: impl FnOnce(Option<(&[u64], Dtype)>)) {
    let (pending, dtype) = FACTORY.with(|factory| (factory.pending.take(), factory.dtype.get()));
    with(pending.filter(|pending| pending.count <= limits::DIMENSIONS).map(|pending| {
        let dims = match pending.count {
            0 => &[],
            // SAFETY: the factory that borrows these sizes is still running, further up the stack.
            count => unsafe { std::slice::from_raw_parts(pending.dims, count) },
        };
        let fits = || {
            dtype.bytes().map(|each| dims.iter().fold(each, |n, &dim| n.wrapping_mul(dim)))
                == Some(bytes)
        };
        (dims, if !pending.resizes || fits() { dtype } else { Dtype::UNKNOWN })
    }));
}
