//! Answers questions about a run: its peak at another size, the largest batch, and what each lever saves.

use std::rc::Rc;

use whyoom_model::run::Run;
use whyoom_rules::Case;
use whyoom_trace::{Device, Position};

use crate::{
    assumptions,
    baseline::Baseline,
    gpus,
    lever::Lever,
    question::{Advice, Projection, Question, Refusal, Saving},
    scaling::{Estimate, Scaling},
    simulate::Outcome,
};

/// Scratch memory that appears only at other sizes, and rounding, stay within this share.
const MARGIN: f64 = 0.03;
/// The CPU's kernels choose scratch sizes by their own rules.
const CPU_MARGIN: f64 = 0.05;
/// The largest batch must also fit in this share of the room: an under-estimate costs a crash.
const SAFE_SHARE: f64 = 0.985;
const LARGEST_BATCH: u64 = 1 << 24;
const CURVE_POINTS: usize = 240;

pub struct Projector {
    baseline: Baseline,
}

impl Projector {
    /// Each run comes with its batch size, if the user gave one. The largest is projected from,
    /// and the others tell how each of its allocations scales.
    pub fn new(runs: &[(Rc<Run>, Option<u64>)], device: Option<Device>) -> Result<Self, Refusal> {
        let mut runs: Vec<_> = runs
            .iter()
            .map(|(run, batch)| {
                (run, batch.or(run.digest.axes.batch_size).filter(|&size| size > 0))
            })
            .collect();
        runs.sort_by_key(|&(_, batch)| std::cmp::Reverse(batch));
        let mut all = runs.into_iter().map(|(run, batch)| Baseline::new(run, batch, device));
        let mut baseline = all.next().ok_or(Refusal::NoAllocations)??;
        for other in all {
            let other = other?;
            if other.knows_batch && other.batch != baseline.batch {
                baseline.pair(&other.run, &other.plan, |_| true, other.batch);
            }
        }
        Ok(Projector { baseline })
    }

    /// The levers worth trying on this run.
    pub fn levers(&self) -> Vec<Lever> {
        Lever::worth_trying(&self.baseline.run.digest)
    }

    /// The capacity, and how much of it is not PyTorch's.
    fn room(&self, question: &Question) -> (Option<u64>, u64) {
        /// A smaller capacity than this is a budget for tensors, and no whole GPU.
        const SMALLEST_GPU: u64 = 2 << 30;
        let case = Case::new(&self.baseline.run.digest, self.baseline.digest(), question.capacity);
        // What the process holds beyond any context, as NCCL does, it would hold on any card.
        let own = self.baseline.digest().outside.and_then(|reading| reading.own());
        let libraries = own.unwrap_or(0).saturating_sub(gpus::LARGE_CONTEXT);
        match question.gpu.as_deref().and_then(gpus::named) {
            Some(gpu) => (Some(gpu.capacity), gpu.context + libraries),
            None if case.allowance().is_some() => (case.allowance(), 0),
            None if self.baseline.settings.is_none() && case.capacity >= Some(SMALLEST_GPU) => {
                (case.capacity, gpus::CONTEXT)
            }
            None => (case.capacity, case.outside()),
        }
    }

    /// Skipped steps fragment the cache too, so a replay may get through where the run did not.
    fn is_what_failed(&self, question: &Question, batch: u64, room: u64) -> bool {
        let had = self.baseline.digest().capacity.map(|capacity| {
            capacity.saturating_sub(self.baseline.digest().outside_at(Position::MAX))
        });
        self.baseline.fatal_oom().is_some()
            && question.levers.is_empty()
            && batch == self.baseline.batch
            && Some(room) <= had
    }

