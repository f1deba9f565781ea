//! Answers questions about a run: its peak at another size, the largest batch, and what each lever saves.

use std::rc::Rc;

use whyoom_model::{digest::Digest, run::Run};
use whyoom_rules::Case;
use whyoom_trace::{Capability, Device, Position};

use crate::{
    allocator::{Settings, TieBreak},
    assumptions,
    baseline::{Baseline, Variant},
    gpus,
    lever::Lever,
    question::{Advice, Contexts, Obstacle, Projection, Question, Refusal, Saving},
    scaling::{Estimate, MOST_REDUCTION_SCRATCH, Scaling},
    simulate::Outcome,
};

/// Scratch memory that appears only at other sizes, and rounding, stay within this share.
const MARGIN: f64 = 0.03;
/// The CPU's kernels choose scratch sizes by their own rules.
const CPU_MARGIN: f64 = 0.05;
/// The largest batch must also fit in this share of the room: an under-estimate costs a crash.
const SAFE_SHARE: f64 = 0.985;
/// What a wrong reading of a length that equals a width may add or take away.
const LENGTH_DOUBT: f64 = 0.25;
const UNLIMITED: u64 = u64::MAX / 4;
const LARGEST_BATCH: u64 = 1 << 24;
const CHART_POINTS: u64 = 16;
const CURVE_POINTS: usize = 240;

