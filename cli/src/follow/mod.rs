//! Following traces while they are written: `whyoom watch`, `whyoom view --follow`, and the early
//! warning of `whyoom run`. Each only reads the files, so the job does nothing for them.

mod chart;
mod panels;
mod screen;
pub mod server;
mod source;
pub mod warning;
pub mod watch;
