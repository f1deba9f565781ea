//! What would fit: rescales each allocation, and replays the result through the allocator's model.

mod allocator;
mod assumptions;
mod baseline;
mod batch;
mod lever;
mod levers;
mod plan;
mod projector;
mod question;
mod scaling;
pub mod search;
mod simulate;

pub use lever::{Lever, Optimizer};
pub use plan::{merged, windows};
pub use projector::Projector;
pub use question::*;
pub use whyoom_gpus as gpus;
