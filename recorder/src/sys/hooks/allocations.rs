//! Sees the CPU allocator and the CUDA caching allocator at work.

use std::{
    cell::Cell,
    sync::{
        Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use whyoom_trace::{Device, Segment};

use super::{
    library::Library,
    original::{Hook, Original},
    shapes,
};
use crate::sys::{
    memory::read,
    observer::{Observer, Request},
};

static ALLOC_CPU: Original = Original::new("_ZN3c109alloc_cpuEm");
static FREE_CPU: Original = Original::new("_ZN3c108free_cpuEPv");
static REPORT_USAGE: Original =
    Original::new("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
static ALLOCATOR: Original = Original::new("_ZN3c104cuda20CUDACachingAllocator9allocatorE");
/// Found by name, since its place in the vtable moves from version to version.
static ATTACH_TRACKER: Original = Original::new(
    "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator27attachAllocatorTraceTracker",
);

pub fn cpu_hooks<O: Observer>() -> [Hook; 2] {
    [
        Hook {
            original: &FREE_CPU,
            replacement: free_cpu::<O> as *const () as usize,
            required: true,
        },
        Hook {
            original: &ALLOC_CPU,
            replacement: alloc_cpu::<O> as *const () as usize,
            required: true,
        },
    ]
}

pub fn cuda_hooks<O: Observer>() -> [Hook; 1] {
    [Hook {
        original: &REPORT_USAGE,
        replacement: report_usage::<O> as *const () as usize,
        required: true,
    }]
}

/// "C-unwind", because the original throws when memory runs out.
extern "C-unwind" fn alloc_cpu<O: Observer>(bytes: usize) -> usize {
    struct NoteIfThrown(u64, fn(Device, u64, Option<u64>));
    impl Drop for NoteIfThrown {
        fn drop(&mut self) {
            self.1(Device::Cpu, self.0, None);
        }
    }
    let size = bytes as u64;
    let guard = NoteIfThrown(size, out_of_memory::<O>);
    // SAFETY: found before the hook was installed, and it is `void*(size_t)`.
    let address = unsafe { ALLOC_CPU.get::<extern "C-unwind" fn(usize) -> usize>()(bytes) };
    std::mem::forget(guard);
    if address != 0 {
        let request = Request { device: Device::Cpu, stream: 0, requested: size, size };
        shapes::take(size, |layout| O::alloc(address as u64, request, layout));
    }
    address
}

fn out_of_memory<O: Observer>(device: Device, requested: u64, device_free: Option<u64>) {
    shapes::take(requested, |layout| O::out_of_memory(device, requested, device_free, layout));
}

extern "C-unwind" fn free_cpu<O: Observer>(address: usize) {
    // The free is recorded first. Otherwise another thread could be given the same address, and
    // record its allocation before this free.
    if address != 0 {
        O::free(Device::Cpu, address as u64);
    }
    // SAFETY: found before the hook was installed, and it is `void(void*)`.
    unsafe { FREE_CPU.get::<extern "C-unwind" fn(usize)>()(address) }
}

thread_local! {
    /// The requested bytes and the stream, which the tracker learns just before the block's size.
    static REQUEST: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
}

extern "C-unwind" fn report_usage<O: Observer>(
    address: usize,
    size: i64,
    allocated: usize,
    reserved: usize,
    device: u16,
) {
    if size > 0
        && let Some((requested, stream)) = REQUEST.take()
    {
        // A c10::Device is a type byte and an index byte.
        let (device, size) = (Device::Cuda((device >> 8) as u8), size as u64);
        let request = Request { device, stream, requested: requested.min(size), size };
        shapes::take(requested, |layout| O::alloc(address as u64, request, layout));
    }
    type ReportUsage = extern "C-unwind" fn(usize, i64, usize, usize, u16);
    // SAFETY: found before the hook was installed, and this is its signature.
    unsafe { REPORT_USAGE.get::<ReportUsage>()(address, size, allocated, reserved, device) }
}

pub fn find_cuda_allocator(c10_cuda: &Library) -> Result<(), String> {
    ALLOCATOR.find(c10_cuda)?;
    let method = c10_cuda.internal(ATTACH_TRACKER.name)?;
    ATTACH_TRACKER.address.store(method, Relaxed);
    Ok(())
}

/// Call it once CUDA is initialized: trackers attach to the devices that exist by then.
pub fn attach_to_cuda_allocator<O: Observer>() -> Result<(), String> {
    /// More than the number of virtual methods that any allocator class has.
    const SEARCHED_SLOTS: usize = 64;
    static ATTACHED: Once = Once::new();
    /// libstdc++'s `std::function`: captured state, a manager for it, and the function.
    #[repr(C)]
    struct Function(
        [usize; 2],
        extern "C" fn(usize, usize, i32) -> bool,
        extern "C" fn(usize, usize),
    );
    extern "C" fn manage_nothing(_: usize, _: usize, _: i32) -> bool {
        false
    }
    if !ATTACH_TRACKER.is_found() {
        return Err("the CUDA allocator was not found".into());
    }
    // SAFETY: the symbol is an atomic pointer to the allocator, whose vtable lies amid other
    // readable data. The method is called only if that vtable shows it to be this class's own.
    unsafe {
        let allocator: usize = read(ALLOCATOR.get::<usize>(), 0);
        let (vtable, method): (usize, usize) = (read(allocator, 0), ATTACH_TRACKER.get());
        if !(0..SEARCHED_SLOTS).any(|slot| read::<usize>(vtable, 8 * slot) == method) {
            return Err("CUDA memory does not come from PyTorch's caching allocator".into());
        }
        let attach = ATTACH_TRACKER.get::<extern "C-unwind" fn(usize, &mut Function)>();
        ATTACHED.call_once(|| attach(allocator, &mut Function([0; 2], manage_nothing, track::<O>)));
    }
    Ok(())
}

/// Called with each `TraceEntry`, under the allocator's lock.
extern "C" fn track<O: Observer>(_: usize, entry: usize) {
    const ALLOC: i32 = 0;
    const FREE_REQUESTED: i32 = 1;
    const FREE_COMPLETED: i32 = 2;
    const SEGMENT_ALLOC: i32 = 3;
    const SEGMENT_FREE: i32 = 4;
    const SEGMENT_MAP: i32 = 5;
    const SEGMENT_UNMAP: i32 = 6;
    const OOM: i32 = 8;
    /// By device: the address and size of a block whose free was the last entry.
    static JUST_FREED: [[AtomicU64; 2]; 256] = [const { [const { AtomicU64::new(0) }; 2] }; 256];
    // SAFETY: these fields have been at these offsets since torch 2.2.
    let (action, ordinal, address, stream, size): (i32, u8, u64, u64, u64) = unsafe {
        (read(entry, 0), read(entry, 4), read(entry, 8), read(entry, 32), read(entry, 40))
    };
    let device = Device::Cuda(ordinal);
    let expandable = matches!(action, SEGMENT_MAP | SEGMENT_UNMAP);
    let segment = Segment { device, address, size, stream, expandable };
    // A free is completed in the very next entry, unless another stream has the block.
    let [freed, freed_size] = &JUST_FREED[usize::from(ordinal)];
    let just_freed = freed.load(Relaxed);
    freed.store(if action == FREE_REQUESTED { address } else { 0 }, Relaxed);
    if action == FREE_COMPLETED && address == just_freed {
        return;
    }
    if just_freed != 0 {
        O::awaits(ordinal, just_freed, freed_size.load(Relaxed), false);
    }
    freed_size.store(size, Relaxed);
    match action {
        ALLOC => REQUEST.set(Some((size, stream))),
        FREE_REQUESTED => O::free(device, address),
        FREE_COMPLETED => O::awaits(ordinal, address, size, true),
        SEGMENT_ALLOC | SEGMENT_MAP => O::reserve(segment),
        SEGMENT_FREE | SEGMENT_UNMAP => O::release(segment),
        // An OOM's entry has the device's free bytes in place of an address.
        OOM => out_of_memory::<O>(device, size, Some(address)),
        _ => {}
    }
}
