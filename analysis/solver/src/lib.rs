//! The search of `whyoom solve`. It runs nothing: it proposes a rehearsal, and is told the result.
//!
//! ```text
//! rehearsal → Seen → candidates → Solver::propose → the command rehearses → Solver::read → …
//! ```
//!
//! Rough estimates order the candidates, and only a rehearsal says that one fits.

mod attempt;
mod candidates;
mod change;
mod comparison;
mod flags;
mod hints;
mod mixing;
mod peak;
mod search;
mod seen;
mod survey;

pub use attempt::{Attempt, Proposal};
pub use candidates::without_bfloat16;
pub use change::{Change, Effect, Way};
pub use flags::{Form, ProgramOption, Setting, Value};
pub use peak::Peak;
pub use search::{Goal, MOST_REHEARSALS, Solver};
pub use seen::{Program, Progress, Seen};
pub use survey::{LossWeight, Model, Node, Survey, Update, Work};
