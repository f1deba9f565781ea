//! Makes a trace safe and small enough to hand to a stranger.

mod forms;
mod shareable;

pub use self::{
    forms::{Post, capsule, html},
    shareable::Shareable,
};
