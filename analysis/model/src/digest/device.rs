//! One device's part of a digest.

use whyoom_trace::{Device, Phase, Position, Shape, Text, records};

use super::{
    growth::{Growth, Yardstick},
    places::{Frame, Group, Place},
    roles::{Breakdown, Evidence, ParameterKinds},
    steps::Step,
    timeline::Timeline,
    waste::{Cache, Kept, ToCome, Waste},
};

records! {
    pub struct DeviceDigest {
        pub device: Device,
        pub gpu: Text,
        pub is_virtual: bool,
        /// The major number of its compute capability.
        pub generation: Option<u32>,
        pub capacity: Option<u64>,
        /// What the program has limited PyTorch to.
        pub allowance: Option<u64>,
        pub peak_allocated: u64,
        pub peak_requested: u64,
        pub peak_reserved: u64,
        /// The most that was freed and still waited for another stream.
        pub peak_awaiting: u64,
        /// If the peak is cuDNN's trial of algorithms, which takes what is free: the highest otherwise.
        pub peak_without_trial: Option<u64>,
        /// Workspaces that did not fit, and that cuDNN did without.
        pub workspaces_refused: u64,
        pub allocated_at_end: u64,
        pub reserved_at_end: u64,
        /// The driver's readings over time.
        pub readings: Vec<Reading>,
        /// The reading at the OOM, or else the one with the most memory outside PyTorch.
        pub outside: Option<Reading>,
        pub least_outside: Option<u64>,
        pub steps: Vec<Step>,
        pub peak: Moment,
        /// `None` where reads were not seen.
        pub needed: Option<Needed>,
        /// The peak there would be if each step freed what its forward pass made.
        pub peak_without_carried: u64,
        /// What outlives the last steps, but for state and gradients. `None` where that cannot be seen.
        pub left_by_steps: Option<u64>,
        pub first_step_peak: Option<Breakdown>,
        pub usual: Option<Usual>,
        /// The peak of the step that rose highest, if that is far above the usual.
        pub unusual: Option<Unusual>,
        pub oom: Option<Oom>,
        pub growths: Vec<Growth>,
        /// Blocks alive at the worst moment that an earlier step made, by holder. Growth is left out.
        pub carried: Vec<Group>,
        /// Blocks alive at the peak that were read from a checkpoint, and are no parameters.
        pub loaded: Vec<Group>,
        pub unused_graph: Option<UnusedGraph>,
        pub float64: Option<Float64>,
        pub empty_cache: Option<EmptyCache>,
        pub waste: Waste,
        pub cache: Option<Cache>,
        /// Only in a trace of one moment.
        pub kept: Vec<Kept>,
        /// Only in a thinned trace, which has no events to draw from.
        pub overview: Option<Timeline>,
    }

    #[derive(Copy)]
    pub struct Reading {
        pub position: Position,
        pub used: u64,
        pub reserved: u64,
        pub other_processes: Option<u64>,
    }

    /// What is alive at one position.
    pub struct Moment {
        pub position: Position,
        pub step: Option<u64>,
        pub epoch: u64,
        pub phase: Phase,
        pub allocated: u64,
        pub reserved: u64,
        pub breakdown: Breakdown,
        pub parameters: ParameterKinds,
        /// The largest few of each.
        pub sites: Vec<Group>,
        pub holders: Vec<Group>,
        /// Saved activations alone.
        pub modules: Vec<Group>,
    }

    /// The peak had every block been freed at its last read.
    pub struct Needed {
        pub bytes: u64,
        /// Inferred if reads were watched in other steps than the peak's.
        pub evidence: Evidence,
        /// What was alive at the real peak and never read again, and its largest holders.
        pub dead_bytes: u64,
        pub dead: Vec<Dead>,
    }

    pub struct Dead {
        pub group: Group,
        /// The last step that may have read any of it. `None` is the set-up.
        pub since: Option<u64>,
        /// The same, for the block that has been dead the longest.
        pub earliest: Option<u64>,
        /// It was made before the peak's step.
        pub is_old: bool,
    }

    pub struct Usual {
        pub step: Step,
        /// How far four steps in five rise over their start, at most.
        pub high_rise: u64,
        pub inputs: Vec<Shape>,
        pub inputs_vary: bool,
    }

    pub struct Unusual {
        pub step: Step,
        pub moment: Moment,
        pub inputs: Vec<Shape>,
        /// Roughly how many steps are nearly as high.
        pub like_it: u64,
        /// The sites that grew most.
        pub changes: Vec<SiteChange>,
    }

    pub struct SiteChange {
        pub now: Group,
        pub usually: Group,
    }

    pub struct Oom {
        pub count: u64,
        /// Whether the program died of it.
        pub fatal: bool,
        /// No step or backward call follows it.
        pub is_last: bool,
        /// 0 for a CUDA library's own request, whose size is not known.
        pub requested: u64,
        pub shape: Shape,
        pub to_come: Option<ToCome>,
        pub device_free: Option<u64>,
        /// In the main pool.
        pub largest_free_block: u64,
        pub free_in_private_pools: u64,
        pub place: Place,
        pub moment: Moment,
        /// Where the earliest ones fall.
        pub positions: Vec<Position>,
    }

    /// Graphs that no backward call runs, when they hold the most.
    pub struct UnusedGraph {
        pub group: Group,
        pub step: u64,
        pub allocated: u64,
        /// Under `no_grad` a forward pass still needs a few of its tensors at a time.
        pub largest_block: u64,
        /// The highest peak of the steps that call backward.
        pub training_peak: u64,
        /// The line that calls the model, if training runs it too.
        pub shared_line: Option<Frame>,
        /// Then, the innermost of its callers that training does not run.
        pub own_line: Option<Frame>,
    }

    pub struct Float64 {
        pub largest: Group,
        /// Of all the bytes that forward passes allocate.
        pub share: f64,
    }

    pub struct EmptyCache {
        pub place: Place,
        /// In how many the call released memory.
        pub steps: u64,
    }
}

