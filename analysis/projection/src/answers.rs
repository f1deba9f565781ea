//! What a projection answers, and why it may refuse to.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::Breakdown;
use whyoom_trace::{Device, Error, Phase};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Room {
    pub capacity: u64,
    /// What the context, libraries and other processes take of it.
    pub outside: u64,
    /// `outside` is what is usual for such a card, and was not measured.
    pub is_assumed: bool,
}

impl Room {
    pub fn for_pytorch(self) -> u64 {
        self.capacity.saturating_sub(self.outside)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    pub room: Option<Room>,
    pub fit: Fit,
    pub assumptions: Vec<Assumption>,
    pub curve: Vec<Point>,
}

/// The most that is allocated in one stretch of the replay.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub allocated: u64,
    pub range: [u64; 2],
    /// Which of the replayed steps it is in. `None` in the set-up.
    pub step: Option<usize>,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fit {
    /// The whole range fits.
    Yes,
    /// None of it does.
    No(Obstacle),
    /// The bottom of the range fits, and the top does not.
    TooClose,
    /// The top of the range is more than twice the bottom.
    TooWide,
    /// What was recorded is within the room, but the run died before it had shown all that it needs.
    Unfinished,
    NoCapacity,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Obstacle {
    /// The tensors alone are more than the room.
    Size,
    Fragmentation,
    /// This is what the recorded run did, and it ran out.
    RanOut,
}

impl Fit {
    /// `None` for neither yes nor no.
    pub fn as_bool(self) -> Option<bool> {
        matches!(self, Fit::Yes | Fit::No(_)).then_some(self == Fit::Yes)
    }
}

/// What a projection takes for granted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Assumption {
    WorkloadIsCut,
    DiedEarly,
    StateAdded,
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
    AllocatorNotModelled,
    NoShapes,
    SettingIgnored(String),
    Context(u64),
    OutsideMeasured(u64),
    OutsideUnmeasured,
    TestBatchStays,
    /// This much was there before the recording, or has no known role.
    UnknownMemory(u64),
    /// What a remedy says of its own estimate.
    OfRemedy(String),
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
    /// The file has no shapes, and none of its sizes is seen to follow the batch.
    NothingScales,
    /// A remedy's own reason.
    OfRemedy(String),
    Trace(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Refusal::Trace(error)
    }
}
