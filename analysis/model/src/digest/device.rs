//! One device's part of a digest.

use rustc_hash::FxHashSet;
use whyoom_semantics::Activity;
use whyoom_trace::{Device, Phase, Position, RanOut, RemarkKind, Result, Route, Text, records};

use super::{
    driver::{self, Reading},
    habits::{self, EmptyCache, Float64},
    kept::{self, Kept},
    kv_cache::{self, Cache},
    oom::{self, Oom},
    unused_graph::{self, UnusedGraph},
    unusual::{self, Unusual, Usual},
    waste::{self, Waste},
    worst::{MOST_EVENTS, Worst},
};
use crate::{
    breakdown::{Breakdown, Role},
    facts,
    group::Group,
    growth::{Growth, LeakScale},
    ledger::{self, Change},
    lifetimes::{DeviceLife, Step},
    live_set::{Alive, LiveSet, Moment},
    modules::{ModuleUse, Part, Tree},
    needed::{self, Needed},
    numbers::thin_evenly,
    stages::Stages,
    timeline::Timeline,
};

const MOST_READINGS: usize = 500;
const MOST_MODULES: usize = 5;

records! {
    pub struct DeviceDigest {
        pub device: Device,
        /// The GPU's model name.
        pub gpu: Text,
        pub is_virtual: bool,
        /// The major number of the GPU's compute capability.
        pub generation: Option<u32>,
        pub capacity: Option<u64>,
        /// The limit that the program has set with `set_per_process_memory_fraction`.
        pub allowance: Option<u64>,
        pub route: Route,
        /// On the route of operators' results: the peak by the device's own count.
        pub own_peak: Option<u64>,
        /// The most bytes that the driver kept in the host's memory, because the GPU was full.
        pub spilled: Option<u64>,
        pub peak_allocated: u64,
        pub peak_requested: u64,
        /// 0 where the trace does not show it.
        pub peak_reserved: u64,
        /// That much was reserved before the recording began, for a peak that was not seen.
        pub was_reserved_earlier: bool,
        /// The most bytes that were freed and could not be reused yet, because another stream had
        /// them.
        pub peak_awaiting: u64,
        /// If the peak comes from cuDNN's trial of algorithms, which takes whatever is free: the
        /// peak apart from that trial.
        pub peak_without_trial: Option<u64>,
        /// How many workspaces did not fit, so that cuDNN took another algorithm.
        pub workspaces_refused: u64,
        pub allocated_at_end: u64,
        pub reserved_at_end: u64,
        /// The driver's readings over time.
        pub readings: Vec<Reading>,
        /// The reading at the OOM, or else the one with the most memory outside PyTorch.
        pub outside: Option<Reading>,
        /// The least memory outside PyTorch in any reading.
        pub least_outside: Option<u64>,
        pub steps: Vec<Step>,
        pub peak: Moment,
        /// `None` where reads were not seen.
        pub needed: Option<Needed>,
        /// The peak there would be if each step freed what its forward pass made.
        pub peak_without_carried: u64,
        /// The bytes that steps have left alive by the end, apart from gradients and a model's
        /// state. `None` where that cannot be seen.
        pub left_by_steps: Option<u64>,
        /// What is alive at the first step's peak. `None` unless a second step follows.
        pub first_step_peak: Option<Breakdown>,
        pub usual: Option<Usual>,
        /// The step that rose highest, if it is far above the usual one.
        pub unusual: Option<Unusual>,
        pub oom: Option<Oom>,
        /// Where a first rehearsal died, if this one had no limit.
        pub ran_out_before: Option<RanOut>,
        /// The peak of a second rehearsal with no limit, if this one died.
        pub demand_without_limit: Option<u64>,
        /// In a rehearsal: the peak if float32 convolutions had large workspaces, as they may.
        pub peak_with_workspaces: Option<u64>,
        /// At the worst moment: the largest modules, and last what is in no module. Empty if no
        /// module has anything.
        pub modules: Vec<ModuleUse>,
        pub growths: Vec<Growth>,
        /// Blocks alive at the worst moment that an earlier step made, by holder. Growth is left out.
        pub carried: Vec<Group>,
        /// Blocks alive at the peak that were loaded from a checkpoint file, and are second copies
        /// of parameters.
        pub loaded: Vec<Group>,
        pub unused_graph: Option<UnusedGraph>,
        pub float64: Option<Float64>,
        pub empty_cache: Option<EmptyCache>,
        pub waste: Waste,
        pub cache: Option<Cache>,
        /// What each variable keeps. Only a trace from `whyoom.now()` has this.
        pub kept: Vec<Kept>,
        /// The whole run's timeline, by role. Only a thinned trace has it, since it has no events
        /// to draw from.
        pub overview: Option<Timeline>,
    }
}

