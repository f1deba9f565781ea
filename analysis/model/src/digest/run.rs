//! The part of a digest that all devices share.

use whyoom_semantics::{Activity, Framework, Frameworks};
use whyoom_trace::{
    Applied, Attempt, Device, End, Ending, Environment, Facility, Fact, Library, Mark, Membership,
    Name, Omission, Position, Remark, RemarkKind, Result, Route, SafeEdit, Sandbox, ShortLoop,
    Tick, records,
};

use super::{
    autograd::{self, Autograd},
    device::{self, DeviceDigest},
    host::{self, Host},
    program::Program,
};
use crate::{
    axes::{self, Axes},
    batch_size,
    evidence::Evidence,
    facts,
    stages::{Excerpts, Stages},
    steps::StepKind,
};

// Every list has a bound, so that a digest's size does not grow with the run.
const MOST_MARKS: usize = 200;
const MOST_REMARKS: usize = 400;
const MOST_SHORT_LOOPS: usize = 16;
const MOST_EDITS: usize = 32;
const MOST_REMEDIES: usize = 32;
const MOST_ATTEMPTS: usize = 16;
const MOST_INPUTS: usize = 3;
const MOST_OMISSIONS: usize = 8;
const MOST_LIBRARIES: usize = 40;
const MOST_OPTIMIZERS: usize = 4;
/// Steps that took fewer milliseconds in all are too brief to show the program's pace.
const SHORTEST_TIMED: u64 = 200;

records! {
    pub struct Digest {
        pub environment: Environment,
        /// `None` if the recording was cut off.
        pub ending: Option<End>,
        /// It has no ending because the program is still running. Only a followed trace knows that.
        pub is_running: bool,
        /// The number of allocations and frees.
        pub events: u64,
        /// The position after the last event.
        pub end: Position,
        pub ticks: Vec<Tick>,
        pub rank: Option<u32>,
        pub membership: Option<Membership>,
        pub omissions: Vec<Omission>,
        /// How a rehearsal differs from a real run. A real run has none.
        pub remarks: Vec<Remark>,
        pub short_loops: Vec<ShortLoop>,
        pub sandbox: Option<Sandbox>,
        pub safe_edits: Vec<SafeEdit>,
        /// The remedies that `--with` applied.
        pub applied: Vec<Applied>,
        /// What `whyoom solve` tried, if it made this run.
        pub attempts: Vec<Attempt>,
        pub axes: Axes,
        /// The dimensions of a few sampled inputs of the model.
        pub input_dims: Vec<Vec<u64>>,
        pub optimizers: Vec<Name>,
        pub libraries: Vec<Library>,
        pub marks: Vec<Mark>,
        /// The most host memory that the process had resident.
        pub peak_resident: Option<u64>,
        pub host: Option<Host>,
        /// The trace is from `whyoom.now()`: one moment, with no history.
        pub is_moment: bool,
        /// The frameworks that ran.
        pub frameworks: Frameworks,
        pub program: Program,
        /// The bytes of parameters on the CPU that PyTorch did not allocate.
        pub unseen_weights: u64,
        pub steps: u64,
        /// Inferred if no model, loader or backward call was seen, and the steps are only the
        /// rounds of the busiest loop.
        pub steps_evidence: Evidence,
        /// How long a step took, in the later half of the steps, or since a leak that began
        /// later. `None` if the clock cannot tell.
        pub millis_per_step: Option<f64>,
        pub training_steps: u64,
        pub prefill_steps: u64,
        pub decode_steps: u64,
        /// The steps' loop is inside another.
        pub steps_are_nested: bool,
        /// In a pipeline of diffusers: the steps that call its busiest model.
        pub denoising_steps: u64,
        pub epochs: u64,
        /// The average over all epochs but the last, which may be unfinished. Validation steps
        /// count too. `None` if a rehearsal cut the epochs short.
        pub steps_per_epoch: Option<f64>,
        /// How often a new model was built between steps, as in a sweep.
        pub later_set_ups: u64,
        pub optimizer_steps: u64,
        /// The training steps after the last optimizer step, whose gradients were still accumulating.
        pub unfinished_accumulation: u64,
        /// Kernels ran whose reads cannot be seen.
        pub has_hidden_kernels: bool,
        /// Searches for holders, and those of them that ran out of time.
        pub searches: u64,
        pub unfinished_searches: u64,
        /// How many garbage collections freed tensors.
        pub collection_count: u64,
        /// The positions of the earliest of those collections.
        pub collections: Vec<Position>,
        pub autograd: Autograd,
        /// The most important first: a device that ran out, then GPUs before the host, then by
        /// peak.
        pub devices: Vec<DeviceDigest>,
        /// Only a thinned trace that still has some events has this.
        pub excerpts: Option<Excerpts>,
    }
}

