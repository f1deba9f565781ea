//! Finds what is wrong with a run.
//!
//! Each rule reads only a digest, and knows of no other rule. The accounting pass then merges
//! findings that share a cause, and reports what still does not fit.
//!
//! ```
//! use whyoom_model::builder::Program;
//! use whyoom_rules::{Kind, find};
//!
//! let run = Program::training(1 << 20).steps(6, |program, _| program.train(3 << 20)).finish();
//! assert!(find(&run.digest, None).is_empty());
//! assert_eq!(find(&run.digest, Some(2 << 20))[0].kind(), Kind::DoesNotFit);
//! ```

mod accounting;
mod case;
mod cause;
mod finding;
mod kinds;
pub mod message;
mod shortfall;
#[cfg(test)]
mod testing;

pub use accounting::find;
pub use case::Case;
pub use cause::*;
pub use finding::{Finding, Forecast, Severity};
