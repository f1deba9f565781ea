//! What is known beside the events. Each variant of [`Fact`] is one kind of section.
//!
//! Released variants never change, since postcard is not self-describing. Append a new one, and
//! raise [`Fact::KNOWN`].

use serde::{Deserialize, Serialize};

use crate::{BlockId, Device, ModuleId, Position, SiteId, Tables, TextId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fact {
    Tables(Tables),
    Environment(Environment),
    SiteOp {
        site: SiteId,
        op: TextId,
    },
    /// A later fact about the same module replaces an earlier one.
    Module {
        id: ModuleId,
        class: String,
        name: String,
    },
    Source(SourceLine),
    Gpu {
        device: Device,
        name: String,
        capacity: u64,
    },
    Driver(DriverReading),
    Resident {
        position: Position,
        bytes: u64,
    },
    Search(Search),
    Graph(Graph),
    Tensor(NamedTensor),
    /// A DataLoader's batch size.
    BatchSize(u64),
    Optimizer(String),
    Rank(u32),
    Mark {
        position: Position,
        label: String,
    },
    End(Ending),
    /// In a thinned trace: the analysis's digest of the whole run, as JSON.
    Digest(String),
}

impl Fact {
    /// The number of variants. A reader skips a section with a higher tag.
    pub const KNOWN: u32 = 17;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    #[default]
    Hooks,
    /// Recorded by draining PyTorch's own memory history.
    History,
    Snapshot,
    Profiler,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Environment {
    pub origin: Origin,
    pub whyoom: String,
    pub python: String,
    pub torch: String,
    pub cuda: String,
    pub platform: String,
    pub command: Vec<String>,
    /// As in `PYTORCH_CUDA_ALLOC_CONF`.
    pub allocator_settings: String,
    /// From `whyoom run --capacity`.
    pub capacity: Option<u64>,
    /// The user's and the host's names, so that redaction can find them in any text.
    pub private: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceLine {
    pub file: String,
    pub line: u32,
    pub source: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriverReading {
    pub position: Position,
    pub device: Device,
    /// By all processes, as nvidia-smi shows it.
    pub used: u64,
    /// PyTorch's reserved bytes at the same moment.
    pub reserved: u64,
    /// `None` where NVML does not list this process, as in most containers.
    pub this_process: Option<u64>,
    pub other_processes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Occasion {
    Schedule,
    Peak,
    Backward,
    Collection,
    OutOfMemory,
    End,
}

/// One look at which variables hold which memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Search {
    pub position: Position,
    pub occasion: Occasion,
    /// False if the time budget ran out first.
    pub finished: bool,
    pub holders: Vec<Holder>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    #[default]
    Other,
    Parameter,
    Buffer,
    Gradient,
    OptimizerState,
    /// An argument of the outermost module call.
    Input,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    /// Such as `train(): self.history['val'][*]`.
    pub path: String,
    pub role: Role,
    /// No variable reaches it: it waits for the garbage collector.
    pub unreachable: bool,
    pub tensors: u64,
    /// The bytes that those tensors show, which for views is less than they keep alive.
    pub visible_bytes: u64,
    /// The length of the container on the path, and its `maxlen` if it has one.
    pub length: Option<u64>,
    pub max_length: Option<u64>,
    /// Autograd nodes that no holder of an older tensor reaches.
    pub nodes: u64,
    /// Backward calls since the oldest of those nodes was made.
    pub backwards_since: u32,
    pub blocks: Vec<Held>,
    /// Lines that write to it, likeliest first.
    pub writes: Vec<SourceLine>,
}

/// The blocks of one site that a holder keeps alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    pub site: SiteId,
    pub through_graph: bool,
    pub count: u64,
    pub bytes: u64,
    /// The oldest of them, as the number of allocations made since.
    pub age: u64,
}

/// The graph that a sampled backward call was about to run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    pub position: Position,
    pub finished: bool,
    pub groups: Vec<NodeGroup>,
    /// Leaves that require grad and are not parameters.
    pub inputs_requiring_grad: Vec<Held>,
}

/// The nodes of one type from one forward site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeGroup {
    pub node: String,
    pub site: SiteId,
    pub nodes: u64,
    /// Each storage counts once, and parameters not at all. `None` where torch cannot tell.
    pub saved_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedTensor {
    pub role: Role,
    pub name: String,
    pub dims: Vec<u64>,
    /// The block that it was first seen in.
    pub block: Option<BlockId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Finished,
    /// The name of the exception's type. Its message may hold values, so it is left out.
    Exception(String),
    OutOfMemory,
    /// Ctrl-C.
    Interrupted,
}
