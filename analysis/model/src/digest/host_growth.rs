//! Which Python containers grow in the host's memory, are copied by workers, or wait as garbage.

use std::{cmp::Reverse, collections::BTreeMap};

use whyoom_trace::{HostHolder, Path, Position, Tick, WorkerMemory, records};

use crate::{facts, holders::Holder, stages::Stages};

/// A container that gains less than this is not worth a word.
const SMALLEST_GROWTH: u64 = 16 << 20;
const MOST_GROWTHS: usize = 4;
/// A bound on a trace's number of DataLoader workers, so that no product overflows.
pub(super) const MOST_WORKERS: u32 = 1 << 10;
/// A container's bytes are estimated from a sample. At the same length, they must rise by more than
/// their size divided by this.
const SAMPLING_NOISE_DIVISOR: u64 = 16;
/// A worker copies at most this much for an item that it reads: the page that the item starts in.
const PAGE_BYTES: u64 = 4096;
const FEWEST_SIGHTINGS: usize = 3;
/// A rise is steady if several sightings each add more than the whole divided by this.
const STEADY_DIVISOR: u64 = 32;

records! {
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

/// One search's sight of a container.
struct Sighting<'a> {
    step: u64,
    workers: u32,
    holder: &'a HostHolder,
}

pub(super) fn growths(stages: &Stages) -> Vec<HostGrowth> {
    let mut series: BTreeMap<(&Path, Option<u32>), Vec<Sighting>> = BTreeMap::new();
    for search in facts!(stages.catalog, HostSearch) {
        let Some(step) = stages.steps.index_at(
            search.position.unwrap_or_else(|| position(search.millis, &stages.lifetimes.ticks)),
        ) else {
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
    // A worker searches once more as it ends, when it has had nothing to load for a while.
    if matches!(&all[..], [.., before, last] if last.workers > 0 && !rises(before, last)) {
        all.pop();
    }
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

/// The dataset's largest list of Python objects, if the workers copy it as they read it.
///
/// Forked workers share their parent's pages until they write to them, and reading an object writes
/// to its reference count. So their own memory rises through the epoch while no container grows.
pub(super) fn copied_by_workers(stages: &Stages) -> Option<HostGrowth> {
    let mut by_worker: BTreeMap<u32, Vec<&WorkerMemory>> = BTreeMap::new();
    facts!(stages.catalog, WorkerMemory)
        .for_each(|it| by_worker.entry(it.worker).or_default().push(it));
    let mut lists = BTreeMap::new();
    for search in facts!(stages.catalog, HostSearch) {
        let largest = search.holders.iter().max_by_key(|holder| copyable(holder));
        lists.extend(search.worker.zip(largest));
    }
    let step =
        |it: &WorkerMemory| stages.steps.index_at(position(it.millis, &stages.lifetimes.ticks));
    let copied = by_worker.into_iter().filter_map(|(worker, mut all)| {
        // Before the first step, a worker sets itself up and fills its queue.
        all.retain(|it| step(it).is_some());
        all.sort_by_key(|it| it.millis);
        let (first, last, list) = (all.first()?, all.last()?, lists.get(&worker)?);
        let rise = last.private.saturating_sub(first.private);
        let has_risen_on =
            all.windows(2).filter(|it| it[1].private > it[0].private + rise / STEADY_DIVISOR);
        let workers = last.workers.clamp(1, MOST_WORKERS);
        let bytes = rise.min(copyable(list)) * u64::from(workers);
        let (first_step, last_step) = (step(first)?, step(last)?);
        (has_risen_on.count() >= FEWEST_SIGHTINGS && bytes >= SMALLEST_GROWTH).then(|| HostGrowth {
            holder: Holder::written_at(&list.path, &list.writes),
            climb: Climb { bytes, first_step, steps: last_step.saturating_sub(first_step) },
            workers,
            length: list.length,
            max_length: None,
        })
    });
    copied.max_by_key(|found| found.climb.bytes)
}

fn copyable(holder: &HostHolder) -> u64 {
    holder.bytes.min(holder.length.unwrap_or(0).saturating_mul(PAGE_BYTES))
}

/// The most that reference cycles were seen to keep, if the steps make such cycles again and again.
pub(super) fn garbage(stages: &Stages) -> Option<HostGrowth> {
    let all = facts!(stages.catalog, HostGarbage).filter_map(|search| {
        Some((stages.steps.index_at(search.position?)?, search.holders.first()?))
    });
    let repeated =
        all.filter(|(step, cycle)| cycle.length.min(Some(*step)) >= Some(FEWEST_SIGHTINGS as u64));
    let (step, cycle) = repeated.max_by_key(|(_, cycle)| cycle.bytes)?;
    (cycle.bytes >= SMALLEST_GROWTH).then(|| HostGrowth {
        holder: Holder::written_at(&cycle.path, &cycle.writes),
        climb: Climb { bytes: cycle.bytes, first_step: 0, steps: step },
        length: cycle.length,
        ..HostGrowth::default()
    })
}

/// Where in the trace a time falls, by the two ticks around it. A worker knows only the time.
pub(super) fn position(millis: u64, ticks: &[Tick]) -> Position {
    let next = ticks.partition_point(|tick| tick.millis < millis);
    let before = next.checked_sub(1).map_or(Tick::default(), |at| ticks[at]);
    let Some(after) = ticks.get(next) else { return before.position };
    let share = millis.saturating_sub(before.millis) as f64
        / after.millis.saturating_sub(before.millis).max(1) as f64;
    before
        .position
        .saturating_add((share * after.position.saturating_sub(before.position) as f64) as u64)
}
