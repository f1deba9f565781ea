//! What would fit: rescales each allocation, and replays the result through the allocator's model.

mod allocator;
mod assumptions;
mod baseline;
mod batch;
pub mod gpus;
mod lever;
mod levers;
mod plan;
mod projector;
mod question;
mod scaling;
mod simulate;

pub use lever::{Lever, Optimizer};
pub use plan::{merged, windows};
pub use projector::Projector;
pub use question::*;
