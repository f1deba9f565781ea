//! What the page's views say about a run, with one file for each view. The page only lays it out.

pub mod allocator;
pub mod autograd;
pub mod leaks;
pub mod modules;
pub mod moment;
pub mod timeline;
pub mod to_do;
pub mod verdict;
pub mod whatif;
