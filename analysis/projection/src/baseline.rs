//! One device of a recorded run, ready to be replayed at other sizes.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use whyoom_model::{
    digest::{DeviceDigest, Oom, Role},
    facts,
    run::Run,
};
use whyoom_trace::{Device, Dtype, Phase, limits};

use crate::{
    allocator::{Settings, TieBreak},
    batch::{self, StepBatches},
    lever::Lever,
    maker::Trait,
    plan::{Action, Plan, Planned, windows},
    question::Refusal,
    scaling::{self, Estimate, Scaling},
    simulate::{Outcome, Request, simulate},
    stored::{self, Unpacked},
};

pub struct Baseline {
    pub run: Rc<Run>,
    device: usize,
    /// 1 where it is unknown, and nothing is then rescaled.
    pub batch: u64,
    pub knows_batch: bool,
    pub batches: StepBatches,
    pub plan: Plan,
    /// The run died early, and the plan has what it would have gone on to need.
    pub is_completed: bool,
    pub actions: Vec<Action>,
    pub scalings: Vec<Scaling>,
    /// `None` on the CPU.
    pub settings: Option<Settings>,
    /// The other batch sizes that scalings were measured at.
    pub paired_with: Vec<u64>,
}

/// A plan with its levers pulled.
pub struct Variant<'a> {
    pub blocks: std::borrow::Cow<'a, [Planned]>,
    pub actions: std::borrow::Cow<'a, [Action]>,
    pub settings: Option<Settings>,
    /// The levers that changed nothing.
    pub idle: Vec<Lever>,
}

impl Variant<'_> {
    /// Its replay simply adds the tensors' sizes up.
    pub fn without_allocator(&self) -> Variant<'_> {
        self.with(None)
    }

    pub fn with(&self, settings: Option<Settings>) -> Variant<'_> {
        Variant {
            blocks: (&*self.blocks).into(),
            actions: (&*self.actions).into(),
            settings,
            idle: Vec::new(),
        }
    }
}

/// What a thinned trace needs, to give the same answers about its first device.
pub fn pack(run: &Rc<Run>) -> Option<Vec<u8>> {
    let known = facts!(run.stages.catalog, Projection).next_back().cloned();
    known.or_else(|| {
        let Baseline { plan, batch, scalings, paired_with, settings, .. } =
            Baseline::new(run, run.digest.axes.batch_size, None).ok()?;
        let tie_break = settings.map_or(TieBreak::OldestSegment, |settings| settings.tie_break);
        Some(stored::pack(&Unpacked { plan, batch, scalings, paired_with, tie_break }))
    })
}

impl Baseline {
    /// Once it has been paired with other runs, it must be made [`Baseline::ready`].
    pub fn new(
        run: &Rc<Run>,
        known_batch: Option<u64>,
        wanted: Option<Device>,
    ) -> Result<Self, Refusal> {
        let devices = &run.digest.devices;
        let index = devices.iter().position(|one| wanted.is_none_or(|wanted| one.device == wanted));
        let index = index.ok_or_else(|| match wanted.filter(|_| !devices.is_empty()) {
            Some(wanted) => Refusal::UnknownDevice {
                wanted,
                known: devices.iter().map(|one| one.device).collect(),
            },
            None => Refusal::NoAllocations,
        })?;
        let device = devices[index].device;
        if let Some(bytes) =
            facts!(run.stages.catalog, Projection).next_back().filter(|_| index == 0)
        {
            return Ok(Baseline::unpacked(run, known_batch, stored::unpack(bytes)?));
        }
        let has_start = run.trace().spans().next().is_some_and(|span| span.start == 0);
        let life = run.stages.device(device).filter(|_| has_start).ok_or(Refusal::Thinned)?;
        let mut baseline = Baseline::of_plan(
            run,
            index,
            known_batch,
            Plan::new(run, device, &windows(run, life))?,
        );
        let batch = baseline.batch;
        baseline.choose_tie_break();
        if let Some((window, size)) = batch::short_step(&run.stages, batch)?.filter(|_| index == 0)
        {
            let plan = Plan::new(run, device, &[window])?;
            baseline.pair(
                run,
                &plan,
                |block| block.step == plan.step_starts.len().checked_sub(1),
                size,
            );
        }
        Ok(baseline)
    }

