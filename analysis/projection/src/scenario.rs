//! A workload in some room: its peak at any batch size, and the one function that says "fits".

use std::rc::Rc;

use whyoom_model::digest::ratio;
use whyoom_trace::Capability;

use crate::{
    allocator::{Settings, TieBreak},
    answers::{Fit, Obstacle, Point, Projection, Refusal, Room},
    assumptions,
    baseline::Baseline,
    replay::{Peak, replay, sizes},
    scaling::Bound,
    workload::{Action, Block, Origin, Workload},
};

/// The share by which a replay of another batch size, or of only some steps, may be off, since
/// kernels choose scratch memory by size. The CPU's do so more.
const RESCALING_ERROR: f64 = 0.015;
const RESCALING_ERROR_ON_CPU: f64 = 0.05;
/// With this many times the room that a replay reserves, further replays would only cost time.
const ROOMY: u64 = 2;
/// A range whose top is more than this many times its bottom gets no verdict.
const WIDEST_RANGE: u64 = 2;
const UNLIMITED: u64 = u64::MAX / 4;
pub const LARGEST_BATCH: u64 = 1 << 24;
const CURVE_POINTS: usize = 240;

pub struct Scenario<'a> {
    pub baseline: &'a Baseline,
    /// The baseline's, or what remedies have made of it.
    pub workload: Rc<Workload>,
    pub room: Option<Room>,
}

fn widen(bytes: u64, share: f64) -> u64 {
    (bytes as f64 * (1.0 + share)).round() as u64
}