impl Digest {
    /// Whether the framework ran. Importing it is not enough.
    pub fn uses(&self, framework: Framework) -> bool {
        self.frameworks.contains(framework)
    }

    /// Whether the program ended by itself, with or without an error, and the trace has that
    /// ending.
    pub fn is_complete(&self) -> bool {
        self.ending.as_ref().is_some_and(|end| !end.ending.is_by_signal())
    }

    /// Whether the program died of an error or was killed. Ctrl-C, SIGTERM and `--steps` are
    /// ordinary endings.
    pub fn has_failed(&self) -> bool {
        let is_ordinary =
            |it: Ending| it.is_by_signal() || matches!(it, Ending::Finished | Ending::Stopped);
        !self.is_running && !self.ending.as_ref().is_some_and(|end| is_ordinary(end.ending))
    }

    /// Whether the program ran to its end without an error.
    pub fn ran_well(&self) -> bool {
        self.ending.as_ref().is_some_and(|end| end.ending == Ending::Finished)
    }

    pub fn has_remark(&self, kind: RemarkKind) -> bool {
        self.remarks.iter().any(|remark| remark.kind == kind)
    }

    /// The exception that ended a rehearsal after a loop had been cut short.
    pub fn failure_after_short_loop(&self) -> Option<&str> {
        let end =
            self.ending.as_ref().filter(|_| self.has_remark(RemarkKind::FailedAfterShortLoop));
        end.map(|end| &*end.exception)
    }

    /// The peak that the whole run would allocate on a device with no limit. `None` if the run
    /// ended before it had shown that, or its peak was still rising.
    pub fn whole_demand(&self, device: &DeviceDigest) -> Option<u64> {
        let is_whole = self.ran_well()
            && device.oom.is_none()
            && !self.has_remark(RemarkKind::Unsettled)
            && !self.has_remark(RemarkKind::OutOfTime)
            && !self.has_remark(RemarkKind::FailedAfterShortLoop)
            && self.short_loops.iter().all(|it| it.kept_per_batch == 0);
        device.demand_without_limit.or(is_whole.then(|| device.firm_peak()))
    }

    /// Over how many GPUs `DataParallel` splits each batch. 1 without it.
    pub fn replicas(&self) -> u64 {
        let gpus = self.devices.iter().filter(|one| !one.device.is_host()).count().max(1);
        if self.uses(Framework::DataParallel) { gpus as u64 } else { 1 }
    }

    pub fn offers(&self, facility: Facility) -> bool {
        self.environment.offers(facility)
    }

    /// Whether the virtual GPU and the run-time remedies can stand in for this device. A ROCm build
    /// of torch calls its GPUs `cuda` too.
    pub fn is_nvidias(&self, device: &DeviceDigest) -> bool {
        let is_rocm = device.route == Route::Operators && self.environment.cuda.is_empty();
        matches!(device.device, Device::Cuda(_)) && !is_rocm
    }

    /// Whether the main device is an accelerator that is not NVIDIA's.
    pub fn is_on_other_accelerator(&self) -> bool {
        self.devices.first().is_some_and(|it| !it.device.is_host() && !self.is_nvidias(it))
    }

    /// How long the recording lasted.
    pub fn millis(&self) -> u64 {
        self.ticks.last().map_or(0, |tick| tick.millis)
    }
}

