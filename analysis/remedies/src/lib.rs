//! What a program can change to need less memory.
//!
//! Each [`Remedy`] is one file in `each/`. Findings, the [`Plan`], What if, the command's flags and
//! the manual's table all draw on [`REMEDIES`], so they cannot disagree.

mod advisor;
mod choice;
pub mod each;
mod facts;
mod grid;
mod lengths;
mod plan;
mod precision;
mod remedy;
mod run_time;
mod state;

pub use advisor::{Advice, Advisor, Change, Offer, Question};
pub use choice::{Choice, suggestions};
pub use each::REMEDIES;
pub use facts::{Condition, Facts};
pub use grid::Grid;
pub use plan::{Plan, Target};
pub use remedy::{Remedy, Results};
pub use run_time::With;
