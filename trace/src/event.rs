//! A trace's events: allocations, frees and rarer notes, in the order in which they happened.

use serde::{Deserialize, Serialize};

use crate::{BlockId, Device, Position, ShapeId, SiteId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// `nodes` is the number of autograd nodes that the thread made since its last allocation.
    Alloc {
        block: Block,
        nodes: u32,
    },
    /// `idle` is the number of allocations since the block was last read, or 0 if reads were not
    /// watched.
    Free {
        block: BlockId,
        idle: u64,
    },
    Note(Note),
}

/// An allocation or a note, with only what shows where the program was. These decode faster than
/// whole events.
#[derive(Clone, Copy)]
pub enum Occurrence<'a> {
    Alloc(SiteId),
    Note(&'a Note),
}

/// The moment before an event, counted both in events and in allocations.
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
    /// 0 on the CPU. Addresses explain nothing there, and would be the largest part of the file.
    pub address: u64,
}

/// Memory that the caching allocator has from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub device: Device,
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    /// It is a range of pages that were mapped into an expandable segment.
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
    /// `ages` belong to the newest and the oldest node that the call ran. A node's age is the
    /// number of nodes made after it, by the start of the call.
    BackwardEnd {
        nodes_run: u32,
        ages: Option<(u64, u64)>,
    },
    OptimizerStart {
        site: SiteId,
    },
    OptimizerEnd,
    /// A run of Python's garbage collector. Only those that free a block are noted.
    CollectionStart {
        generation: u8,
    },
    CollectionEnd,
    /// A DataLoader is asked for a batch.
    Fetch {
        site: SiteId,
    },
    /// The next allocation is the first in a new call of a model. Calls of modules inside it are
    /// not noted.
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

/// A block that was freed while another stream may still be using it, as after `record_stream`. Its
/// address cannot be reused until a second such note says that the stream `is_done`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Awaiting {
    pub device: Device,
    pub address: u64,
    pub size: u64,
    pub is_done: bool,
}

impl Awaiting {
    /// The `kind` of the [`Note::Extension`] that stores it: the first while it waits, and the
    /// second once it is done.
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
