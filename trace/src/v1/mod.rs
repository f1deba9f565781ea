//! Format version 1, upgraded as it is read. Its spans need nothing: they only lack later additions.

mod digest;
mod facts;
mod paths;
mod run;

pub(crate) use facts::Fact;
