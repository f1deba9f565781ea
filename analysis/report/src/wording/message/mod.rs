//! The words for a pasted error.

pub mod causes;
pub mod memory;
pub mod next;
mod programs;
pub mod remedies;
