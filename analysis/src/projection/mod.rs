//! What would fit: rescales each allocation, and replays the result through the allocator's model.

mod allocator;
mod assumptions;
mod batch;
pub mod gpus;
mod levers;
mod plan;
mod scaling;
mod simulate;

use std::rc::Rc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use whyoom_trace::{Device, Phase, Position, limits};

pub use self::levers::{Lever, Optimizer};
pub(crate) use self::plan::{merged, windows};
use self::{
    allocator::{Settings, TieBreak},
    plan::{Action, Plan, Planned},
    scaling::{Estimate, Law},
    simulate::{Outcome, Request, simulate},
};
use crate::{
    Analysis,
    categories::{Breakdown, Category},
    digest::{DeviceDigest, Oom},
    findings::Case,
};

/// Scratch memory that appears only at other sizes, and rounding, stay within this share.
const MARGIN: f64 = 0.03;
/// The CPU's kernels choose scratch sizes by their own rules.
const CPU_MARGIN: f64 = 0.05;
/// The largest batch must also fit in this share of the room: an under-estimate costs a crash.
const SAFE_SHARE: f64 = 0.985;
const LARGEST_BATCH: u64 = 1 << 24;
const CURVE_POINTS: usize = 240;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// The recorded one, if `None`.
    pub batch_size: Option<u64>,
    pub capacity: Option<u64>,
    /// One of [`gpus::GPUS`].
    pub gpu: Option<String>,
    pub levers: Vec<Lever>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Projection {
    pub device: String,
    pub recorded_batch_size: Option<u64>,
    pub batch_size: Option<u64>,
    pub peak_allocated: u64,
    pub peak_allocated_range: [u64; 2],
    pub peak_reserved: u64,
    /// The run died before its largest step had ended.
    pub is_lower_bound: bool,
    pub breakdown: Breakdown,
    pub phase: Phase,
    pub capacity: Option<u64>,
    pub outside: u64,
    pub fits: Option<bool>,
    pub assumptions: Vec<String>,
    /// Allocated bytes through the replayed steps: low, best and high.
    pub curve: Vec<[u64; 3]>,
}

/// The slower answers, which do not depend on the batch size asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    pub largest_batch_size: Option<u64>,
    /// There is no largest, since every size fits.
    pub is_unbounded: bool,
    /// A batch that fits, and the steps over which to accumulate it to keep the recorded batch.
    pub accumulation: Option<(u64, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saving {
    pub lever: Lever,
    pub peak_allocated: u64,
    /// Of allocated memory, or for an allocator setting, of reserved.
    pub saves: u64,
}

pub struct Projector {
    analysis: Rc<Analysis>,
    device: usize,
    /// 1 where it is unknown, and nothing is then rescaled.
    batch: u64,
    knows_batch: bool,
    plan: Plan,
    actions: Vec<Action>,
    laws: Vec<Law>,
    /// `None` on the CPU.
    settings: Option<Settings>,
    /// The other batch sizes that laws were measured at.
    paired_with: Vec<u64>,
}

/// A plan with its levers pulled.
struct Variant<'a> {
    blocks: std::borrow::Cow<'a, [Planned]>,
    actions: std::borrow::Cow<'a, [Action]>,
    settings: Option<Settings>,
}

impl Variant<'_> {
    /// Its replay simply adds the tensors' sizes up.
    fn without_allocator(&self) -> Variant<'_> {
        Variant { blocks: (&*self.blocks).into(), actions: (&*self.actions).into(), settings: None }
    }
}

impl Projector {
    /// Each run comes with its batch size, if the user gave one. The largest is projected from,
    /// and the others tell how each of its allocations scales.
    pub fn new(
        runs: &[(Rc<Analysis>, Option<u64>)],
        device: Option<Device>,
    ) -> Result<Self, String> {
        let mut runs: Vec<_> = runs
            .iter()
            .map(|(run, batch)| (run, batch.or(run.digest.batch_size).filter(|&size| size > 0)))
            .collect();
        runs.sort_by_key(|&(_, batch)| std::cmp::Reverse(batch));
        let mut all = runs.into_iter().map(|(run, batch)| Projector::of_one(run, batch, device));
        let mut base = all.next().ok_or("there is no trace to project from")??;
        for other in all {
            let other = other?;
            if other.knows_batch && other.batch != base.batch {
                base.pair(&other.analysis, &other.plan, |_| true, other.batch);
            }
        }
        Ok(base)
    }