impl DeviceDigest {
    /// The moment of the last OOM, or else of the peak.
    pub fn worst(&self) -> &Moment {
        self.oom.as_ref().map_or(&self.peak, |oom| &oom.moment)
    }

    /// Whether the program met an out-of-memory error, in this run or in the rehearsal before it.
    pub fn ran_out(&self) -> bool {
        self.oom.is_some() || self.ran_out_before.is_some()
    }

    /// Whether its reserved memory is a cache of PyTorch's, and not the driver's pool or unseen.
    pub fn has_cache(&self) -> bool {
        !self.device.is_host() && self.route == Route::UsualAllocator
    }

    /// Whether that cache is CUDA's caching allocator, the only one that projections model.
    pub fn has_caching_allocator(&self) -> bool {
        self.has_cache() && matches!(self.device, Device::Cuda(_))
    }

    /// The memory outside PyTorch, by the last reading before `position`.
    pub fn outside_at(&self, position: Position) -> u64 {
        let after = self.readings.partition_point(|reading| reading.position <= position);
        self.readings.get(after.saturating_sub(1)).map_or(0, Reading::outside)
    }

    /// The peak without cuDNN's trial of algorithms, which would take less on a smaller GPU.
    pub fn firm_peak(&self) -> u64 {
        self.peak_without_trial.unwrap_or(self.peak_allocated)
    }

    pub fn usual_peak(&self) -> u64 {
        self.usual.as_ref().map_or(self.peak_allocated, |usual| usual.step.peak)
    }

    pub fn leaks(&self, growth: &Growth) -> bool {
        let peak_if_ran_out = self.oom.as_ref().map(|_| self.peak_allocated);
        growth.is_leak(LeakScale { usual_peak: self.usual_peak(), peak_if_ran_out })
    }
}

