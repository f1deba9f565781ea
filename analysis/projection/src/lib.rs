//! What would fit: turns a run into a workload, rescales it, and replays it through the allocator's model.
//!
//! A [`Baseline`] has the recorded [`Workload`]. Remedies make other workloads of it, and a
//! [`Scenario`] judges any of them in some [`Room`].

mod allocator;
mod answers;
mod assumptions;
mod baseline;
mod blocks;
mod calls;
mod corrections;
mod inferred_calls;
mod model;
mod replay;
mod sample_loops;
mod scaling;
mod scenario;
pub mod search;
mod shapes;
mod steps;
mod stored;
mod traits;
mod unfinished;
mod workload;

pub use allocator::Settings;
pub use answers::*;
pub use baseline::{Baseline, pack};
pub use blocks::{merged, windows};
pub use scaling::{Bound, Scaling};
pub use scenario::{LARGEST_BATCH, Scenario};
pub use traits::{PLACE, Trait, Traits};
pub use whyoom_gpus as gpus;
pub use workload::{
    Block, BlockId, Call, CallId, Draft, Input, NEVER, Origin, TICK, Time, Workload, product,
};