    fn of_one(
        analysis: &Rc<Analysis>,
        known_batch: Option<u64>,
        wanted: Option<Device>,
    ) -> Result<Self, String> {
        let devices = &analysis.digest.devices;
        let index = devices.iter().position(|one| wanted.is_none_or(|wanted| one.device == wanted));
        let index =
            index.ok_or("this trace has no allocations to project; record a run that trains")?;
        let device = devices[index].device;
        let has_start = analysis.trace().spans().next().is_some_and(|span| span.start == 0);
        let survey = analysis.survey.device(device).filter(|_| has_start);
        let survey = survey.ok_or(
            "this trace was thinned to its findings; projecting needs the full .whyoom file",
        )?;
        let batch = known_batch.unwrap_or(1);
        let short =
            analysis.short_step(batch).map_err(|error| error.to_string())?.filter(|_| index == 0);
        let plan = Plan::new(analysis, device, &windows(analysis, survey))
            .map_err(|error| error.to_string())?;
        let mut projector = Projector {
            analysis: analysis.clone(),
            device: index,
            batch,
            knows_batch: known_batch.is_some(),
            actions: plan.schedule(&plan.blocks),
            laws: scaling::laws(analysis, &plan, batch),
            settings: (device != Device::Cpu)
                .then(|| Settings::parse(&analysis.digest.environment.allocator_settings)),
            plan,
            paired_with: Vec::new(),
        };
        projector.choose_tie_break();
        if let Some((window, size)) = short {
            let plan = Plan::new(analysis, device, &[window]).map_err(|error| error.to_string())?;
            projector.pair(
                analysis,
                &plan,
                |block| block.step == plan.step_starts.len().checked_sub(1),
                size,
            );
        }
        Ok(projector)
    }

    /// Versions differ, so the trace decides: the rule that reproduces it is the one in use.
    fn choose_tie_break(&mut self) {
        let Some(settings) = self.settings.clone() else { return };
        let mut version = self
            .analysis
            .digest
            .environment
            .torch
            .split('.')
            .map(|part| part.parse::<u32>().unwrap_or(0));
        let mut rules =
            [TieBreak::OldestSegment, TieBreak::LowestAddress(self.plan.segment_addresses.clone())];
        if (version.next(), version.next()) < (Some(2), Some(12)) {
            rules.reverse();
        }
        let recorded = (self.digest().peak_allocated, self.digest().peak_reserved);
        let candidates = rules.map(|tie_break| Settings { tie_break, ..settings.clone() });
        self.settings = candidates.into_iter().min_by_key(|settings| {
            let variant = Variant { settings: Some(settings.clone()), ..self.variant(&[]) };
            let outcome =
                self.replay(&variant, self.batch, Estimate::Best, u64::MAX).unwrap_or_default();
            self.plan.is_whole_run && (outcome.allocated, outcome.reserved) != recorded
        });
    }

    /// Replaces guessed laws with those that the same calls show at another batch size.
    fn pair(
        &mut self,
        other: &Analysis,
        plan: &Plan,
        chosen: impl Fn(&Planned) -> bool,
        other_batch: u64,
    ) {
        let largest = |analysis: &Analysis, plan: &Plan, chosen: &dyn Fn(&Planned) -> bool| {
            let mut bytes: FxHashMap<scaling::Call, f64> = FxHashMap::default();
            for (call, block) in scaling::calls(analysis, plan).into_iter().zip(&plan.blocks) {
                if let Some(call) = call.filter(|_| chosen(block)) {
                    let most = bytes.entry(call).or_default();
                    *most = most.max(block.bytes);
                }
            }
            bytes
        };
        let (ours, theirs) =
            (largest(&self.analysis, &self.plan, &|_| true), largest(other, plan, &chosen));
        let ratio = self.batch as f64 / other_batch as f64;
        for (law, call) in self.laws.iter_mut().zip(scaling::calls(&self.analysis, &self.plan)) {
            let measured = call
                .and_then(|call| scaling::measured(*ours.get(&call)?, *theirs.get(&call)?, ratio));
            // With lengths that vary too, a whole power can be chance. So it must be one that was possible.
            if let Some(measured) =
                measured.filter(|found| law.guess > 0 && (law.least..=2).contains(&found.guess))
            {
                *law = Law { is_scratch: law.is_scratch, ..measured };
            }
        }
        self.paired_with.push(other_batch);
    }

