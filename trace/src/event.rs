//! What happened, in order.

use serde::{Deserialize, Serialize};

use crate::{BlockId, Device, Position, ShapeId, SiteId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// `nodes` is the number of autograd nodes that the thread made since its last allocation.
    Alloc {
        block: Block,
        nodes: u32,
    },
    /// `idle` is the number of allocations since its last read, or 0 if reads were not watched.
    Free {
        block: BlockId,
        idle: u64,
    },
    Note(Note),
}

/// An event other than a free, with only its place in the program.
#[derive(Clone, Copy)]
pub enum Occurrence<'a> {
    Alloc(SiteId),
    Note(&'a Note),
}

/// The moment before an event, by both of a trace's clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub position: Position,
    pub next_block: BlockId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub id: BlockId,
    pub site: SiteId,
    pub shape: ShapeId,
    /// What the allocator counts as allocated: the requested bytes and its padding.
    pub size: u64,
    /// 0 on the CPU, where addresses explain nothing and would cost the most to store.
    pub address: u64,
}

/// Memory that the caching allocator has from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub device: Device,
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    /// Pages mapped into an expandable segment.
    pub expandable: bool,
}

/// The rarer events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    Reserve(Segment),
    Release {
        segment: Segment,
        site: SiteId,
    },
    /// A request of 0 bytes is a CUDA library's own, whose size is not known.
    OutOfMemory {
        site: SiteId,
        requested: u64,
        device_free: Option<u64>,
    },
    BackwardStart {
        site: SiteId,
        nodes: u32,
        options: BackwardOptions,
    },
    /// `ages` are those of the newest and the oldest node run, in nodes made since, at the start.
    BackwardEnd {
        nodes_run: u32,
        ages: Option<(u64, u64)>,
    },
    OptimizerStart {
        site: SiteId,
    },
    OptimizerEnd,
    /// Only collections that free a block are noted.
    CollectionStart {
        generation: u8,
    },
    CollectionEnd,
    /// A DataLoader is asked for a batch.
    Fetch {
        site: SiteId,
    },
    /// The next allocation is the first of a new call of a model, from outside any other.
    ModelCall,
    /// The program says that a step starts, as with a profiler's `step()`.
    Step,
    /// Room for later releases. A reader ignores the kinds that it does not know.
    Extension {
        kind: u32,
        values: [u64; 3],
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackwardOptions {
    pub retain_graph: bool,
    pub create_graph: bool,
    /// True for `backward()`, which fills `.grad`; false for `torch.autograd.grad()`.
    pub accumulates: bool,
}

/// A freed block that another stream may still be using, after `record_stream`. Its address
/// cannot be given out again until a second such note says that it `is_done`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Awaiting {
    pub device: Device,
    pub address: u64,
    pub size: u64,
    pub is_done: bool,
}

impl Awaiting {
    /// The kinds of [`Note::Extension`]: not done, and done.
    const KINDS: [u32; 2] = [1, 2];

    pub fn note(ordinal: u8, address: u64, size: u64, is_done: bool) -> Note {
        let kind = Self::KINDS[usize::from(is_done)];
        Note::Extension { kind, values: [ordinal.into(), address, size] }
    }
}

impl Note {
    pub fn awaiting(&self) -> Option<Awaiting> {
        let &Note::Extension { kind, values: [ordinal, address, size] } = self else { return None };
        let is_done = Awaiting::KINDS.iter().position(|&known| known == kind)? == 1;
        let (device, size) = (Device::Cuda(ordinal as u8), size.min(crate::limits::SIZE));
        Some(Awaiting { device, address, size, is_done })
    }

    pub fn site(&self) -> Option<SiteId> {
        match *self {
            Note::Release { site, .. }
            | Note::OutOfMemory { site, .. }
            | Note::BackwardStart { site, .. }
            | Note::Fetch { site }
            | Note::OptimizerStart { site } => Some(site),
            _ => None,
        }
    }
}

/// Everything alive at the start of a span, so that the span decodes without those before it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub position: Position,
    pub next_block: BlockId,
    pub blocks: Vec<Block>,
    pub segments: Vec<Segment>,
}

/// The time at a position, in milliseconds since the recording began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tick {
    pub position: Position,
    pub millis: u64,
}

crate::textless!(Tick);