    pub fn project(&self, question: &Question) -> Result<Projection, Refusal> {
        if !self.baseline.knows_batch && question.batch_size.is_some() {
            return Err(Refusal::UnknownBatch);
        }
        for lever in &question.levers {
            if let Lever::Checkpoint(modules) = lever {
                self.baseline.check_modules(modules)?;
            }
        }
        let (variant, batch) = (
            self.baseline.variant(&question.levers),
            question.batch_size.unwrap_or(self.baseline.batch),
        );
        // The allocator only adds to the tensors' sizes, so the low end can do without its slow replay.
        let bare = variant.without_allocator();
        let replay = |estimate| {
            let variant = if estimate == Estimate::Low { &bare } else { &variant };
            self.baseline
                .replay(variant, batch, estimate, u64::MAX / 4)
                .ok_or(Refusal::BatchTooLarge)
        };
        let best = replay(Estimate::Best)?;
        let extreme = |estimate| {
            let ratio = batch as f64 / self.baseline.batch as f64;
            let is_best = |scaling: &Scaling| {
                batch == self.baseline.batch || scaling.power(ratio, estimate) == scaling.guess
            };
            if self.baseline.scalings.iter().all(is_best) {
                Ok(best.clone())
            } else {
                replay(estimate)
            }
        };
        let (low, high) = (extreme(Estimate::Low)?, extreme(Estimate::High)?);
        let rescaling = match self.baseline.settings {
            _ if batch == self.baseline.batch && self.baseline.plan.is_whole_run => 0.0,
            Some(_) => MARGIN,
            None => CPU_MARGIN,
        };
        let margin = rescaling + question.levers.iter().map(Lever::error).sum::<f64>();
        let widen = |bytes: u64, by: f64| (bytes as f64 * (1.0 + by)).round() as u64;
        let (capacity, outside) = self.room(question);
        let fits = capacity.map(|capacity| capacity.saturating_sub(outside)).map(|room| {
            let gets_through = || {
                best.reserved <= room
                    || (best.allocated <= room
                        && self.baseline.replay(&variant, batch, Estimate::Best, room).is_some())
            };
            !self.is_what_failed(question, batch, room) && gets_through()
        });
        let width = best.curve.len().div_ceil(CURVE_POINTS).max(1);
        let tops = |outcome: &Outcome| {
            outcome
                .curve
                .chunks(width)
                .map(|part| part.iter().copied().max().unwrap_or(0))
                .collect::<Vec<_>>()
        };
        let curve = tops(&low).into_iter().zip(tops(&best)).zip(tops(&high));
        let mut projection = Projection {
            device: self.baseline.digest().device,
            recorded_batch_size: self.baseline.knows_batch.then_some(self.baseline.batch),
            batch_size: self.baseline.knows_batch.then_some(batch),
            peak_allocated: best.allocated,
            peak_allocated_range: [
                widen(low.allocated.min(best.allocated), -margin),
                widen(high.allocated.max(best.allocated), margin),
            ],
            peak_reserved: best.reserved,
            is_lower_bound: self.baseline.is_lower_bound(),
            breakdown: best.breakdown,
            phase: best.phase,
            capacity,
            outside,
            // What is known to be too little can only show that something does not fit.
            fits: fits.filter(|&fits| !(fits && self.baseline.is_lower_bound())),
            assumptions: Vec::new(),
            curve: curve
                .map(|((low, best), high)| {
                    [widen(low.min(best), -margin), best, widen(high.max(best), margin)]
                })
                .collect(),
        };
        projection.assumptions =
            assumptions::of(&self.baseline, question, &projection, (low.allocated, high.allocated));
        Ok(projection)
    }

    /// Fitting is not monotonic in the batch size, so the size that is recommended is itself replayed.
    pub fn advise(&self, question: &Question) -> Advice {
        let ((Some(capacity), outside), true) = (self.room(question), self.baseline.knows_batch)
        else {
            return Advice::default();
        };
        let (variant, room) =
            (self.baseline.variant(&question.levers), capacity.saturating_sub(outside));
        let safe = (room as f64
            * (SAFE_SHARE - question.levers.iter().map(Lever::error).sum::<f64>()))
            as u64;
        let fits_in = |batch, room| {
            !self.is_what_failed(question, batch, room)
                && self.baseline.replay(&variant, batch, Estimate::Best, room).is_some()
        };
        // Where the tensors alone would fill the room, by bisection. Fragmentation takes it down from there.
        let bare = variant.without_allocator();
        let (mut fitting, mut failing) = (0, LARGEST_BATCH);
        while failing - fitting > 1 {
            let middle = (fitting + failing) / 2;
            *(if self.baseline.replay(&bare, middle, Estimate::Best, safe).is_some() {
                &mut fitting
            } else {
                &mut failing
            }) = middle;
        }
        let downwards =
            std::iter::successors(Some(fitting), |&batch| batch.checked_sub(1 + batch / 200));
        let fits = |&batch: &u64| batch > 0 && fits_in(batch, safe) && fits_in(batch, room);
        let is_unbounded = fitting + 1 == LARGEST_BATCH;
        let largest_batch_size = downwards.take(200).find(fits).filter(|_| !is_unbounded);
        let divisors = (2..=self.baseline.batch.min(4096))
            .filter(|steps| self.baseline.batch.is_multiple_of(*steps))
            .map(|steps| (self.baseline.batch / steps, steps));
        let accumulation = largest_batch_size
            .filter(|&largest| largest < self.baseline.batch)
            .and_then(|largest| {
                divisors.filter(|&(batch, _)| batch <= largest).find(|(batch, _)| fits(batch))
            });
        Advice { largest_batch_size, is_unbounded, accumulation }
    }

    /// What each further lever would save on its own, largest first.
    pub fn savings(&self, question: &Question) -> Vec<Saving> {
        let batch = question
            .batch_size
            .filter(|_| self.baseline.knows_batch)
            .unwrap_or(self.baseline.batch);
        let outcome = |levers: &[Lever]| {
            self.baseline
                .replay(&self.baseline.variant(levers), batch, Estimate::Best, u64::MAX / 4)
                .unwrap_or_default()
        };
        let now = outcome(&question.levers);
        let is_new = |lever: &Lever| !question.levers.contains(lever);
        let savings = self.levers().into_iter().filter(is_new).map(|lever| {
            let then = outcome(&[&question.levers[..], std::slice::from_ref(&lever)].concat());
            let saves = match lever {
                Lever::Allocator(_) => now.reserved.saturating_sub(then.reserved),
                _ => now.allocated.saturating_sub(then.allocated),
            };
            Saving { lever, peak_allocated: then.allocated, saves }
        });
        let mut savings: Vec<Saving> =
            savings.filter(|saving| saving.saves > now.allocated / 100).collect();
        savings.sort_by_key(|saving| std::cmp::Reverse(saving.saves));
        savings
    }
}
