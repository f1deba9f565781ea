//! What would fit: rescales each allocation, and replays the result through the allocator's model.

mod allocator;
mod assumptions;
mod baseline;
mod batch;
mod effects;
mod lever;
mod levers;
mod maker;
mod model;
mod plan;
mod projector;
mod proposal;
mod question;
mod scaling;
pub mod search;
mod simulate;
mod stored;
mod unfinished;

pub use baseline::pack;
pub use effects::has_bfloat16;
pub use lever::{Lever, Optimizer, Weights};
pub use levers::CHUNKS;
pub use plan::{merged, windows};
pub use projector::Projector;
pub use proposal::{Proposal, trains_all_weights};
pub use question::*;
pub use whyoom_gpus as gpus;
