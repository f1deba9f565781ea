//! What a trace means: its steps, and each block's lifetime, role and holder.
//!
//! Each stage takes the values of the earlier ones and returns its own, which nothing changes
//! afterwards. [`run::Run`] ends with a [`digest::Digest`], which is all that rules may read.
//! `docs/architecture.md` has a picture and a glossary.
//!
//! ```
//! use whyoom_model::{builder::Program, digest::Role};
//!
//! let run = Program::training(1 << 20).steps(6, |program, _| program.train(3 << 20)).finish();
//! assert_eq!(run.digest.training_steps, 6);
//! assert_eq!(run.digest.devices[0].peak.breakdown[Role::Activations], 3 << 20);
//! ```

pub mod axes;
mod batch_size;
mod breakdown;
pub mod builder;
pub mod catalog;
pub mod digest;
mod earlier;
mod evidence;
pub mod follow;
mod group;
pub mod growth;
pub mod holders;
pub mod idle;
pub mod ledger;
pub mod lifetimes;
pub mod live_set;
pub mod modules;
mod needed;
mod numbers;
pub mod outline;
mod owners;
mod passes;
pub mod roles;
pub mod run;
mod series;
pub mod sites;
pub mod sketch;
pub mod stages;
pub mod steps;
pub mod stored;
pub mod timeline;
