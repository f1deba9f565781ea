//! The host's memory: its peak, and whether it climbs.

use whyoom_trace::{Device, HostReading, Position, WorkerMemory, records};

use super::host_growth::{self, Climb, HostGrowth, MOST_WORKERS};
use crate::{facts, numbers::ratio, stages::Stages};

/// A smaller rise of the whole process is noise: caches, arenas and late imports add a few dozen
/// MiB to any.
const SMALLEST_CLIMB: u64 = 64 << 20;
/// A climb is steady if each quarter adds at least the whole climb divided by this.
const LEAST_QUARTER_DIVISOR: u64 = 8;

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
        /// A list in the dataset that does not grow, and that each worker copies by reading it.
        pub copied: Option<HostGrowth>,
        /// A reference cycle that is made again and again. Its `length` counts the cycles.
        pub garbage: Option<HostGrowth>,
    }

}

pub(super) fn find(stages: &Stages) -> Option<Host> {
    let readings: Vec<&HostReading> = facts!(stages.catalog, Host).collect();
    let least = readings.iter().map(|one| one.used).min()?;
    let peak = **readings.iter().max_by_key(|one| one.used)?;
    let peak =
        with_workers_at_most(stages, &readings).filter(|it| it.used > peak.used).unwrap_or(peak);
    let mut growths = host_growth::growths(stages);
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
        copied: host_growth::copied_by_workers(stages)
            .filter(|_| growths.iter().all(|growth| growth.workers == 0)),
        garbage: host_growth::garbage(stages),
        growths,
    })
}

/// Workers' memory is slow to read from outside, so readings miss the end of an epoch, when it is
/// highest. This adds what the first worker has gained since the last reading, for each worker.
fn with_workers_at_most(stages: &Stages, readings: &[&HostReading]) -> Option<HostReading> {
    let position = |it: &WorkerMemory| host_growth::position(it.millis, &stages.lifetimes.ticks);
    let most = facts!(stages.catalog, WorkerMemory).max_by_key(|it| it.private)?;
    let reading = readings.iter().rfind(|it| it.position <= position(most))?;
    let own = facts!(stages.catalog, WorkerMemory).filter(|it| it.worker == most.worker);
    // The first sighting since the reading errs on the low side.
    let since = own.filter(|it| position(it) >= reading.position).map(|it| it.private).min()?;
    let counted = if reading.by_workers > 0 { since } else { 0 };
    let gained = (most.private - counted) * u64::from(most.workers.min(MOST_WORKERS));
    let gained = gained.min(whyoom_trace::limits::SIZE);
    Some(HostReading {
        used: reading.used + gained,
        by_workers: reading.by_workers + gained,
        ..**reading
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
