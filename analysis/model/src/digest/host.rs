//! The host's memory: its peak, whether it climbs, and which containers grow.

use std::{cmp::Reverse, collections::BTreeMap};

use whyoom_trace::{Device, HostHolder, HostReading, HostSearch, Path, Position, Tick, records};

use crate::{facts, holders::Holder, numbers::ratio, stages::Stages};

/// A smaller rise of the whole process is noise: caches, arenas and late imports add a few dozen
/// MiB to any.
const SMALLEST_CLIMB: u64 = 64 << 20;
/// One container's size has no such noise, so less of its growth is enough.
const SMALLEST_GROWTH: u64 = 16 << 20;
const MOST_GROWTHS: usize = 4;
/// A bound on a trace's number of DataLoader workers, so that no product overflows.
const MOST_WORKERS: u32 = 1 << 10;
/// A climb is steady if each quarter adds at least the whole climb divided by this.
const LEAST_QUARTER_DIVISOR: u64 = 8;
/// A container's bytes are estimated from a sample. At the same length, they must rise by more than
/// their size divided by this.
const SAMPLING_NOISE_DIVISOR: u64 = 16;

records! {
    pub struct Host {
        /// The reading with the most in use, and the one with the most in `/dev/shm`.
        pub peak: HostReading,
        pub shared_peak: HostReading,
        /// The most page-locked memory that PyTorch had.
        pub pinned: u64,
        /// What the whole process gains step after step, beyond the CPU's tensors.
        pub climb: Option<Climb>,
        /// The containers that grow, largest first.
        pub growths: Vec<HostGrowth>,
    }

    /// A rise of `bytes` over a number of `steps`.
    #[derive(Copy)]
    pub struct Climb {
        pub bytes: u64,
        pub first_step: u64,
        pub steps: u64,
    }

    /// A container or an array that was still growing when it was last seen.
    pub struct HostGrowth {
        pub holder: Holder,
        /// For a container in DataLoader workers, the sum over all the workers.
        pub climb: Climb,
        /// The number of DataLoader workers, or 0 for a container in the main process.
        pub workers: u32,
        pub length: Option<u64>,
        pub max_length: Option<u64>,
    }
}

impl Climb {
    pub fn bytes_per_step(&self) -> u64 {
        self.bytes / self.steps.max(1)
    }
}

pub(super) fn find(stages: &Stages) -> Option<Host> {
    let readings: Vec<&HostReading> = facts!(stages.catalog, Host).collect();
    let least = readings.iter().map(|one| one.used).min()?;
    let peak = **readings.iter().max_by_key(|one| one.used)?;
    let mut growths = growths(stages);
    // A container's size is estimated from a sample, and may be wrong. Drop any growth that is over
    // twice what the system itself saw memory rise by.
    growths.retain(|growth| counted_bytes(stages, growth, &readings) / 2 <= peak.used - least);
    // A rehearsal that looks through a loader loads many batches within one step. What that adds to
    // the process or to its workers is no growth for each step.
    let has_a_step_for_each_batch = facts!(stages.catalog, ShortLoop).next().is_none();
    growths.retain(|growth| has_a_step_for_each_batch || growth.workers == 0);
    Some(Host {
        peak,
        shared_peak: **readings.iter().max_by_key(|one| one.shared)?,
        pinned: facts!(stages.catalog, HostSearch).filter_map(|one| one.pinned).max().unwrap_or(0),
        climb: climb(stages, &readings).filter(|_| has_a_step_for_each_batch),
        growths,
    })
}

/// The part of a growth that came before the system's last reading that includes it. Workers'
/// memory is slow to read, so it is read rarely, and it is gone once they end.
fn counted_bytes(stages: &Stages, growth: &HostGrowth, readings: &[&HostReading]) -> u64 {
    let Climb { bytes, first_step, steps } = growth.climb;
    let last = readings.iter().rfind(|one| growth.workers == 0 || one.by_workers > 0);
    let step = last.and_then(|one| stages.steps.index_at(one.position)).unwrap_or(0);
    (bytes as f64 * ratio(step.saturating_sub(first_step).min(steps), steps)) as u64
}