/// `decoding` has the first and last index of each series of steps that extend a key-value cache.
pub(super) fn find(
    stages: &Stages,
    life: &DeviceLife,
    decoding: &[(u64, u64)],
) -> Result<DeviceDigest> {
    let (device, steps) = (life.device, &life.steps);
    let peak = LiveSet::at(stages, device, life.peak.position)?;
    let worst = Worst::of(stages, life)?;
    // Torch describes the card as well as the driver, but cannot tell a virtual one.
    let gpus = facts!(stages.catalog, Gpu).filter(|gpu| gpu.device == device);
    let gpu = gpus.max_by_key(|gpu| gpu.is_virtual);
    let mut readings = driver::readings(stages, device);
    // A rehearsal's card may grow, and a snapshot's nameless one has only a guess for its size.
    let is_rehearsal = facts!(stages.catalog, Remark).any(|it| it.kind == RemarkKind::Began);
    let card = gpu.filter(|gpu| !is_rehearsal && !gpu.name.is_empty());
    let spilled = card.and_then(|it| driver::spilled(&readings, life.peak_reserved, it.capacity));
    // What a full card has in use then says nothing about the memory outside PyTorch.
    readings
        .retain(|reading| spilled.is_none() || card.is_some_and(|it| reading.used < it.capacity));
    let own_totals = facts!(stages.catalog, OwnTotals).filter(|it| it.device == device);
    let route = facts!(stages.catalog, Route).find(|it| it.device == device).map(|it| it.route);
    let at_failure = life
        .failures
        .listed
        .last()
        .and_then(|failure| readings.iter().rfind(|one| one.position <= failure.position));
    let usual = unusual::usual(stages, life)?;
    let first_step = steps.first.first().filter(|_| steps.first.len() > 1);
    let first_step_peak =
        first_step.map(|step| LiveSet::at(stages, device, step.peak_at)).transpose()?;
    // An earlier step's forward pass made it, and its site neither grows nor has its old blocks
    // read.
    let is_carried = |alive: &Alive| {
        let made_forward =
            matches!(stages.sites[alive.block.site].phase, Phase::Forward | Phase::DataLoader);
        alive.is_old
            && alive.role.is_per_step()
            && made_forward
            && !stages.roles.sites[alive.block.site.index()].grows
            && stages.lifetimes.reads.sites[alive.block.site.index()].read == 0
    };
    let growths = stages.growths.iter().filter(|found| found.device == device);
    Ok(DeviceDigest {
        device,
        gpu: gpu.map(|gpu| gpu.name.clone()).unwrap_or_default(),
        is_virtual: gpu.is_some_and(|gpu| gpu.is_virtual),
        generation: facts!(stages.catalog, Generation)
            .find(|it| it.device == device)
            .map(|it| it.major),
        capacity: gpu.map(|gpu| gpu.capacity),
        allowance: facts!(stages.catalog, Allowance)
            .rfind(|it| it.device == device)
            .map(|it| it.bytes),
        route: route.unwrap_or_default(),
        own_peak: own_totals
            .map(|it| it.peak.max(it.allocated))
            .max()
            .filter(|_| route == Some(Route::Operators)),
        spilled,
        peak_awaiting: life.peak_awaiting,
        peak_without_trial: peak_without_trial(stages, life, &peak),
        workspaces_refused: life.failures.workspaces_refused,
        peak_allocated: life.peak.bytes,
        peak_requested: life.peak_requested,
        peak_reserved: life.peak_reserved,
        was_reserved_earlier: was_reserved_earlier(stages, life)?,
        allocated_at_end: life.end.allocated,
        reserved_at_end: life.end.reserved,
        outside: at_failure.or(readings.iter().max_by_key(|one| one.outside())).copied(),
        least_outside: readings.iter().map(Reading::outside).min(),
        readings: thin_evenly(&readings, MOST_READINGS),
        steps: steps.buckets.iter().map(|&step| with_inference_kind(step, decoding)).collect(),
        peak: peak.moment(),
        needed: needed::at_peak(stages, life, &peak),
        peak_without_carried: life.peak_without_carried,
        left_by_steps: left_by_steps(stages, life)?,
        first_step_peak: first_step_peak.map(|live| live.moment().breakdown),
        unusual: usual
            .as_ref()
            .map(|usual| unusual::unusual(stages, life, usual, decoding))
            .transpose()?
            .flatten(),
        usual,
        oom: oom::find(&worst, life),
        ran_out_before: facts!(stages.catalog, RanOut).find(|it| it.device == device).cloned(),
        demand_without_limit: facts!(stages.catalog, Demand)
            .find(|it| it.device == device)
            .map(|it| it.bytes),
        peak_with_workspaces: facts!(stages.catalog, PeakWithWorkspaces)
            .find(|it| it.device == device)
            .map(|it| it.bytes),
        modules: largest_modules(&worst.live),
        growths: growths.map(|found| found.growth.clone()).collect(),
        carried: worst.live.by_holder(is_carried),
        loaded: copies_of_parameters(stages, &peak),
        unused_graph: unused_graph::find(stages, life, &peak)?,
        float64: habits::float64(stages, life),
        empty_cache: habits::empty_cache(stages, device),
        waste: waste::find(&worst, life)?,
        cache: kv_cache::find(&worst),
        kept: if stages.catalog.is_moment() { kept::by_variable(&worst) } else { Vec::new() },
        overview: None,
    })
}

