//! The second pass over a trace: totals, steps, and what becomes of each site's blocks.

pub mod climb;
mod stepper;
pub mod steps;
mod surveyor;

use whyoom_trace::{
    BackwardOptions, Block, BlockId, Device, Phase, Position, ShapeId, SiteId, Tick,
};

use self::{
    climb::{Climbs, Level},
    steps::{Peak, Steps},
};
use crate::ledger::Totals;

/// What every allocation and free of a site touches.
#[derive(Clone, Default)]
pub struct SiteUse {
    pub live: Level,
    pub most_live_bytes: u64,
    pub allocations: u64,
    /// The size and the shape of its largest block.
    pub largest: (u64, ShapeId),
    pub frees: u64,
    pub frees_in_backward: u64,
    pub collected_bytes: u64,
    pub nodes_made: u64,
    pub nodes_used: u64,
    in_this_step: u64,
    touched: bool,
    /// Its index in [`Survey::devices`].
    device: usize,
    phase: Phase,
    /// Whether it has allocated after its step's first model call or autograd node.
    pub after_inputs: bool,
    is_in_module: bool,
    /// False for a factory such as `randn`: nodes that it finds new were made by something before it.
    can_make_nodes: bool,
}

/// What is worked out once a step.
#[derive(Clone, Default)]
pub struct SiteHistory {
    pub climbs: Climbs,
    pub most_per_step: u64,
    pub first_step: Option<u64>,
    pub concatenates: bool,
    /// The shapes of blocks that outlived their backward call or optimizer step.
    pub kept: Vec<ShapeId>,
    pub backwards: u64,
    pub backward_options: BackwardOptions,
    /// Steps in which `empty_cache()` gave memory back from here.
    pub releasing_steps: u64,
    last_releasing_step: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Failure {
    pub position: Position,
    pub site: SiteId,
    pub allocated: u64,
    pub requested: u64,
    pub device_free: Option<u64>,
}

#[derive(Clone, Default)]
pub struct DeviceSurvey {
    pub device: Device,
    pub events: u64,
    pub peak: Peak,
    pub peak_requested: u64,
    pub peak_reserved: u64,
    pub end: Totals,
    /// The peak there would be if each step freed what its forward pass made.
    pub peak_without_carried: u64,
    pub steps: Steps,
    pub failure_count: u64,
    /// The earliest, then the last.
    pub failures: Vec<Failure>,
    /// The bytes allocated as float64 in steps, and as any dtype.
    pub float64_bytes: (f64, f64),
    pub largest_float64: Option<Block>,
    step_peak: Peak,
    step_reserved: u64,
    step_start_bytes: u64,
    /// Live bytes from forward passes: this step's, and earlier steps'.
    young: u64,
    carried: u64,
}

#[derive(Clone, Copy)]
pub struct StepStart {
    pub position: Position,
    pub block: BlockId,
    pub index: u64,
}

#[derive(Default)]
pub struct Survey {
    pub sites: Vec<SiteUse>,
    pub histories: Vec<SiteHistory>,
    pub devices: Vec<DeviceSurvey>,
    /// Every step's start, or on a very long run, evenly spread ones.
    pub starts: Vec<StepStart>,
    pub step_count: u64,
    pub training_steps: u64,
    pub epochs: u64,
    pub last_epoch_start: u64,
    pub optimizer_steps: u64,
    pub backwards: u64,
    /// Where the last step or backward call began.
    pub last_work: Position,
    pub nodes_made: u64,
    pub most_nodes_run: u64,
    pub collection_count: u64,
    pub collections: Vec<Position>,
    pub ticks: Vec<Tick>,
}

impl Survey {
    pub fn device(&self, device: Device) -> Option<&DeviceSurvey> {
        self.devices.iter().find(|one| one.device == device)
    }

    /// The step in progress once `position` events have happened.
    pub fn step_at(&self, position: Position) -> Option<StepStart> {
        self.starts[..self.starts.partition_point(|start| start.position < position)]
            .last()
            .copied()
    }

    /// The first block of the first step. Older ones are the program's set-up.
    pub fn first_step_block(&self) -> BlockId {
        self.starts.first().map_or(BlockId(u64::MAX), |start| start.block)
    }
}
