//! What the page's views say about a run, with one file for each view. The page only lays it out.

pub mod allocator;
pub mod autograd;
pub mod leaks;
pub mod moment;
pub mod timeline;
pub mod verdict;
