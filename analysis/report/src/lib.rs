//! whyoom's sentences about a run, its JSON, and the forms in which a trace is shared.
//!
//! Nothing here touches a file, a clock or the DOM, so the terminal and the page run the same code.

mod answers;
pub mod diff;
mod document;
mod edit;
mod ending;
pub mod explain;
mod finding;
mod first_screen;
mod happened;
pub mod inspect;
mod json;
mod layout;
pub mod live;
mod memory;
pub mod modules;
mod names;
mod now;
pub mod plan;
mod ranks;
pub mod recorded;
pub mod rehearsal;
mod render;
mod report;
pub mod sandbox;
mod serving;
pub mod share;
pub mod solution;
pub mod views;
pub mod whatif;
mod wording;
pub mod words;

pub use document::{Document, Format, Part};
pub use edit::{Edit, EditKind};
pub use finding::Finding;
pub use first_screen::TraceFile;
pub use memory::{Portion, dead_table, needed_peak, portions};
pub use now::table as kept_table;
pub use render::{Job, find_plan, render, side_by_side};
pub use report::{Report, Verdict};
