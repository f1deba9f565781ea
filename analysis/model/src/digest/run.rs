//! The parts of a digest that all devices share.

pub use whyoom_trace::Mark;
use whyoom_trace::{
    End, Ending, Environment, Membership, Name, Omission, OperatorName, Position, Remark, SafeEdit,
    Sandbox, SiteId, Tick, records,
};

use super::{
    device::DeviceDigest,
    host::Host,
    places::{Group, Place},
    roles::Evidence,
};

records! {
    pub struct Digest {
        pub environment: Environment,
        /// `None` if the recording was cut off.
        pub ending: Option<End>,
        /// Allocations and frees.
        pub events: u64,
        pub end: Position,
        pub ticks: Vec<Tick>,
        pub rank: Option<u32>,
        pub membership: Option<Membership>,
        pub omissions: Vec<Omission>,
        /// Only a rehearsal has any.
        pub remarks: Vec<Remark>,
        pub sandbox: Option<Sandbox>,
        pub safe_edits: Vec<SafeEdit>,
        pub axes: Axes,
        pub input_dims: Vec<Vec<u64>>,
        pub optimizers: Vec<Name>,
        pub marks: Vec<Mark>,
        pub peak_resident: Option<u64>,
        pub host: Option<Host>,
        /// It is from `whyoom.now()`, and has no history.
        pub is_moment: bool,
        /// A bit for each [`whyoom_semantics::Framework`] that ran.
        pub frameworks: u32,
        /// The bytes of parameters on the CPU that PyTorch did not allocate.
        pub unseen_weights: u64,
        pub steps: u64,
        /// Inferred if the steps are only the rounds of some loop.
        pub steps_evidence: Evidence,
        pub training_steps: u64,
        pub prefill_steps: u64,
        pub decode_steps: u64,
        pub epochs: u64,
        /// Over the epochs that are known to be whole, validation included.
        pub steps_per_epoch: Option<f64>,
        /// How often a new model was built between steps, as in a sweep.
        pub later_set_ups: u64,
        pub optimizer_steps: u64,
        /// Kernels ran whose reads cannot be seen.
        pub has_hidden_kernels: bool,
        /// Searches for holders, and those of them that ran out of time.
        pub searches: u64,
        pub unfinished_searches: u64,
        pub collection_count: u64,
        /// Where the earliest of the collections that freed tensors fall.
        pub collections: Vec<Position>,
        pub autograd: Autograd,
        /// The one that matters most comes first.
        pub devices: Vec<DeviceDigest>,
        /// Only in a thinned trace that has some events, which cannot show these by themselves.
        pub excerpts: Option<Excerpts>,
    }

    /// What the dimensions of the model's input mean.
    pub struct Axes {
        pub batch_size: Option<u64>,
        /// Inferred if it is only the first dimension.
        pub evidence: Evidence,
        /// The largest input that was sampled.
        pub input: Vec<u64>,
        pub batch_axis: Option<usize>,
        /// One for a sequence, and two or three for an image.
        pub length_axes: Vec<usize>,
        pub length_varies: bool,
    }

    pub struct Excerpts {
        pub first_steps: Vec<FirstStep>,
        pub growing_sites: Vec<GrowingSite>,
    }

    /// Where an excerpt starts, and the index of its first step.
    pub struct FirstStep {
        pub position: Position,
        pub index: u64,
    }

    pub struct GrowingSite {
        pub site: SiteId,
        pub leaks: bool,
    }

    pub struct Autograd {
        pub nodes_made: u64,
        pub backwards: u64,
        pub calls: Vec<BackwardCall>,
        pub samples: Vec<GraphSample>,
        /// The largest sampled graph, by module and by node type.
        pub by_module: Vec<GraphPart>,
        pub by_node: Vec<GraphPart>,
        /// Leaves that require grad and are not parameters.
        pub inputs_requiring_grad: Option<Group>,
    }

    pub struct BackwardCall {
        pub place: Place,
        pub count: u64,
        pub retain_graph: bool,
        pub create_graph: bool,
        pub accumulates: bool,
    }

    pub struct GraphSample {
        pub step: u64,
        /// The walk ran out of time.
        pub is_partial: bool,
        pub nodes: u64,
        pub saved_bytes: Option<u64>,
    }

    pub struct GraphPart {
        pub module: Name,
        pub op: OperatorName,
        pub nodes: u64,
        pub saved_bytes: Option<u64>,
    }
}

impl Digest {
    pub fn is_complete(&self) -> bool {
        self.ending.as_ref().is_some_and(|end| !end.ending.is_by_signal())
    }

    /// It died of an error or was killed. Ctrl-C, SIGTERM and `--steps` are ordinary endings.
    pub fn has_failed(&self) -> bool {
        let is_ordinary =
            |it: Ending| it.is_by_signal() || matches!(it, Ending::Finished | Ending::Stopped);
        !self.ending.as_ref().is_some_and(|end| is_ordinary(end.ending))
    }

    pub fn ran_well(&self) -> bool {
        self.ending.as_ref().is_some_and(|end| end.ending == Ending::Finished)
    }

    /// Over how many GPUs `DataParallel` splits each batch. 1 without it.
    pub fn replicas(&self) -> u64 {
        let gpus = self.devices.iter().filter(|one| !one.device.is_host()).count().max(1);
        if self.frameworks & whyoom_semantics::Framework::DataParallel.bit() == 0 {
            1
        } else {
            gpus as u64
        }
    }

    /// PyTorch has no expandable segments on Windows.
    pub fn can_expand_segments(&self) -> bool {
        !self.environment.platform.starts_with("Windows")
    }

    pub fn millis(&self) -> u64 {
        self.ticks.last().map_or(0, |tick| tick.millis)
    }
}

impl Axes {
    /// The sequence's length, or the image's sides.
    pub fn lengths(&self) -> Vec<u64> {
        self.length_axes.iter().filter_map(|&axis| self.input.get(axis).copied()).collect()
    }
}

impl Autograd {
    /// The last call that keeps its graph, and not for a second derivative.
    pub fn retaining_call(&self) -> Option<&BackwardCall> {
        self.calls.iter().rfind(|call| call.retain_graph && !call.create_graph)
    }
}
