//! Memory by module: the program's models as a tree, with repeated layers folded.

mod naming;
mod tally;
mod tree;

pub use self::{
    naming::{Modules, Turn},
    tally::{ModuleUse, Part, Tally},
    tree::{Module, Node, NodeId, Tree},
};
