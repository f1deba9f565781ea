//! Makes a trace safe and small enough to hand to a stranger.

mod forms;
mod shareable;

pub use self::{
    forms::{Post, Shared, html, link, trace},
    shareable::Shareable,
};
