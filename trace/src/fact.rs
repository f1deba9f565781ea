//! What is known beside the events. Each variant of [`Fact`] is one kind of section.
//!
//! Released records never change, since postcard is not self-describing. Append a new variant, and
//! raise [`Fact::KNOWN`].

use serde::{Deserialize, Serialize};

use crate::{
    Applied, Attempt, BlockId, BlockIds, Censor, Code, Coverage, Dataflow, Device, DeviceRoute,
    Dtype, Environment, File, Held, HostReading, HostSearch, Label, Membership, ModuleId, Name,
    OperatorName, OtherPeak, OwnTotals, Path, Position, RanOut, Redact, Sandbox, Search, Secret,
    ShapeId, ShortLoop, SiteId, SourceLine, Tables, TensorKind, Text, TextId, WorkerMemory,
    open_enum, records,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fact {
    Tables(Tables),
    Environment(Environment),
    SiteOp {
        site: SiteId,
        op: TextId,
    },
    /// A later fact about the same module replaces an earlier one.
    Module(Module),
    Source(SourceLine),
    Gpu(Gpu),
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
    Optimizer(Name),
    Membership(Membership),
    Mark(Mark),
    End(End),
    /// In a thinned trace: the analysis's digest of the whole run, as JSON.
    Digest(String),
    Call(Call),
    Reads(Reads),
    Pool(Pool),
    /// By frame: what it meant before redaction renamed it, as a `whyoom_semantics::Activity`.
    Activities(Vec<u8>),
    /// The bytes of parameters on the CPU that are in no block, as when a file is mapped.
    UnseenWeights(u64),
    Coverage(Coverage),
    Broadcast(Broadcast),
    /// The tensor that the last [`crate::Note::OutOfMemory`] before it was for.
    FailedRequest(FailedRequest),
    Unoptimized(Unoptimized),
    Checkpointing(Checkpointing),
    Host(HostReading),
    HostSearch(HostSearch),
    Cell(Cell),
    Omitted(Omission),
    /// Those that PyTorch really uses. They replace the environment's.
    AllocatorSettings(Text),
    Allowance(Allowance),
    Remark(Remark),
    Checksum(Checksum),
    /// A [`Fact::Workload`] of version 1.
    Projection(Vec<u8>),
    Sandbox(Sandbox),
    SafeEdit(SafeEdit),
    Generation(Generation),
    /// The name of an attribute or a module, which the program gave as a key, as to a `ModuleDict`.
    Key(Secret),
    Dataflow(Dataflow),
    Feature(Feature),
    /// In a thinned trace: what projections replay, as the analysis has packed it. It has no text.
    Workload {
        version: u32,
        bytes: Vec<u8>,
    },
    ShortLoop(ShortLoop),
    RanOut(RanOut),
    /// What a second rehearsal, on a card with no limit, allocated at most.
    Demand(OtherPeak),
    /// The peak there would be if cuDNN gave float32 convolutions room to transpose their tensors.
    PeakWithWorkspaces(OtherPeak),
    Applied(Applied),
    Attempt(Attempt),
    BatchSetting(BatchSetting),
    SyncSwitches(SyncSwitches),
    /// What only reference cycles keep in the host's memory. A `length` counts the cycles.
    HostGarbage(HostSearch),
    WorkerMemory(WorkerMemory),
    Route(DeviceRoute),
    OwnTotals(OwnTotals),
    Library(Library),
}

impl Fact {
    /// The number of variants. A reader skips a section with a higher tag.
    pub const KNOWN: u32 = 56;
}

open_enum! {
    pub enum Ending {
        /// For a reason that only a later release knows.
        Stopped,
        Finished,
        Exception,
        OutOfMemory,
        /// Ctrl-C.
        Interrupted,
        /// `MemoryError`, or the system's refusal of memory.
        HostOutOfMemory,
        /// The kernel killed the process for its memory.
        Killed,
        /// A DataLoader's worker was killed, as the kernel does it for memory.
        WorkerKilled,
        /// A worker's bus error, or no room in `/dev/shm`.
        SharedMemoryFull,
        /// cuDNN or cuBLAS gave an error that has several causes, of which a full GPU is one.
        LibraryFailed,
        /// SIGTERM.
        Terminated,
    }

    /// What a model's class or settings declare, which decides the advice that it would accept.
    pub enum Feature {
        Unknown,
        /// A model of transformers or diffusers has its library's switch for checkpointing, or not.
        CanCheckpoint,
        CannotCheckpoint,
        /// A model of transformers can be loaded with `attn_implementation="sdpa"`, or not.
        CanFuseAttention,
        CannotFuseAttention,
        /// Its `forward` has the argument of that name.
        TakesLogitsToKeep,
        TakesUseCache,
        /// Lightning steps the module's optimizers, or the module does so itself.
        AutomaticOptimization,
        ManualOptimization,
        /// An autoencoder of diffusers that honours `enable_slicing()`.
        CanSlice,
    }

    /// What a [`BatchSetting`] counts, as far as its name and its place show.
    pub enum BatchOf {
        Any,
        Training,
        /// The images or videos that a pipeline of diffusers makes in one call.
        Images,
    }

    /// What was left out to keep a file within a limit.
    pub enum Omission {
        Unknown,
        /// By the recorder: some facts, spans from the middle, or later stacks and shapes.
        Facts,
        Events,
        Tables,
        /// By the reader: all that is past the limit for a file, or for facts.
        RestOfFile,
        RestOfFacts,
        /// By PyTorch: a snapshot's history lacks its allocations or its frees, so it was not read.
        History,
    }

    /// How a rehearsal differs from a real run.
    pub enum RemarkKind {
        Unknown,
        /// This is a rehearsal.
        Began,
        /// It was ended early: as its steps repeated, although they did not, or by `--steps`.
        Settled,
        Unsettled,
        Limited,
        /// At the line, a made-up value decided a shape or a branch, or was read as a number.
        Shape,
        Branch,
        Number,
        /// The subject is a function that the virtual GPU lacks.
        Refused,
        /// The subject is memory that a real GPU would need.
        LeftOut,
        Estimated,
        /// In a trace with no [`Sandbox`]: a write at the line was diverted.
        Diverted,
        /// The subject is an experiment tracker.
        Silenced,
        /// This rank ran for all; and at the line, it waited for data from another.
        StandsForAll,
        RanksDiffer,
        Compiled,
        /// The program generated text with transformers, or saved a checkpoint.
        Generated,
        Saved,
        /// `generate` at the line was taken to its length limit, without most of the tokens between.
        SkippedTokens,
        /// Some of the Hub's weights were left as holes, and some could not be.
        NotDownloaded,
        Downloaded,
        /// The program died of the exception that its `End` names, after a loop had been cut short.
        FailedAfterShortLoop,
        /// This build of torch has no kernels for the card.
        NoKernels,
        /// A loop that was cut short has told the program that it has no more batches.
        ShortLoopEnded,
        /// A second rehearsal was ended at its time limit.
        OutOfTime,
    }
}

records! {
    pub struct End {
        pub ending: Ending,
        /// The name of the exception's type. Its message may hold values, so it is left out.
        pub exception: Name,
    }

    pub struct Module {
        pub id: ModuleId,
        pub class: Name,
        pub name: Name,
    }

    pub struct Gpu {
        pub device: Device,
        pub name: Text,
        pub capacity: u64,
        /// It ran no kernels.
        pub is_virtual: bool,
    }

    /// A GPU's compute capability, such as 7 and 5 for a T4.
    pub struct Generation {
        pub device: Device,
        pub major: u32,
        pub minor: u32,
    }

    #[derive(Copy)]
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

    pub struct Mark {
        pub position: Position,
        pub label: Label,
    }

    /// The graph that a sampled backward call was about to run.
    pub struct Graph {
        pub position: Position,
        pub finished: bool,
        pub groups: Vec<NodeGroup>,
        /// Leaves that require grad and are not parameters.
        pub inputs_requiring_grad: Vec<Held>,
    }

    /// The nodes of one type from one forward site.
    pub struct NodeGroup {
        pub node: OperatorName,
        pub site: SiteId,
        pub nodes: u64,
        /// Each storage counts once, and parameters not at all. `None` where torch cannot tell.
        pub saved_bytes: Option<u64>,
    }

    pub struct NamedTensor {
        pub kind: TensorKind,
        pub name: Name,
        pub dims: Vec<u64>,
        /// The block that it was first seen in.
        pub block: Option<BlockId>,
    }

    /// A sampled call of a model from outside any other.
    pub struct Call {
        pub position: Position,
        pub inputs: Vec<Input>,
    }

    pub struct Input {
        pub dims: Vec<u64>,
        pub dtype: Dtype,
        /// Where its storage was allocated.
        pub site: Option<SiteId>,
    }

    /// How things stand in a stretch in which every read was seen. A longer one with the same
    /// `start` may follow. A block that was freed in it has its [`crate::Event::Free`]'s `idle`.
    pub struct Reads {
        pub start: Position,
        pub end: Position,
        /// The next block's id at the start, and at the end.
        pub first_block: BlockId,
        pub next_block: BlockId,
        /// Those alive at the end, but for any that code outside the dispatcher may have read.
        pub blocks: BlockIds,
        /// For each of them, the allocations since it was last read, or since the start.
        pub idle: Vec<u64>,
    }

    /// An operator made, or asked for, many times more than its two operands of `elements` each.
    pub struct Broadcast {
        pub site: SiteId,
        pub elements: u64,
        pub operands: Vec<Operand>,
        pub result: ShapeId,
    }

    #[derive(Copy)]
    pub struct Operand {
        /// How many it has itself. It may be a view of a block with another number.
        pub dimensions: usize,
        pub block: ShapeId,
    }

    pub struct FailedRequest {
        pub position: Position,
        pub shape: ShapeId,
    }

    /// Parameters in a graph that no optimizer has, and whose gradients nothing was seen to use.
    pub struct Unoptimized {
        pub position: Position,
        /// The smallest module that has them all.
        pub path: Path,
        pub writes: Vec<SourceLine>,
        pub parameter_bytes: u64,
        /// What the nodes that lead to no other leaf have saved.
        pub saved_bytes: u64,
    }

    /// Modules that have been told to checkpoint, seen while a graph is alive.
    pub struct Checkpointing {
        pub path: Path,
        /// The lines that may have switched it off, and those that ask for it.
        pub lines: Vec<SourceLine>,
        pub is_training: bool,
        pub layers: u64,
        /// Those, and all inside them.
        pub modules: Vec<ModuleId>,
    }

    /// A whole number that the program keeps under a name such as `batch_size`.
    pub struct BatchSetting {
        /// A number for the name, which may be data. A counter has many sizes under one name.
        pub name: u32,
        pub of: BatchOf,
        pub size: u64,
    }

    /// The lines that can switch the reduction of gradients off, such as `with model.no_sync():`.
    pub struct SyncSwitches {
        pub lines: Vec<SourceLine>,
    }

    /// A notebook's cell, and the file that its frames name.
    pub struct Cell {
        pub file: File,
        pub number: u64,
    }

    /// What `set_per_process_memory_fraction` lets PyTorch reserve.
    pub struct Allowance {
        pub device: Device,
        pub bytes: u64,
    }

    /// Of one of the program's own source files, as it was recorded.
    pub struct Checksum {
        pub file: File,
        pub crc32: u32,
    }

    /// An installed package that has a frame on some stack. torch's version is the environment's.
    pub struct Library {
        pub name: Name,
        pub version: Text,
    }

    /// A change of the source that cures a finding, and was shown to leave results as they are.
    /// One with no lines says that the finding has none.
    pub struct SafeEdit {
        /// The finding's kind, as reports spell it, and its first line.
        pub kind: Text,
        pub finding_at: SourceLine,
        /// The first line that changes.
        pub at: SourceLine,
        pub before: Vec<Code>,
        pub after: Vec<Code>,
    }

    pub struct Remark {
        pub kind: RemarkKind,
        pub subject: Text,
        pub line: Option<SourceLine>,
    }

    /// At `position`, the segment at `address` lends no block to the main pool.
    pub struct Pool {
        pub position: Position,
        pub device: Device,
        pub address: u64,
        pub pool: u64,
    }
}

impl From<Ending> for End {
    fn from(ending: Ending) -> Self {
        End { ending, exception: Name::default() }
    }
}

impl Ending {
    /// Whether someone asked the program to end.
    pub fn is_by_signal(self) -> bool {
        matches!(self, Ending::Interrupted | Ending::Terminated)
    }

    /// Whether the host's memory ran out, elsewhere than in PyTorch's allocator.
    pub fn is_host_out_of_memory(self) -> bool {
        use Ending::*;
        matches!(self, HostOutOfMemory | Killed | WorkerKilled | SharedMemoryFull)
    }
}

impl Redact for Fact {
    fn redact(&mut self, censor: &mut dyn Censor) {
        match self {
            Fact::Module(record) => record.redact(censor),
            Fact::Source(record) => record.redact(censor),
            Fact::Gpu(record) => record.redact(censor),
            Fact::Driver(record) => record.redact(censor),
            Fact::Search(record) => record.redact(censor),
            Fact::Graph(record) => record.redact(censor),
            Fact::Tensor(record) => record.redact(censor),
            Fact::Optimizer(record) => record.redact(censor),
            Fact::Membership(record) => record.redact(censor),
            Fact::Mark(record) => record.redact(censor),
            Fact::End(record) => record.redact(censor),
            Fact::Call(record) => record.redact(censor),
            Fact::Reads(record) => record.redact(censor),
            Fact::Pool(record) => record.redact(censor),
            Fact::Coverage(record) => record.redact(censor),
            Fact::Broadcast(record) => record.redact(censor),
            Fact::FailedRequest(record) => record.redact(censor),
            Fact::Unoptimized(record) => record.redact(censor),
            Fact::Checkpointing(record) => record.redact(censor),
            Fact::Host(record) => record.redact(censor),
            Fact::HostSearch(record) | Fact::HostGarbage(record) => record.redact(censor),
            Fact::WorkerMemory(record) => record.redact(censor),
            Fact::Route(record) => record.redact(censor),
            Fact::OwnTotals(record) => record.redact(censor),
            Fact::Library(record) => record.redact(censor),
            Fact::BatchSetting(record) => record.redact(censor),
            Fact::SyncSwitches(record) => record.redact(censor),
            Fact::Cell(record) => record.redact(censor),
            Fact::Omitted(record) => record.redact(censor),
            Fact::AllocatorSettings(record) => record.redact(censor),
            Fact::Allowance(record) => record.redact(censor),
            Fact::Remark(record) => record.redact(censor),
            Fact::Environment(record) => record.redact(censor),
            Fact::Checksum(record) => record.redact(censor),
            Fact::Sandbox(record) => record.redact(censor),
            Fact::SafeEdit(record) => record.redact(censor),
            Fact::Generation(record) => record.redact(censor),
            Fact::Key(record) => record.redact(censor),
            Fact::Dataflow(record) => record.redact(censor),
            Fact::Feature(record) => record.redact(censor),
            Fact::ShortLoop(record) => record.redact(censor),
            Fact::Applied(record) => record.redact(censor),
            Fact::Attempt(record) => record.redact(censor),
            Fact::RanOut(record) => record.redact(censor),
            Fact::Demand(record) | Fact::PeakWithWorkspaces(record) => record.redact(censor),
            // Tables and digests have text too, which their own types know how to treat.
            Fact::Tables(_)
            | Fact::Digest(_)
            | Fact::SiteOp { .. }
            | Fact::Activities(_)
            | Fact::Resident { position: _, bytes: _ }
            | Fact::BatchSize(_)
            | Fact::Projection(_)
            | Fact::Workload { version: _, bytes: _ }
            | Fact::UnseenWeights(_) => {}
        }
    }
}
