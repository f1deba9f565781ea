//! Samples what the driver and the operating system say about memory.

use rustc_hash::FxHashMap;
use whyoom_trace::{Device, DriverReading, Fact, Generation, Gpu, Text};

use super::{host::Host, state::with_state};
use crate::sys::driver::Driver;

/// A reading is kept only if it differs from the last by more than one part in this many, so that a
/// run with flat memory adds nothing to the trace.
const CHANGE_WORTH_KEEPING: u64 = 128;

/// Samples the GPUs that torch has used.
#[derive(Default)]
pub struct Sampler {
    /// Loaded once torch has used a device, and `Some(None)` if there is no driver.
    driver: Option<Option<Driver>>,
    /// By a GPU's ordinal, the used bytes in the last reading that was kept.
    used: FxHashMap<u8, u64>,
    /// The same for the reserved bytes, which go on rising on a full GPU that spills.
    reserved: FxHashMap<u8, u64>,
}

#[derive(Default)]
pub struct HostSampler {
    host: Host,
    /// The last reading's resident, used and shared bytes.
    host_bytes: [u64; 3],
}

/// Whether `now` is worth keeping. If so, it replaces `last`.
fn changed(last: &mut u64, now: u64) -> bool {
    let changed = last.abs_diff(now) > *last / CHANGE_WORTH_KEEPING;
    if changed {
        *last = now;
    }
    changed
}

impl HostSampler {
    /// Takes a reading if one is due, or if it is wanted `now`.
    pub fn sample(&mut self, now: bool) -> Option<()> {
        let may_have_workers = with_state(|state| state.schedule.has_seen_loader())?;
        let mut reading = self.host.read(may_have_workers, now)?;
        let unwritten = with_state(|state| state.unwritten.take_most())?;
        reading.resident += unwritten;
        reading.used += unwritten;
        let figures = [reading.resident, reading.used, reading.shared + reading.used];
        let changes = self.host_bytes.iter_mut().zip(figures).map(|(last, now)| changed(last, now));
        (changes.filter(|&changed| changed).count() > 0).then(|| {
            with_state(|state| {
                reading.position = state.journal.position();
                state.schedule.note_change();
                state.journal.fact(Fact::Host(reading));
            });
        })
    }
}

impl Sampler {
    /// `failing` is a GPU that has just run out of memory. Its reading is kept even if it is
    /// unchanged.
    pub fn sample(&mut self, failing: Option<u8>) {
        let mut in_use =
            with_state(|state| state.journal.segments().ordinals()).unwrap_or_default();
        in_use.extend(failing.filter(|ordinal| !in_use.contains(ordinal)));
        for ordinal in in_use {
            self.sample_device(ordinal, failing == Some(ordinal));
        }
    }

    fn sample_device(&mut self, ordinal: u8, always: bool) -> Option<()> {
        let device = Device::Cuda(ordinal);
        let reserved = with_state(|state| state.journal.segments().reserved(device))?;
        let driver = self.driver.get_or_insert_with(Driver::load).as_ref()?;
        let (reading, is_virtual) = (driver.read(ordinal)?, driver.is_virtual);
        let is_first = !self.used.contains_key(&ordinal);
        let capability = is_first.then(|| driver.compute_capability(ordinal)).flatten();
        let generation = capability.map(|(major, minor)| Generation { device, major, minor });
        with_state(|state| {
            let last = self.used.entry(ordinal).or_insert_with(|| {
                let (name, capacity) = (Text(reading.name), reading.capacity);
                state.journal.fact(Fact::Gpu(Gpu { device, name, capacity, is_virtual }));
                generation.into_iter().for_each(|it| state.journal.fact(Fact::Generation(it)));
                0
            });
            // If the allocator reserved or released memory during the reading, the difference would
            // be mistaken for memory outside PyTorch.
            let steady = state.journal.segments().reserved(device) == reserved;
            if !steady {
                return;
            }
            let mut reserved = reserved;
            if state.routes.is_plugged_in {
                // Its pool cannot be told from the rest of this process's memory, so all counts as
                // reserved. Where that is not known either, nothing can be said to be outside it.
                let Some(ours) = reading.ours else { return };
                reserved = ours.max(state.journal.allocated(device));
                state.journal.set_reserved(device, reserved);
            }
            let has_spilled_more = changed(self.reserved.entry(ordinal).or_default(), reserved)
                && reading.used >= reading.capacity;
            if changed(last, reading.used) || has_spilled_more || always {
                let (this_process, other_processes) = (reading.ours, None);
                let (position, used) = (state.journal.position(), reading.used);
                let reading = DriverReading {
                    position,
                    device,
                    used,
                    reserved,
                    this_process,
                    other_processes,
                };
                state.journal.fact(Fact::Driver(reading));
            }
        })
    }
}