    fn digest(&self) -> &DeviceDigest {
        &self.analysis.digest.devices[self.device]
    }

    fn variant(&self, levers: &[Lever]) -> Variant<'_> {
        let mut variant = Variant {
            blocks: (&self.plan.blocks).into(),
            actions: (&self.actions).into(),
            settings: self.settings.clone(),
        };
        let mut levers: Vec<&Lever> = levers.iter().collect();
        levers.sort_by_key(|lever| lever.order());
        for &lever in &levers {
            self.pull(lever, variant.blocks.to_mut());
            variant.blocks.to_mut().sort_by_key(|block| block.born);
            if let (Lever::Allocator(text), Some(settings)) = (lever, &mut variant.settings) {
                *settings =
                    Settings { tie_break: settings.tie_break.clone(), ..Settings::parse(text) };
            }
        }
        if !levers.is_empty() {
            variant.actions = self.plan.schedule(&variant.blocks).into();
        }
        variant
    }

    fn replay(
        &self,
        variant: &Variant,
        batch: u64,
        estimate: Estimate,
        room: u64,
    ) -> Option<Outcome> {
        let ratio = batch as f64 / self.batch as f64;
        let size = |block: &Planned| {
            (self.laws[block.origin].apply(block.bytes, ratio, estimate).round() as u64)
                .min(limits::SIZE)
        };
        let leaks = |block: &Planned| {
            self.analysis.profiles[block.site.index()].leaks
                && block.died > self.plan.step_end(block)
        };
        let category =
            |block: &Planned| if leaks(block) { Category::Leaked } else { block.category };
        let requests: Vec<Request> = variant
            .blocks
            .iter()
            .map(|block| Request {
                bytes: size(block),
                stream: block.stream,
                phase: block.phase,
                category: category(block),
            })
            .collect();
        simulate(&requests, &variant.actions, variant.settings.as_ref(), room)
    }

    /// The capacity, and how much of it is not PyTorch's.
    fn room(&self, question: &Question) -> (Option<u64>, u64) {
        /// A smaller capacity than this is a budget for tensors, and no whole GPU.
        const SMALLEST_GPU: u64 = 2 << 30;
        let case = Case::new(&self.analysis.digest, self.digest(), question.capacity);
        match question.gpu.as_deref().and_then(gpus::capacity) {
            Some(capacity) => (Some(capacity), gpus::CONTEXT),
            None if self.settings.is_none() && case.capacity >= Some(SMALLEST_GPU) => {
                (case.capacity, gpus::CONTEXT)
            }
            None => (case.capacity, case.outside()),
        }
    }

    fn fatal_oom(&self) -> Option<&Oom> {
        self.digest().oom.as_ref().filter(|oom| oom.ended_the_work())
    }

    /// Skipped steps fragment the cache too, so a replay may get through where the run did not.
    fn is_what_failed(&self, question: &Question, batch: u64, room: u64) -> bool {
        let had = self
            .digest()
            .capacity
            .map(|capacity| capacity.saturating_sub(self.digest().outside_at(Position::MAX)));
        self.fatal_oom().is_some()
            && question.levers.is_empty()
            && batch == self.batch
            && Some(room) <= had
    }

    /// Whether the run died in an unusual step, or before the second step's end, by when a
    /// training loop has its state. Or else the plan leaves steps out that may be higher.
    fn is_lower_bound(&self) -> bool {
        let unusual = self.digest().unusual.as_ref().map(|unusual| unusual.step.index);
        self.plan.is_cut
            || self
                .fatal_oom()
                .is_some_and(|oom| oom.moment.step <= Some(1) || oom.moment.step == unusual)
    }

    pub fn project(&self, question: &Question) -> Result<Projection, String> {
        if !self.knows_batch && question.batch_size.is_some() {
            return Err(
                "the recorded batch size is not in this trace; give it with --recorded-batch-size"
                    .into(),
            );
        }
        for lever in &question.levers {
            if let Lever::Checkpoint(modules) = lever {
                self.check_modules(modules)?;
            }
        }
        let (variant, batch) =
            (self.variant(&question.levers), question.batch_size.unwrap_or(self.batch));
        // The allocator only adds to the tensors' sizes, so the low end can do without its slow replay.
        let bare = variant.without_allocator();
        let replay = |estimate| {
            let variant = if estimate == Estimate::Low { &bare } else { &variant };
            self.replay(variant, batch, estimate, u64::MAX / 4)
                .ok_or("that batch size is beyond any device; ask for a smaller one")
        };
        let best = replay(Estimate::Best)?;
        let extreme = |estimate| {
            let ratio = batch as f64 / self.batch as f64;
            let is_best =
                |law: &Law| batch == self.batch || law.power(ratio, estimate) == law.guess;
            if self.laws.iter().all(is_best) { Ok(best.clone()) } else { replay(estimate) }
        };
        let (low, high) = (extreme(Estimate::Low)?, extreme(Estimate::High)?);
        let rescaling = match self.settings {
            _ if batch == self.batch && self.plan.is_whole_run => 0.0,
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
                        && self.replay(&variant, batch, Estimate::Best, room).is_some())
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
            device: self.digest().device.to_string(),
            recorded_batch_size: self.knows_batch.then_some(self.batch),
            batch_size: self.knows_batch.then_some(batch),
            peak_allocated: best.allocated,
            peak_allocated_range: [
                widen(low.allocated.min(best.allocated), -margin),
                widen(high.allocated.max(best.allocated), margin),
            ],
            peak_reserved: best.reserved,
            is_lower_bound: self.is_lower_bound(),
            breakdown: best.breakdown,
            phase: best.phase,
            capacity,
            outside,
            // What is known to be too little can only show that something does not fit.
            fits: fits.filter(|&fits| !(fits && self.is_lower_bound())),
            assumptions: Vec::new(),
            curve: curve
                .map(|((low, best), high)| {
                    [widen(low.min(best), -margin), best, widen(high.max(best), margin)]
                })
                .collect(),
        };
        projection.assumptions =
            self.assumptions(question, &projection, (low.allocated, high.allocated));
        Ok(projection)
    }

    /// Fitting is not monotonic in the batch size, so the size that is recommended is itself replayed.
    pub fn advise(&self, question: &Question) -> Advice {
        let ((Some(capacity), outside), true) = (self.room(question), self.knows_batch) else {
            return Advice::default();
        };
        let (variant, room) = (self.variant(&question.levers), capacity.saturating_sub(outside));
        let safe = (room as f64
            * (SAFE_SHARE - question.levers.iter().map(Lever::error).sum::<f64>()))
            as u64;
        let fits_in = |batch, room| {
            !self.is_what_failed(question, batch, room)
                && self.replay(&variant, batch, Estimate::Best, room).is_some()
        };
        // Where the tensors alone would fill the room, by bisection. Fragmentation takes it down from there.
        let bare = variant.without_allocator();
        let (mut fitting, mut failing) = (0, LARGEST_BATCH);
        while failing - fitting > 1 {
            let middle = (fitting + failing) / 2;
            *(if self.replay(&bare, middle, Estimate::Best, safe).is_some() {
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
        let divisors = (2..=self.batch.min(4096))
            .filter(|steps| self.batch.is_multiple_of(*steps))
            .map(|steps| (self.batch / steps, steps));
        let accumulation =
            largest_batch_size.filter(|&largest| largest < self.batch).and_then(|largest| {
                divisors.filter(|&(batch, _)| batch <= largest).find(|(batch, _)| fits(batch))
            });
        Advice { largest_batch_size, is_unbounded, accumulation }
    }

    /// What each further lever would save on its own, largest first.
    pub fn rank(&self, question: &Question) -> Vec<Saving> {
        let batch = question.batch_size.filter(|_| self.knows_batch).unwrap_or(self.batch);
        let outcome = |levers: &[Lever]| {
            self.replay(&self.variant(levers), batch, Estimate::Best, u64::MAX / 4)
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
