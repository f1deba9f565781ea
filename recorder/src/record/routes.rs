//! What the recording knows of devices that are not seen at PyTorch's usual allocator.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_trace::{Device, DeviceRoute, Fact, Journal, Route};

use crate::sys::observer::{Owner, Storage};

#[derive(Default)]
pub struct Routes {
    told: FxHashMap<Device, Route>,
    /// CUDA's allocator is a plugged-in one, so that only the driver knows what it has reserved.
    pub is_plugged_in: bool,
}

impl Routes {
    /// Records a device's route, once.
    #[inline]
    pub fn tell(&mut self, journal: &mut Journal, device: Device, route: Route) {
        if route != Route::UsualAllocator && self.told.insert(device, route).is_none() {
            journal.fact(Fact::Route(DeviceRoute { device, route }));
        }
    }

    #[inline]
    pub fn of(&self, device: Device) -> Route {
        self.told.get(&device).copied().unwrap_or_default()
    }
}

/// Which storage has which memory. A `usize` is an [`Owner::id`].
#[derive(Default)]
pub struct Owners {
    memory: FxHashMap<usize, (Owner, Storage)>,
    owner: FxHashMap<Storage, usize>,
    checked_up_to: FxHashMap<Device, u64>,
    /// Those that were ever found empty, as FSDP leaves its weights between uses.
    emptied: FxHashSet<usize>,
    /// Those of them that have memory again.
    refilled: FxHashSet<usize>,
}

impl Owners {
    #[inline]
    pub fn memory_of(&self, owner: usize) -> Option<Storage> {
        self.memory.get(&owner).map(|it| it.1)
    }

    /// Returns whether the memory had another owner, which must have given it up unseen.
    pub fn add(&mut self, owner: Owner, memory: Storage) -> bool {
        let former = self.owner.get(&memory).copied().and_then(|id| self.release(id));
        self.owner.insert(memory, owner.id());
        self.memory.insert(owner.id(), (owner, memory));
        self.refilled.extend(self.emptied.get(&owner.id()));
        former.is_some()
    }

    /// The owner has given up its memory, and lives on.
    pub fn release(&mut self, id: usize) -> Option<Storage> {
        let (owner, memory) = self.memory.remove(&id)?;
        self.owner.remove(&memory);
        self.refilled.remove(&id);
        if owner.address() == 0 {
            self.emptied.insert(id);
        }
        Some(memory)
    }

    /// The owner is ending.
    pub fn forget(&mut self, id: usize) -> Option<Storage> {
        let memory = self.release(id);
        self.emptied.remove(&id);
        self.refilled.remove(&id);
        memory
    }

    /// Those that no longer have the memory that they were last seen with.
    pub fn resized(&self) -> Vec<usize> {
        self.resized_among(self.memory.keys())
    }

    /// The same, but quickly, of only those that have been emptied before.
    #[inline]
    pub fn resized_again(&self) -> Vec<usize> {
        self.resized_among(self.refilled.iter())
    }

    fn resized_among<'a>(&self, ids: impl Iterator<Item = &'a usize>) -> Vec<usize> {
        let known = ids.filter_map(|id| self.memory.get(id));
        let moved = known.filter(|(owner, memory)| owner.address() != memory.address);
        moved.map(|(owner, _)| owner.id()).collect()
    }

    /// The device's total above which to look for those again.
    pub fn checked_up_to(&self, device: Device) -> u64 {
        self.checked_up_to.get(&device).copied().unwrap_or(0)
    }

    pub fn set_checked(&mut self, device: Device, total: u64) {
        /// Looking takes time for each storage, so it waits for a rise by one part in this many.
        const MARKED_RISE: u64 = 64;
        let next = self.checked_up_to(device).max(total + total / MARKED_RISE);
        self.checked_up_to.insert(device, next);
    }
}
