//! What is said about a run while it goes on.

mod changes;
mod status;
mod warning;

pub use self::{
    changes::Changes,
    status::{Status, heading, time_left},
    warning::warning,
};