impl DeviceDigest {
    /// The OOM, or else the peak.
    pub fn worst(&self) -> &Moment {
        self.oom.as_ref().map_or(&self.peak, |oom| &oom.moment)
    }

    /// The memory outside PyTorch, by the last reading before `position`.
    pub fn outside_at(&self, position: Position) -> u64 {
        let after = self.readings.partition_point(|reading| reading.position <= position);
        self.readings.get(after.saturating_sub(1)).map_or(0, Reading::outside)
    }

    /// The peak that the program cannot do without.
    pub fn firm_peak(&self) -> u64 {
        self.peak_without_trial.unwrap_or(self.peak_allocated)
    }

    pub fn usual_peak(&self) -> u64 {
        self.usual.as_ref().map_or(self.peak_allocated, |usual| usual.step.peak)
    }

    pub fn leaks(&self, growth: &Growth) -> bool {
        let peak_if_ran_out = self.oom.as_ref().map(|_| self.peak_allocated);
        growth.is_leak(Yardstick { usual_peak: self.usual_peak(), peak_if_ran_out })
    }
}

impl Oom {
    /// A launcher such as `multiprocessing.spawn` catches the error only to pass it on.
    pub fn ended_the_work(&self) -> bool {
        self.fatal || self.is_last
    }
}

impl Reading {
    /// What this process holds outside PyTorch, if that can be told.
    pub fn own(&self) -> Option<u64> {
        Some(self.outside().saturating_sub(self.other_processes?))
    }

    pub fn outside(&self) -> u64 {
        self.used.saturating_sub(self.reserved)
    }
}

impl Usual {
    /// How high `step` would have got as one of the higher usual ones. A step that starts low, as
    /// the first does with no gradients yet, rises further and gets no higher.
    pub fn expected_peak(&self, step: &Step) -> u64 {
        (step.at_start + self.high_rise).max(self.step.peak)
    }
}
