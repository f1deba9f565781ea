//! The digest: a run reduced to the facts that findings are made from.
//!
//! A thinned trace stores it as JSON, so its field names are part of the file format: add fields
//! freely, and rename none. Redaction knows its strings by the names of their fields.

pub(crate) mod build;
mod graphs;
pub(crate) mod growth;
pub(crate) mod moment;

use serde::{Deserialize, Serialize};
use whyoom_trace::{Device, Ending, Environment, Phase, Position, SiteId, SourceLine, Tick};

use crate::{
    categories::{Breakdown, Category},
    holders::Sighting,
    timeline::Timeline,
};

/// Every part of a digest reads with defaults, so that older and newer ones open.
macro_rules! facts {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        $item
    )*};
}

facts! {
    pub struct Digest {
        pub environment: Environment,
        /// `None` if the recording was cut off.
        pub ending: Option<Ending>,
        /// Allocations and frees.
        pub events: u64,
        pub end: Position,
        pub ticks: Vec<Tick>,
        pub rank: Option<u32>,
        pub batch_size: Option<u64>,
        pub input_dims: Vec<Vec<u64>>,
        pub optimizers: Vec<String>,
        pub marks: Vec<Mark>,
        pub peak_resident: Option<u64>,
        pub steps: u64,
        pub training_steps: u64,
        pub epochs: u64,
        /// Over the epochs that are known to be whole, validation included.
        pub steps_per_epoch: Option<f64>,
        pub optimizer_steps: u64,
        pub collection_count: u64,
        /// Where the earliest of the collections that freed tensors fall.
        pub collections: Vec<Position>,
        pub autograd: Autograd,
        /// The one that matters most comes first.
        pub devices: Vec<DeviceDigest>,
        /// Only in a thinned trace that has some events, which cannot show these by themselves.
        pub excerpts: Option<Excerpts>,
    }

    pub struct Excerpts {
        /// Where each excerpt starts, and the index of its first step.
        pub first_steps: Vec<(Position, u64)>,
        /// The sites whose blocks pile up, and whether that is a leak.
        pub growing_sites: Vec<(SiteId, bool)>,
    }

    pub struct Mark {
        pub position: Position,
        pub label: String,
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
        pub inputs_requiring_grad: Option<Share>,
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
        pub module: String,
        pub op: String,
        pub nodes: u64,
        pub saved_bytes: Option<u64>,
    }

    pub struct DeviceDigest {
        pub device: Device,
        pub gpu: String,
        pub capacity: Option<u64>,
        pub peak_allocated: u64,
        pub peak_requested: u64,
        pub peak_reserved: u64,
        pub allocated_at_end: u64,
        pub reserved_at_end: u64,
        /// The driver's readings over time.
        pub readings: Vec<Reading>,
        /// The reading at the OOM, or else the one with the most memory outside PyTorch.
        pub outside: Option<Reading>,
        pub least_outside: Option<u64>,
        pub steps: Vec<Step>,
        pub peak: Moment,
        pub peak_without_carried: u64,
        pub first_step_peak: Option<Breakdown>,
        pub usual: Option<Usual>,
        /// The peak of the step that rose highest, if that is far above the usual.
        pub unusual: Option<Unusual>,
        pub oom: Option<Oom>,
        pub growths: Vec<Growth>,
        /// Blocks alive at the peak that an earlier step made, by holder. Growth is left out.
        pub carried: Vec<Share>,
        /// Blocks alive at the peak that were read from a checkpoint, and are no parameters.
        pub loaded: Vec<Share>,
        pub unused_graph: Option<UnusedGraph>,
        /// The largest float64 allocation, and float64's share of all forward bytes.
        pub float64: Option<(Share, f64)>,
        /// A call of `empty_cache()`, and the number of steps in which it released memory.
        pub empty_cache: Option<(Place, u64)>,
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

    /// One step, or on a long run a bucket of `count` steps with their extremes.
    #[derive(Copy)]
    pub struct Step {
        pub index: u64,
        pub count: u64,
        pub epoch: u64,
        pub trains: bool,
        pub start: Position,
        pub end: Position,
        pub at_start: u64,
        pub peak: u64,
        pub peak_at: Position,
        pub peak_phase: Phase,
        pub reserved: u64,
        pub backwards: u64,
        pub nodes_made: u64,
        pub nodes_run: u64,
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
        /// The largest few of each.
        pub sites: Vec<Share>,
        pub holders: Vec<Share>,
        /// Saved activations alone.
        pub modules: Vec<Share>,
    }

    /// Some blocks, described by the largest part of them.
    pub struct Share {
        pub bytes: u64,
        pub blocks: u64,
        pub category: Category,
        pub place: Place,
        pub shape: String,
        pub holder: Option<Holder>,
    }

    pub struct Holder {
        pub path: String,
        pub through_graph: bool,
        pub writes: Vec<Frame>,
    }

    #[derive(Eq, Hash, PartialOrd, Ord)]
    pub struct Frame {
        pub file: String,
        pub line: u32,
        pub function: String,
        pub source: String,
    }

    /// A call site, in the user's terms.
    pub struct Place {
        /// The user's frames, innermost first. A library's frame only if there are none.
        pub frames: Vec<Frame>,
        /// How many of them are inside a model's forward.
        pub in_model: usize,
        pub module: String,
        pub op: String,
        pub phase: Phase,
    }

    pub struct Usual {
        pub step: Step,
        /// How far four steps in five rise over their start, at most.
        pub high_rise: u64,
        pub inputs: Vec<String>,
        pub inputs_vary: bool,
    }

    pub struct Unusual {
        pub step: Step,
        pub moment: Moment,
        pub inputs: Vec<String>,
        /// Roughly how many steps are nearly as high.
        pub like_it: u64,
        /// The sites that grew most, each with its usual self.
        pub changes: Vec<(Share, Share)>,
    }

    pub struct Oom {
        pub count: u64,
        /// Whether the program died of it.
        pub fatal: bool,
        /// No step or backward call follows it.
        pub is_last: bool,
        pub requested: u64,
        pub device_free: Option<u64>,
        pub largest_free_block: u64,
        pub place: Place,
        pub moment: Moment,
        /// Where the earliest ones fall.
        pub positions: Vec<Position>,
    }

    /// Something that survives step after step.
    pub struct Growth {
        pub holder: Option<Holder>,
        pub bytes: u64,
        pub blocks: u64,
        pub bytes_per_step: u64,
        pub first_step: u64,
        pub last_step: u64,
        pub nodes: u64,
        /// Its tensors carry autograd graphs.
        pub has_graph: bool,
        /// No backward call ever runs the graphs.
        pub graph_is_unused: bool,
        /// Only the garbage collector frees it.
        pub is_garbage: bool,
        pub resets: u64,
        pub levelled_off: bool,
        pub max_length: Option<u64>,
        /// The program reads it back: in a model, as a cache, or all at once before dropping it.
        pub is_read: bool,
        pub concatenates: bool,
        /// For views: how many times their own size they keep alive.
        pub pinned_ratio: f64,
        pub sites: Vec<Share>,
    }

    /// Graphs that no backward call runs, when they hold the most.
    pub struct UnusedGraph {
        pub share: Share,
        pub step: u64,
        pub allocated: u64,
        /// Under `no_grad` a forward pass still needs a few of its tensors at a time.
        pub largest_block: u64,
        /// The highest peak of the steps that call backward.
        pub training_peak: u64,
    }
}

impl Digest {
    pub fn is_complete(&self) -> bool {
        !matches!(self.ending, None | Some(Ending::Interrupted))
    }

    pub fn millis(&self) -> u64 {
        self.ticks.last().map_or(0, |tick| tick.millis)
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
}

impl Growth {
    /// Whether it goes on until the device is full.
    pub fn lasts(&self) -> bool {
        self.resets == 0 && !self.levelled_off && self.max_length.is_none()
    }

    pub fn has_unused_graph(&self) -> bool {
        self.has_graph && self.graph_is_unused
    }
}

impl Oom {
    /// A launcher such as `multiprocessing.spawn` catches the error only to pass it on.
    pub fn ended_the_work(&self) -> bool {
        self.fatal || self.is_last
    }
}

impl Reading {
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

impl Step {
    pub fn rise(&self) -> u64 {
        self.peak.saturating_sub(self.at_start)
    }

    pub(crate) fn absorb(&mut self, next: &Step) {
        if next.peak > self.peak {
            (self.peak, self.peak_at, self.peak_phase) = (next.peak, next.peak_at, next.peak_phase);
        }
        (self.end, self.count, self.trains) =
            (next.end, self.count.saturating_add(next.count), self.trains || next.trains);
        self.reserved = self.reserved.max(next.reserved);
        self.backwards = self.backwards.max(next.backwards);
        self.nodes_made = self.nodes_made.max(next.nodes_made);
        self.nodes_run = self.nodes_run.max(next.nodes_run);
    }
}

/// Merges neighbours until at most `most` are left.
pub fn merge_steps(steps: &[Step], most: usize) -> Vec<Step> {
    let merge = |group: &[Step]| {
        let mut merged = group[0];
        group[1..].iter().for_each(|next| merged.absorb(next));
        merged
    };
    steps.chunks(steps.len().div_ceil(most.max(1)).max(1)).map(merge).collect()
}

/// At most `most` items and the last, evenly spread.
pub(crate) fn thin_evenly<T: Clone>(items: &[T], most: usize) -> Vec<T> {
    let stride = items.len().div_ceil(most.max(1)).max(1);
    let kept = items.iter().enumerate().filter(|(at, _)| at % stride == 0 || at + 1 == items.len());
    kept.map(|(_, item)| item.clone()).collect()
}

impl Frame {
    /// Such as `train.py:12`.
    pub fn label(&self) -> String {
        format!("{}:{}", self.file.rsplit(['/', '\\']).next().unwrap_or_default(), self.line)
    }
}

impl Place {
    pub fn innermost(&self) -> Option<&Frame> {
        self.frames.first()
    }

    /// The line that calls the model, or if there is no model, the innermost line.
    pub fn outside_model(&self) -> Option<&Frame> {
        self.frames.get(self.in_model).or(self.frames.last())
    }

    /// Such as `train.py:12 model.fc linear`.
    pub fn label(&self) -> String {
        let line = self.innermost().map_or("(no stack)".into(), Frame::label);
        let parts = [&line, &self.module, self.op.trim_start_matches("aten::")];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
    }
}

impl From<&SourceLine> for Frame {
    fn from(at: &SourceLine) -> Self {
        Frame {
            file: at.file.clone(),
            line: at.line,
            source: at.source.clone(),
            function: String::new(),
        }
    }
}

impl From<Sighting<'_>> for Holder {
    fn from(seen: Sighting) -> Self {
        Holder::new(seen.holder, seen.held.through_graph)
    }
}

impl Holder {
    pub(crate) fn new(holder: &whyoom_trace::Holder, through_graph: bool) -> Self {
        Holder {
            path: holder.path.clone(),
            through_graph,
            writes: holder.writes.iter().take(3).map(Frame::from).collect(),
        }
    }
}