pub struct Projector {
    pub(crate) baseline: Baseline,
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
            if other.knows_batch
                && other.batch != baseline.batch
                && !other.is_nameless()
                && !baseline.is_nameless()
            {
                baseline.pair(&other.run, &other.plan, |_| true, other.batch);
            }
        }
        Ok(Projector { baseline: baseline.ready() })
    }

    /// Of the run that is projected from.
    pub fn digest(&self) -> &Digest {
        &self.baseline.run.digest
    }

    /// The levers worth trying on this run.
    pub fn levers(&self) -> Vec<Lever> {
        let all = Lever::worth_trying(&self.baseline.run.digest);
        all.iter().filter(|lever| self.baseline.check(lever, &all).is_ok()).cloned().collect()
    }

    /// The capacity, and how much of it is not PyTorch's.
    pub(crate) fn room(&self, question: &Question) -> (Option<u64>, u64) {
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

    /// The room that the recorded run had, if it is known.
    fn room_had(&self) -> Option<u64> {
        let device = self.baseline.digest();
        device.capacity.map(|capacity| capacity.saturating_sub(device.outside_at(Position::MAX)))
    }

    /// Skipped steps fragment the cache too, so a replay may get through where the run did not.
    fn is_what_failed(&self, levers: &[Lever], batch: u64, room: u64) -> bool {
        let is_same = levers.is_empty() && batch >= self.baseline.batches.last();
        self.baseline.fatal_oom().is_some() && is_same && Some(room) <= self.room_had()
    }

    /// The largest batch that the run itself has shown to fit.
    fn proven(&self, levers: &[Lever], room: u64) -> Option<u64> {
        let had = self.room_had().map(|had| had.min(self.baseline.digest().peak_reserved));
        let ran = self.baseline.batches.largest_that_ran(self.baseline.fatal_oom().is_some());
        ran.filter(|_| levers.is_empty() && had.is_some_and(|had| had <= room))
    }

    /// Where ties go by address, another run's addresses differ, so it must fit in either order.
    pub(crate) fn gets_through(
        &self,
        variant: &Variant,
        batch: u64,
        estimate: Estimate,
        safe: u64,
        room: u64,
    ) -> bool {
        let fits = |variant: &Variant, room| {
            self.baseline.replay(variant, batch, estimate, room).is_some()
        };
        let by_address = variant
            .settings
            .iter()
            .filter(|settings| settings.tie_break != TieBreak::OldestSegment);
        let mut others = by_address.flat_map(|settings| {
            [TieBreak::OldestSegment, TieBreak::LowestAddress(Vec::new())]
                .map(|tie_break| Settings { tie_break, ..settings.clone() })
        });
        fits(variant, safe)
            && fits(variant, room)
            && others.all(|settings| fits(&variant.with(Some(settings)), safe))
    }

    pub fn project(&self, question: &Question) -> Result<Projection, Refusal> {
        if !self.baseline.knows_batch && question.batch_size.is_some() {
            return Err(Refusal::UnknownBatch);
        }
        if question.batch_size.is_some_and(|batch| batch != self.baseline.batch) && self.is_blind()
        {
            return Err(Refusal::NothingScales);
        }
        question
            .levers
            .iter()
            .try_for_each(|lever| self.baseline.check(lever, &question.levers))?;
        let (variant, batch) = (
            self.baseline.variant(&question.levers),
            question.batch_size.unwrap_or(self.baseline.batch),
        );
        // The allocator only adds to the tensors' sizes, so the low end can do without its slow replay.
        let bare = variant.without_allocator();
        let replay = |estimate| {
            let variant = if estimate == Estimate::Low { &bare } else { &variant };
            self.baseline.replay(variant, batch, estimate, UNLIMITED).ok_or(Refusal::BatchTooLarge)
        };
        let best = replay(Estimate::Best)?;
        let extreme = |estimate| {
            let ratio = batch as f64 / self.baseline.batch as f64;
            let is_best = |scaling: &Scaling| {
                batch == self.baseline.batch || scaling.power(ratio, estimate) == scaling.guess
            };
            let has_doubt = variant.blocks.iter().any(|block| block.doubt > 0.0);
            if !has_doubt && self.baseline.scalings.iter().all(is_best) {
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
        let moved = question.levers.iter().filter(|lever| !variant.idle.contains(lever));
        let doubt = if self.baseline.doubts_length(&question.levers) { LENGTH_DOUBT } else { 0.0 };
        let margin = (rescaling + doubt + moved.map(Lever::error).sum::<f64>()).min(0.9);
        let widen = |bytes: u64, by: f64| (bytes as f64 * (1.0 + by)).round() as u64;
        // A reduction takes scratch memory only from some size on, and never more than it reads.
        let grows = batch > self.baseline.batch && self.baseline.settings.is_some();
        let scratch = if grows { best.largest.min(MOST_REDUCTION_SCRATCH as u64) } else { 0 };
        let (capacity, outside) = self.room(question);
        let obstacle = capacity.map(|capacity| {
            self.obstacle(
                &question.levers,
                &variant,
                batch,
                &best,
                capacity.saturating_sub(outside),
            )
        });
        let fits = obstacle.map(|obstacle| obstacle.is_none());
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
                widen(high.allocated.max(best.allocated), margin) + scratch,
            ],
            peak_reserved: best.reserved,
            is_lower_bound: self.baseline.is_lower_bound(),
            breakdown: best.breakdown,
            phase: best.phase,
            capacity,
            outside,
            // What is known to be too little can only show that something does not fit.
            fits: fits.filter(|&fits| !fits || self.is_sure(question, batch, outside)),
            obstacle: obstacle.flatten().filter(|_| Some(best.allocated) <= capacity),
            assumptions: Vec::new(),
            curve: curve
                .map(|((low, best), high)| {
                    [widen(low.min(best), -margin), best, widen(high.max(best), margin)]
                })
                .collect(),
        };
        projection.assumptions = assumptions::of(
            &self.baseline,
            question,
            &projection,
            (low.allocated, high.allocated),
            &variant.idle,
        );
        Ok(projection)
    }

    /// Without shapes, sizes that do not divide by the batch size show nothing.
    fn is_blind(&self) -> bool {
        let follows =
            self.baseline.plan.blocks.iter().any(|block| self.baseline.follows_batch(block));
        !follows && !self.baseline.run.digest.environment.has(Capability::Shapes)
    }

    /// Without shapes the best scalings are a guess, on which no batch size is recommended.
    pub(crate) fn trusted(&self) -> Estimate {
        if self.digest().environment.has(Capability::Shapes) {
            Estimate::Best
        } else {
            Estimate::High
        }
    }

    /// Whether a replay that gets through shows that the program fits.
    fn is_sure(&self, question: &Question, batch: u64, outside: u64) -> bool {
        let room = self.room(question).0.unwrap_or(0).saturating_sub(outside);
        let fits_at_worst = || {
            let variant = self.baseline.variant(&question.levers);
            self.baseline.replay(&variant, batch, Estimate::High, room).is_some()
        };
        let is_known = !self.baseline.is_lower_bound()
            && (self.trusted() == Estimate::Best || fits_at_worst());
        is_known || Some(batch) <= self.proven(&question.levers, room)
    }

    /// `None` if it fits. The largest batch is chosen by the same rule, so that the two agree.
    fn obstacle(
        &self,
        levers: &[Lever],
        variant: &Variant,
        batch: u64,
        best: &Outcome,
        room: u64,
    ) -> Option<Obstacle> {
        let safe = (room as f64 * SAFE_SHARE) as u64;
        // A history that has lost its start shows less than the run is known to have needed.
        let is_as_recorded = levers.is_empty()
            && batch
                >= self.baseline.batches.largest_that_ran(false).unwrap_or(self.baseline.batch);
        let known = if is_as_recorded { self.baseline.digest().firm_peak() } else { 0 };
        match () {
            () if Some(batch) <= self.proven(levers, room) => None,
            () if best.allocated.max(known) > room => Some(Obstacle::Outside),
            () if self.is_what_failed(levers, batch, room) => Some(Obstacle::RanOut),
            () if best.reserved <= safe / 2
                || self.gets_through(variant, batch, Estimate::Best, safe, room) =>
            {
                None
            }
            () if self.baseline.replay(variant, batch, Estimate::Best, room).is_some() => {
                Some(Obstacle::TooTight)
            }
            () => Some(Obstacle::Fragmentation),
        }
    }

    /// Fitting is not monotonic in the batch size, so the size that is returned is itself replayed.
    pub(crate) fn largest(
        &self,
        variant: &Variant,
        estimate: Estimate,
        safe: u64,
        room: u64,
    ) -> Option<u64> {
        // Where the tensors alone would fill the room, by bisection. Fragmentation takes it down from there.
        let bare = variant.without_allocator();
        let (mut fitting, mut failing) = (0, LARGEST_BATCH + 1);
        while failing - fitting > 1 {
            let middle = (fitting + failing) / 2;
            *(if self.baseline.replay(&bare, middle, estimate, safe).is_some() {
                &mut fitting
            } else {
                &mut failing
            }) = middle;
        }
        let downwards =
            std::iter::successors(Some(fitting), |&batch| batch.checked_sub(1 + batch / 200));
        downwards
            .take(200)
            .find(|&batch| batch > 0 && self.gets_through(variant, batch, estimate, safe, room))
    }

    pub fn advise(&self, question: &Question) -> Advice {
        let (baseline, levers) = (&self.baseline, &question.levers[..]);
        if !baseline.knows_batch || self.is_blind() {
            return Advice::default();
        }
        let (variant, (capacity, outside)) = (baseline.variant(levers), self.room(question));
        let room = capacity.map(|capacity| capacity.saturating_sub(outside));
        let safe = |room: u64| (room as f64 * SAFE_SHARE) as u64;
        let largest = room.and_then(|room| {
            let replayed = self.largest(&variant, self.trusted(), safe(room), room);
            let failed = baseline.batches.last();
            let replayed = replayed.map(|size| {
                if self.is_what_failed(levers, size, room) { failed - 1 } else { size }
            });
            replayed.filter(|&size| size > 0).max(self.proven(levers, room))
        });
        let accumulation = largest
            .zip(room)
            .filter(|&(largest, _)| {
                largest < baseline.batch && baseline.run.digest.training_steps > 0
            })
            .and_then(|(largest, room)| {
                let variant = baseline.variant(&[levers, &[Lever::Accumulation]].concat());
                let divisors = (2..=baseline.batch.min(4096))
                    .filter(|steps| baseline.batch.is_multiple_of(*steps));
                let mut splits = divisors.map(|steps| (baseline.batch / steps, steps));
                splits.find(|&(batch, _)| {
                    batch <= largest
                        && self.gets_through(&variant, batch, Estimate::Best, safe(room), room)
                })
            });
        let is_unbounded = largest == Some(LARGEST_BATCH);
        let largest_batch_size = largest.filter(|_| !is_unbounded);
        let (bare, reach) = (
            variant.without_allocator(),
            (4 * baseline.batch).max(2 * largest_batch_size.unwrap_or(0)),
        );
        let sizes = (0..=CHART_POINTS).map(|nth| 1 + (reach - 1) * nth / CHART_POINTS);
        let peaks = sizes
            .filter_map(|batch| {
                Some((batch, baseline.replay(&bare, batch, Estimate::Best, UNLIMITED)?.allocated))
            })
            .collect();
        Advice {
            largest_batch_size,
            is_unbounded,
            accumulation,
            peaks,
            contexts: self.contexts(question, room),
        }
    }

    /// For inference: powers of two of the batch size, by those of the context's length.
    fn contexts(&self, question: &Question, room: Option<u64>) -> Option<Contexts> {
        let baseline = &self.baseline;
        let [length] = baseline.run.digest.axes.lengths()[..] else { return None };
        baseline
            .check(&Lever::Tokens(length), &[])
            .ok()
            .filter(|()| baseline.run.digest.training_steps == 0)?;
        let first = length.min(1 << 32).next_power_of_two().div_ceil(2);
        let tokens: Vec<u64> = (0..5).map(|doublings| first << doublings).collect();
        let mut rows = [1, 4, 16, 64].map(|batch| (batch, Vec::new()));
        let is_length = |lever: &&Lever| matches!(lever, Lever::Input(_) | Lever::Tokens(_));
        for &length in &tokens {
            let levers: Vec<Lever> = question
                .levers
                .iter()
                .filter(|lever| !is_length(lever))
                .cloned()
                .chain([Lever::Tokens(length)])
                .collect();
            let variant = baseline.variant(&levers);
            for (batch, cells) in &mut rows {
                let best = baseline.replay(&variant, *batch, Estimate::Best, UNLIMITED)?;
                cells.push((
                    best.allocated,
                    room.map(|room| {
                        self.obstacle(&levers, &variant, *batch, &best, room).is_none()
                    }),
                ));
            }
        }
        Some(Contexts { tokens, rows: rows.into() })
    }

    /// What each further lever would save on its own, largest first.
    pub fn savings(&self, question: &Question) -> Vec<Saving> {
        let batch = question
            .batch_size
            .filter(|_| self.baseline.knows_batch)
            .unwrap_or(self.baseline.batch);
        let outcome = |levers: &[Lever]| {
            self.baseline
                .replay(&self.baseline.variant(levers), batch, Estimate::Best, UNLIMITED)
                .unwrap_or_default()
        };
        let now = outcome(&question.levers);
        let is_new = |lever: &Lever| {
            !question.levers.contains(lever) && self.baseline.check(lever, &question.levers).is_ok()
        };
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