/// Whether the process's memory climbs, beyond its CPU tensors. The first quarter of the steps is
/// warm-up, and memory must rise in each of the other three.
fn climb(stages: &Stages, readings: &[&HostReading]) -> Option<Climb> {
    const FEWEST_STEPS: usize = 8;
    let starts = &stages.steps.boundaries;
    let last = starts.len().checked_sub(1).filter(|&last| last >= FEWEST_STEPS)?;
    let quarters = [1, 2, 3, 4].map(|quarter| starts[quarter * last / 4]);
    let cpu = stages.device(Device::Cpu).map_or(&[][..], |cpu| &cpu.steps.buckets);
    let beyond_tensors = |position: Position| {
        let used = readings.iter().rfind(|one| one.position <= position).map_or(0, |one| one.used);
        let tensors = cpu.iter().filter(|step| step.start < position).map(|step| step.peak).max();
        used.saturating_sub(tensors.unwrap_or(0))
    };
    let levels = quarters.map(|start| beyond_tensors(start.time.position));
    let bytes = levels[3].saturating_sub(levels[0]);
    let is_steady =
        levels.windows(2).all(|pair| pair[1] >= pair[0] + bytes / LEAST_QUARTER_DIVISOR);
    let (first_step, steps) =
        (quarters[0].index, quarters[3].index.saturating_sub(quarters[0].index));
    (is_steady && bytes >= SMALLEST_CLIMB).then_some(Climb { bytes, first_step, steps })
}

/// One search's sight of a container.
struct Sighting<'a> {
    step: u64,
    workers: u32,
    holder: &'a HostHolder,
}

fn growths(stages: &Stages) -> Vec<HostGrowth> {
    let mut series: BTreeMap<(&Path, Option<u32>), Vec<Sighting>> = BTreeMap::new();
    for search in facts!(stages.catalog, HostSearch) {
        let Some(step) = stages.steps.index_at(position(search, &stages.lifetimes.ticks)) else {
            continue;
        };
        for holder in &search.holders {
            let seen = Sighting { step, workers: search.workers.min(MOST_WORKERS), holder };
            series.entry((&holder.path, search.worker)).or_default().push(seen);
        }
    }
    let mut found: Vec<HostGrowth> = series.into_values().filter_map(growth).collect();
    found.sort_by_key(|one| Reverse(one.climb.bytes));
    // The same container is seen again in each epoch's new workers, and under several names.
    let mut distinct: Vec<HostGrowth> = Vec::new();
    for one in found {
        let is_same = |known: &HostGrowth| {
            known.holder.path == one.holder.path
                || known
                    .holder
                    .writes
                    .first()
                    .is_some_and(|at| one.holder.writes.first() == Some(at))
        };
        if distinct.len() < MOST_GROWTHS && !distinct.iter().any(is_same) {
            distinct.push(one);
        }
    }
    distinct
}

/// The growth of one container: its unbroken rise up to its last sighting, if that is long and
/// large enough.
fn growth(mut all: Vec<Sighting>) -> Option<HostGrowth> {
    const FEWEST_SIGHTINGS: usize = 3;
    all.sort_by_key(|seen| seen.step);
    all.dedup_by_key(|seen| seen.step);
    let size = |seen: &Sighting| (seen.holder.length, seen.holder.bytes);
    let rises = |earlier: &Sighting, later: &Sighting| match size(earlier).0 == size(later).0 {
        true => {
            later.holder.bytes
                > earlier.holder.bytes + earlier.holder.bytes / SAMPLING_NOISE_DIVISOR
        }
        false => size(later) > size(earlier),
    };
    let rise = all.chunk_by(rises).next_back().filter(|rise| rise.len() >= FEWEST_SIGHTINGS)?;
    let (first, last) = (rise.first()?, rise.last()?);
    let bytes =
        last.holder.bytes.saturating_sub(first.holder.bytes) * u64::from(last.workers.max(1));
    (bytes >= SMALLEST_GROWTH).then(|| HostGrowth {
        holder: Holder::written_at(&last.holder.path, &last.holder.writes),
        climb: Climb { bytes, first_step: first.step, steps: last.step - first.step },
        workers: last.workers,
        length: last.holder.length,
        max_length: last.holder.max_length,
    })
}

/// Where in the trace a search falls. A worker's search has only a time, so its position is
/// interpolated between the two ticks around that time.
fn position(search: &HostSearch, ticks: &[Tick]) -> Position {
    search.position.unwrap_or_else(|| {
        let next = ticks.partition_point(|tick| tick.millis < search.millis);
        let before = next.checked_sub(1).map_or(Tick::default(), |at| ticks[at]);
        let Some(after) = ticks.get(next) else { return before.position };
        let share = search.millis.saturating_sub(before.millis) as f64
            / after.millis.saturating_sub(before.millis).max(1) as f64;
        before
            .position
            .saturating_add((share * after.position.saturating_sub(before.position) as f64) as u64)
    })
}
