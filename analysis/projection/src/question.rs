//! What can be asked of a projection, and its answers.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::Breakdown;
use whyoom_trace::{Device, Error, Phase};

use crate::lever::Lever;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// The recorded one, if `None`.
    pub batch_size: Option<u64>,
    pub capacity: Option<u64>,
    /// One of [`crate::gpus::GPUS`].
    pub gpu: Option<String>,
    pub levers: Vec<Lever>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Projection {
    pub device: Device,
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
    /// Why not, if the peak is under the capacity.
    pub obstacle: Option<Obstacle>,
    pub assumptions: Vec<Assumption>,
    /// Allocated bytes through the replayed steps: low, best and high.
    pub curve: Vec<[u64; 3]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Obstacle {
    Outside,
    Fragmentation,
    /// It gets through, with next to nothing to spare.
    TooTight,
    /// This is what the recorded run did, and it ran out.
    RanOut,
}

/// The slower answers, which do not depend on the batch size asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    pub largest_batch_size: Option<u64>,
    /// There is no largest, since every size fits.
    pub is_unbounded: bool,
    /// A batch that fits, and the steps over which to accumulate it to keep the recorded batch.
    pub accumulation: Option<(u64, u64)>,
    /// Peaks at other batch sizes, for a chart.
    pub peaks: Vec<(u64, u64)>,
    /// For inference over sequences.
    pub contexts: Option<Contexts>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contexts {
    pub tokens: Vec<u64>,
    /// A batch size, and a cell for each length.
    pub rows: Vec<(u64, Vec<Cell>)>,
}

/// A peak, and whether it fits.
pub type Cell = (u64, Option<bool>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saving {
    pub lever: Lever,
    pub peak_allocated: u64,
    /// Of allocated memory, or for an allocator setting, of reserved.
    pub saves: u64,
}

/// What a projection takes for granted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Assumption {
    PlanIsCut,
    DiedEarly,
    RecordedBatch(Option<u64>),
    ComparedWith(Vec<u64>),
    /// Some dimensions may be the batch or not. A run at this batch size would tell.
    AmbiguousUntil(u64),
    InputsVary,
    /// `per_sample` if a DataLoader makes as many samples at any batch size.
    Growth {
        per_sample: bool,
        lasts: bool,
        full_at_step: Option<u64>,
    },
    WorkspacesScale,
    TrialsLeftOut,
    PoolsShare,
    Allowance,
    RecordedOnHost,
    NoShapes,
    SettingIgnored(String),
    Context(u64),
    OutsideMeasured(u64),
    OutsideUnmeasured,
    Estimated(Lever),
    ChangedNothing(Lever),
    StateAdded,
    LengthIsAWidth,
    TestBatchStays,
    /// This much was there before the recording, or has no known role.
    UnknownMemory(u64),
}

/// Why a question has no answer.
#[derive(Debug)]
pub enum Refusal {
    NoAllocations,
    UnknownDevice {
        wanted: Device,
        known: Vec<Device>,
    },
    Thinned,
    UnknownBatch,
    BatchTooLarge,
    UnknownModule {
        name: String,
        known: Vec<String>,
    },
    Lacks {
        lever: Lever,
        need: Need,
    },
    BadSetting(String),
    /// The file has no shapes, and none of its sizes is seen to follow the batch.
    NothingScales,
    Trace(Error),
}

/// What a lever needs of a trace.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    Shapes,
    Names,
    Training,
    Weights,
    FrozenWeights,
    Length,
    Sequence,
    Image,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Refusal::Trace(error)
    }
}