    fn of_plan(run: &Rc<Run>, device: usize, known_batch: Option<u64>, plan: Plan) -> Self {
        let (digest, batch) = (&run.digest, known_batch.unwrap_or(1));
        let batches = StepBatches::new(&plan, batch, digest.training_steps > 0);
        let is_host = digest.devices[device].device.is_host();
        Baseline {
            run: run.clone(),
            device,
            batch,
            knows_batch: known_batch.is_some(),
            actions: plan.schedule(&plan.blocks),
            scalings: scaling::of_blocks(digest, &plan, &batches),
            batches,
            is_completed: false,
            settings: (!is_host).then(|| Settings::parse(&digest.environment.allocator_settings)),
            plan,
            paired_with: Vec::new(),
        }
    }

    fn unpacked(run: &Rc<Run>, known_batch: Option<u64>, stored: Unpacked) -> Self {
        let mut baseline = Baseline::of_plan(run, 0, known_batch, stored.plan);
        if baseline.batch == stored.batch {
            (baseline.scalings, baseline.paired_with) = (stored.scalings, stored.paired_with);
        }
        baseline.settings =
            baseline.settings.map(|settings| Settings { tie_break: stored.tie_break, ..settings });
        baseline
    }

    /// It came from a thinned trace, and its blocks have no sites.
    pub fn is_nameless(&self) -> bool {
        self.device == 0 && facts!(self.run.stages.catalog, Projection).next().is_some()
    }

    pub fn ready(mut self) -> Self {
        self.complete();
        self.actions = self.plan.schedule(&self.plan.blocks);
        self
    }

