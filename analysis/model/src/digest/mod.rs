//! The digest: a run reduced to the facts that findings are made from.
//!
//! A thinned trace stores it as JSON, so its field names are part of the file format: add fields
//! freely, and rename none.

mod device;
mod growth;
mod host;
mod places;
mod roles;
mod run;
mod steps;
mod timeline;
mod waste;

pub use self::{
    device::*, growth::*, host::*, places::*, roles::*, run::*, steps::*, timeline::*, waste::*,
};