fn largest_modules(live: &LiveSet) -> Vec<ModuleUse> {
    let tally = live.by_module();
    let mut parts = tally.largest(Tree::ROOT, MOST_MODULES);
    parts.extend((!parts.is_empty()).then_some(Part::NO_MODULE));
    parts.into_iter().map(|part| tally.describe(part)).collect()
}

/// The more of what is left at the last step's start, and at its end. A training function that has
/// returned has freed everything, so a moment counts only if parameters are still alive.
fn left_by_steps(stages: &Stages, life: &DeviceLife) -> Result<Option<u64>> {
    let Some(last) = life.steps.last.filter(|_| stages.steps.training > 0) else { return Ok(None) };
    let is_left = |alive: &&Alive| {
        !alive.role.is_state()
            && alive.role != Role::Gradients
            && !stages.steps.is_set_up(alive.block.id)
    };
    let mut most = None;
    for position in [last.start, last.end].into_iter().skip(usize::from(last.index == 0)) {
        let live = LiveSet::at(stages, life.device, position)?;
        if live.blocks.iter().any(|alive| alive.role == Role::Parameters) {
            most = most
                .max(Some(live.blocks.iter().filter(is_left).map(|alive| alive.block.size).sum()));
        }
    }
    Ok(most)
}

fn was_reserved_earlier(stages: &Stages, life: &DeviceLife) -> Result<bool> {
    let catalog = &stages.catalog;
    if catalog.site_ids().all(|site| stages.sites[site].phase != Phase::Earlier) {
        return Ok(false);
    }
    // A snapshot starts with its earlier blocks. A recording adds them as its first events.
    let mut reserved = ledger::ledger_at(&catalog.trace, 0)?.totals(life.device).reserved;
    let mut has_begun = false;
    ledger::replay(
        &catalog.trace,
        0..catalog.trace.end().min(MOST_EVENTS),
        |_, change, ledger| {
            if let Change::Alloc { block, .. } = change
                && ledger.device(&block) == life.device
            {
                has_begun |= stages.sites[block.site].phase != Phase::Earlier;
                reserved = if has_begun { reserved } else { ledger.totals(life.device).reserved };
            }
        },
    )?;
    Ok(reserved >= life.peak_reserved)
}

fn with_inference_kind(step: Step, decoding: &[(u64, u64)]) -> Step {
    Step { kind: unusual::inference_kind(step.index, decoding).unwrap_or(step.kind), ..step }
}

/// Set-up blocks that were loaded from a file and have the size of a parameter. The size tells them
/// from a dataset, which is loaded from a file too.
fn copies_of_parameters(stages: &Stages, peak: &LiveSet) -> Vec<Group> {
    let requested = |alive: &Alive| stages.catalog.tables().shape(alive.block.shape).requested;
    let sizes: FxHashSet<u64> =
        peak.blocks.iter().filter(|alive| alive.role == Role::Parameters).map(requested).collect();
    peak.by_holder(|alive| {
        alive.role == Role::SetUp
            && stages.sites[alive.block.site].context.is_under(Activity::LoadsCheckpoint)
            && sizes.contains(&requested(alive))
    })
}

/// With `cudnn.benchmark`, a convolution's first call tries algorithms in the largest workspace
/// that is free. If step 1 peaks at 5.3 GiB, of which 5 are that workspace, and all later steps
/// peak at 0.4, this gives 0.4. `None` if the peak is no such trial.
fn peak_without_trial(stages: &Stages, life: &DeviceLife, peak: &LiveSet) -> Option<u64> {
    let is_trial = |alive: &&Alive| {
        alive.role == Role::Workspaces && stages.sites[alive.block.site].operator.convolves
    };
    let workspace = peak.blocks.iter().filter(is_trial).map(|alive| alive.block.size).max()?;
    let all = life.steps.first.iter().chain(&life.steps.buckets);
    let later = all.filter(|step| step.start >= peak.position).map(|step| step.peak).max()?;
    let is_first = stages.steps.index_at(peak.position) <= Some(0);
    (is_first && later + workspace / 2 < life.peak.bytes)
        .then(|| later.max(life.peak.bytes - workspace))
}