impl Scenario<'_> {
    fn is_as_recorded(&self) -> bool {
        Rc::ptr_eq(&self.workload, &self.baseline.workload)
    }

    /// Why no batch size but the recorded one can be asked about, if that is so.
    pub fn check_rescaling(&self) -> Result<(), Refusal> {
        let has_shapes = self.baseline.run.digest.environment.has(Capability::Shapes);
        match self.baseline.batch {
            None => Err(Refusal::UnknownBatch),
            _ if has_shapes || self.workload.blocks.iter().any(Block::follows_batch) => Ok(()),
            _ => Err(Refusal::NothingScales),
        }
    }

    /// The share of the peak by which the answer may be off. The sources of error have nothing to
    /// do with each other, so they add as squares.
    fn error(&self, batch: u64) -> f64 {
        let rescaling = match self.workload.allocator {
            _ if batch == self.workload.batch && self.baseline.extent.is_whole_run => 0.0,
            Some(_) => RESCALING_ERROR,
            None => RESCALING_ERROR_ON_CPU,
        };
        let squares = self.workload.errors.iter().chain([&rescaling]).map(|error| error * error);
        squares.sum::<f64>().sqrt().min(0.9)
    }

    /// The tensors' sizes added up, which is quick, and less than the allocator's rounding makes it.
    pub fn sum(&self, batch: u64, bound: Bound) -> Option<Peak> {
        replay(&self.workload, &sizes(&self.workload, batch, bound), None, UNLIMITED)
    }

    pub fn peak(&self, batch: u64, bound: Bound) -> Option<Peak> {
        self.in_room(batch, bound, UNLIMITED)
    }

    fn in_room(&self, batch: u64, bound: Bound, room: u64) -> Option<Peak> {
        let sizes = sizes(&self.workload, batch, bound);
        replay(&self.workload, &sizes, self.workload.allocator.as_ref(), room)
    }

    /// Whether the top of the range gets through the allocator. Fitting is not monotonic, so it
    /// must do so with the whole room too. Where ties go by address, another run's addresses
    /// differ, so it must do so in either order.
    pub fn top_gets_through(&self, batch: u64) -> bool {
        let room = self.room.filter(|_| !self.baseline.has_unseen_work());
        let Some(room) = room.map(Room::for_pytorch) else { return false };
        let less_error = (room as f64 / (1.0 + self.error(batch))) as u64;
        let (sizes, own) =
            (sizes(&self.workload, batch, Bound::High), self.workload.allocator.as_ref());
        let run =
            |settings: Option<&Settings>, room| replay(&self.workload, &sizes, settings, room);
        let Some(peak) = run(own, less_error) else { return false };
        let by_address = own.filter(|settings| settings.tie_break != TieBreak::OldestSegment);
        let mut others = by_address.into_iter().flat_map(|settings| {
            [TieBreak::OldestSegment, TieBreak::LowestAddress(Vec::new())]
                .map(|tie_break| Settings { tie_break, ..settings.clone() })
        });
        peak.reserved <= room / ROOMY
            || (run(own, room).is_some() && others.all(|it| run(Some(&it), less_error).is_some()))
    }

    /// The verdict on a batch size whose peak is `best`, and lies between `low` and `high`.
    fn fit(&self, batch: u64, best: &Peak, [low, high]: [u64; 2]) -> Fit {
        let Some(room) = self.room.map(Room::for_pytorch) else { return Fit::NoCapacity };
        let baseline = self.baseline;
        // What the run itself has shown outranks any replay, which skips steps that fragment the cache.
        if self.is_as_recorded() {
            let is_no_smaller =
                batch >= baseline.largest_batch_run().unwrap_or(self.workload.batch);
            if Some(batch) <= baseline.batch_that_fitted(room) {
                return Fit::Yes;
            } else if is_no_smaller && baseline.device().firm_peak() > room {
                return Fit::No(Obstacle::Size);
            } else if baseline.batch_that_failed(room).is_some_and(|failed| batch >= failed) {
                return Fit::No(if low > room { Obstacle::Size } else { Obstacle::RanOut });
            }
        }
        let plus_error = (room as f64 / (1.0 - self.error(batch))) as u64;
        let is_roomy = best.reserved as f64 * ratio(high, best.allocated) <= (room / ROOMY) as f64;
        if high > low.saturating_mul(WIDEST_RANGE) {
            Fit::TooWide
        } else if low > room {
            Fit::No(Obstacle::Size)
        } else if baseline.is_lower_bound() {
            Fit::Unfinished
        } else if high <= room && (is_roomy || self.top_gets_through(batch)) {
            Fit::Yes
        } else if [plus_error, room].iter().all(|&it| self.in_room(batch, Bound::Low, it).is_none())
        {
            Fit::No(Obstacle::Fragmentation)
        } else {
            Fit::TooClose
        }
    }

    /// At the recorded batch size, if `batch` is `None`.
    pub fn project(&self, batch: Option<u64>) -> Result<Projection, Refusal> {
        if batch.is_some() && batch != self.baseline.batch {
            self.check_rescaling()?;
        }
        let (baseline, batch) = (self.baseline, batch.unwrap_or(self.workload.batch));
        let peaks = [
            self.sum(batch, Bound::Low),
            self.peak(batch, Bound::Best),
            self.sum(batch, Bound::High),
            self.sum(batch, Bound::Best),
        ];
        let [Some(low), Some(best), Some(high), Some(sum)] = peaks else {
            return Err(Refusal::BatchTooLarge);
        };
        // Each end of the range has the estimate's rounding, which saves replaying the allocator for it.
        let error = self.error(batch);
        let range = |low: u64, best: u64, high: u64, sum: u64| {
            [
                widen(best.saturating_sub(sum - low.min(sum)), -error),
                widen(best + high.saturating_sub(sum), error),
            ]
        };
        let width = best.curve.len().div_ceil(CURVE_POINTS).max(1);
        let mut origin = Origin::default();
        let point = |start: usize| {
            for action in self.workload.actions[start..].iter().take(width) {
                if let Action::Allocate(id) = *action {
                    origin = self.workload.blocks[id as usize].origin;
                }
            }
            let top =
                |peak: &Peak| peak.curve[start..].iter().take(width).copied().max().unwrap_or(0);
            let range = range(top(&low), top(&best), top(&high), top(&sum));
            Point { allocated: top(&best), range, step: origin.step, phase: origin.phase }
        };
        let peak_allocated_range =
            range(low.allocated, best.allocated, high.allocated, sum.allocated);
        let mut projection = Projection {
            device: baseline.device().device,
            recorded_batch_size: baseline.batch,
            batch_size: baseline.batch.and(Some(batch)),
            peak_allocated: best.allocated,
            peak_allocated_range,
            peak_reserved: best.reserved,
            is_lower_bound: baseline.is_lower_bound(),
            breakdown: best.breakdown,
            phase: best.phase,
            room: self.room,
            fit: self.fit(batch, &best, peak_allocated_range),
            assumptions: Vec::new(),
            curve: (0..best.curve.len()).step_by(width).map(point).collect(),
        };
        let spread = high.allocated as f64 / low.allocated.max(1) as f64;
        projection.assumptions = assumptions::of(baseline, &self.workload, &projection, spread);
        Ok(projection)
    }

    /// The largest batch size whose whole range gets through.
    pub fn largest_batch(&self) -> Option<u64> {
        let room = self.room.filter(|_| !self.baseline.has_unseen_work())?.for_pytorch();
        // Where the tensors alone would fill the room, by bisection. Fragmentation takes it down from there.
        let (mut fitting, mut failing) = (0, LARGEST_BATCH + 1);
        while failing - fitting > 1 {
            let middle = (fitting + failing) / 2;
            let fits = self
                .sum(middle, Bound::High)
                .is_some_and(|it| widen(it.allocated, self.error(middle)) <= room);
            *(if fits { &mut fitting } else { &mut failing }) = middle;
        }
        let failed = self.baseline.batch_that_failed(room).filter(|_| self.is_as_recorded());
        let first = failed.map_or(fitting, |failed| fitting.min(failed - 1));
        // In strides of half a percent, down to about a third of that.
        let downwards =
            std::iter::successors(Some(first), |&batch| batch.checked_sub(1 + batch / 200));
        let replayed = downwards.take(200).find(|&batch| batch > 0 && self.top_gets_through(batch));
        replayed.max(self.baseline.batch_that_fitted(room).filter(|_| self.is_as_recorded()))
    }
}