pub(crate) fn find(stages: &Stages) -> Result<Digest> {
    let Stages { catalog, steps, lifetimes, .. } = stages;
    let (tally, axes) = (&lifetimes.autograd.tally, axes::find(stages)?);
    let mut input_dims: Vec<Vec<u64>> = match axes.input.is_empty() {
        true => catalog.input_dims().take(MOST_INPUTS).cloned().collect(),
        false => vec![axes.input.clone()],
    };
    input_dims.dedup();
    let decoding = if steps.training == 0 { &lifetimes.sites.decoding[..] } else { &[] };
    let mut omissions: Vec<Omission> =
        facts!(catalog, Omitted).copied().take(MOST_OMISSIONS).collect();
    omissions.extend(catalog.trace.has_gaps().then_some(Omission::Events));
    let devices: Vec<DeviceDigest> = lifetimes
        .devices
        .iter()
        .map(|life| device::find(stages, life, decoding))
        .collect::<Result<_>>()?;
    Ok(Digest {
        environment: Environment { private: Vec::new(), ..catalog.environment.clone() },
        ending: catalog.end.clone().filter(|_| catalog.trace.intact),
        is_running: catalog.is_running,
        events: lifetimes.devices.iter().map(|device| device.events).sum(),
        end: catalog.trace.end(),
        ticks: lifetimes.ticks.clone(),
        rank: catalog.trace.rank(),
        membership: catalog.trace.membership().cloned(),
        omissions,
        remarks: facts!(catalog, Remark).take(MOST_REMARKS).cloned().collect(),
        short_loops: facts!(catalog, ShortLoop).take(MOST_SHORT_LOOPS).cloned().collect(),
        sandbox: facts!(catalog, Sandbox).next_back().cloned(),
        safe_edits: facts!(catalog, SafeEdit).take(MOST_EDITS).cloned().collect(),
        applied: facts!(catalog, Applied).take(MOST_REMEDIES).cloned().collect(),
        attempts: facts!(catalog, Attempt).take(MOST_ATTEMPTS).cloned().collect(),
        axes,
        input_dims,
        optimizers: facts!(catalog, Optimizer).take(MOST_OPTIMIZERS).cloned().collect(),
        libraries: facts!(catalog, Library).take(MOST_LIBRARIES).cloned().collect(),
        marks: facts!(catalog, Mark).take(MOST_MARKS).cloned().collect(),
        peak_resident: (catalog.trace.facts.iter())
            .filter_map(|fact| match fact {
                Fact::Resident { bytes, .. } => Some(*bytes),
                Fact::Host(reading) => Some(reading.resident),
                _ => None,
            })
            .max(),
        unseen_weights: facts!(catalog, UnseenWeights).copied().max().unwrap_or(0),
        host: host::find(stages),
        is_moment: catalog.is_moment(),
        frameworks: stages.sites.frameworks(),
        program: Program::find(stages)?,
        steps: steps.count,
        steps_evidence: steps.evidence,
        millis_per_step: millis_per_step(stages, &devices),
        training_steps: steps.training,
        prefill_steps: decoding.iter().filter(|&&(first, _)| first > 0).count() as u64,
        decode_steps: decoding.iter().map(|(first, last)| last.saturating_sub(*first) + 1).sum(),
        steps_are_nested: steps.are_nested,
        denoising_steps: denoising_steps(stages),
        epochs: steps.epochs,
        steps_per_epoch: (steps.epochs > 1 && facts!(catalog, ShortLoop).next().is_none())
            .then(|| steps.last_epoch_start as f64 / (steps.epochs - 1) as f64),
        later_set_ups: steps.later_set_ups,
        optimizer_steps: tally.optimizer_steps,
        unfinished_accumulation: tally.last_optimizer_step.map_or(0, |last| {
            let later = steps.boundaries.iter().filter(|step| step.time.position >= last);
            later.filter(|step| step.kind == Some(StepKind::Training)).count() as u64
        }),
        has_hidden_kernels: stages.sites.any_under(Activity::RunsHiddenKernels),
        searches: facts!(catalog, Search).count() as u64,
        unfinished_searches: facts!(catalog, Search).filter(|search| !search.finished).count()
            as u64,
        collection_count: tally.collection_count,
        collections: tally.collections.clone(),
        autograd: autograd::find(stages),
        devices,
        excerpts: None,
    })
}

/// It compares two readings of the clock, and counts the steps that began between them.
fn millis_per_step(
    Stages { steps, lifetimes, .. }: &Stages,
    devices: &[DeviceDigest],
) -> Option<f64> {
    let leaks = devices
        .iter()
        .flat_map(|device| device.growths.iter().filter(|it| it.lasts() && device.leaks(it)));
    let began = leaks.map(|it| it.first_step).min().unwrap_or(0);
    let mut later = steps.boundaries.iter().skip(steps.boundaries.len() / 2);
    let middle = later.find(|boundary| boundary.index >= began)?.time.position;
    let last = lifetimes.ticks.last()?;
    let in_steps = lifetimes.ticks.iter().filter(|tick| steps.at(tick.position).is_some());
    let is_early = |tick: &&Tick| tick.position <= middle;
    let first = in_steps.clone().rfind(is_early).or(in_steps.clone().next())?;
    let count = steps.index_at(last.position)?.checked_sub(steps.index_at(first.position)?)?;
    let millis = last.millis.saturating_sub(first.millis);
    (count > 0 && millis >= SHORTEST_TIMED).then(|| millis as f64 / count as f64)
}

fn denoising_steps(stages: &Stages) -> u64 {
    let is_pipeline = batch_size::images(stages).is_some();
    let sites =
        stages.catalog.site_ids().filter(|&id| is_pipeline && stages.sites[id].context.in_model());
    sites.map(|id| stages.lifetimes.sites.histories[id.index()].steps).max().unwrap_or(0)
}