    /// Versions differ, so the trace decides: the rule that reproduces it is the one in use.
    fn choose_tie_break(&mut self) {
        let Some(settings) = self.settings.clone() else { return };
        let mut version = self
            .run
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
            let variant = Variant { settings: Some(settings.clone()), ..self.unchanged() };
            let outcome =
                self.replay(&variant, self.batch, Estimate::Best, u64::MAX).unwrap_or_default();
            self.plan.is_whole_run && (outcome.allocated, outcome.reserved) != recorded
        });
    }

    /// Replaces guessed scalings with those that the same calls show at another batch size.
    pub fn pair(
        &mut self,
        other: &Run,
        plan: &Plan,
        chosen: impl Fn(&Planned) -> bool,
        other_batch: u64,
    ) {
        let largest = |run: &Run, plan: &Plan, chosen: &dyn Fn(&Planned) -> bool| {
            let mut bytes: FxHashMap<scaling::Call, f64> = FxHashMap::default();
            for (call, block) in scaling::calls(run, plan).into_iter().zip(&plan.blocks) {
                if let Some(call) = call.filter(|_| chosen(block)) {
                    let most = bytes.entry(call).or_default();
                    *most = most.max(block.bytes);
                }
            }
            bytes
        };
        let (ours, theirs) =
            (largest(&self.run, &self.plan, &|_| true), largest(other, plan, &chosen));
        let ratio = self.batch as f64 / other_batch as f64;
        for (known, call) in self.scalings.iter_mut().zip(scaling::calls(&self.run, &self.plan)) {
            let measured = call
                .and_then(|call| scaling::measured(*ours.get(&call)?, *theirs.get(&call)?, ratio));
            // With lengths that vary too, a whole power can be chance. So it must be one that was possible.
            if let Some(measured) =
                measured.filter(|found| known.guess > 0 && (known.least..=2).contains(found))
            {
                *known = Scaling { is_scratch: known.is_scratch, ..Scaling::sure(measured) };
            }
        }
        self.paired_with.push(other_batch);
    }

    pub fn digest(&self) -> &DeviceDigest {
        &self.run.digest.devices[self.device]
    }

    pub fn unchanged(&self) -> Variant<'_> {
        Variant {
            blocks: (&self.plan.blocks).into(),
            actions: (&self.actions).into(),
            settings: self.settings.clone(),
            idle: Vec::new(),
        }
    }

    pub fn replay(
        &self,
        variant: &Variant,
        batch: u64,
        estimate: Estimate,
        room: u64,
    ) -> Option<Outcome> {
        let is_cautious = matches!(estimate, Estimate::High | Estimate::Unfinished);
        let size = |block: &Planned| {
            let ratio = batch as f64 / self.batches.base(block) as f64;
            let bytes = block.bytes + if is_cautious { block.doubt } else { 0.0 };
            (self.scalings[block.origin].apply(bytes, ratio, estimate).round() as u64)
                .min(limits::SIZE)
        };
        let role = |block: &Planned| if self.is_leaked(block) { Role::Leaked } else { block.role };
        let requests: Vec<Request> = variant
            .blocks
            .iter()
            .map(|block| Request {
                bytes: size(block),
                stream: block.stream,
                phase: block.phase,
                role: role(block),
                awaits: block.awaits > 0,
            })
            .collect();
        simulate(&requests, &variant.actions, variant.settings.as_ref(), room)
    }

    pub fn fatal_oom(&self) -> Option<&Oom> {
        self.digest().oom.as_ref().filter(|oom| oom.ended_the_work())
    }

    /// Whether the run died in an unusual step, or before the second step's end, by when a
    /// training loop has its state. Or else the plan leaves steps out that may be higher.
    pub fn is_lower_bound(&self) -> bool {
        let unusual = self.digest().unusual.as_ref().map(|unusual| unusual.step.index);
        self.plan.is_cut
            || self
                .fatal_oom()
                .is_some_and(|oom| oom.moment.step <= Some(1) || oom.moment.step == unusual)
    }

    pub fn is_leaked(&self, block: &Planned) -> bool {
        block.is(Trait::Leaks) && block.died > self.plan.step_end(block)
    }

    pub fn dims(&self, block: &Planned) -> &[u64] {
        self.plan.shape(block).dims.as_deref().unwrap_or_default()
    }

    pub fn dtype(&self, block: &Planned) -> Dtype {
        self.plan.shape(block).dtype
    }

    /// As it was recorded.
    pub fn elements(&self, block: &Planned) -> f64 {
        self.dims(block).iter().map(|&dim| dim as f64).product()
    }

    pub fn own_batch(&self, block: &Planned) -> u64 {
        self.batches.of(block)
    }

    /// A parameter that is there in the steps, unlike one that was moved or converted before.
    pub fn is_weight(&self, block: &Planned) -> bool {
        let start = self.plan.step_starts.first().copied().unwrap_or(0);
        block.role == Role::Parameters && block.died > start && block.bytes > 0.0
    }

    pub fn weights<'a>(&'a self, blocks: &'a [Planned]) -> impl Iterator<Item = &'a Planned> {
        blocks.iter().filter(|block| self.is_weight(block))
    }

    pub fn has_frozen_weights(&self) -> bool {
        let kinds = &self.digest().worst().parameters;
        kinds.frozen + kinds.quantised > kinds.trainable
    }

    /// Unlike [`Baseline::follows_batch`], this counts workspaces too.
    pub fn grows_with_batch(&self, block: &Planned) -> bool {
        let scaling = &self.scalings[block.origin];
        scaling.guess > 0 || (self.batches.is_set_apart(block) && scaling.most > 0)
    }

    pub fn is_forward(&self, block: &Planned) -> bool {
        block.step.is_some()
            && block.role.is_per_step()
            && matches!(block.phase, Phase::Forward | Phase::DataLoader)
    }

    pub fn follows_batch(&self, block: &Planned) -> bool {
        self.grows_with_batch(block) && block.role != Role::Workspaces
    }
}
