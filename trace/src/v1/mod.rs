//! Format version 1, whose facts are upgraded as they are read. Its spans of events need no
//! upgrade, since version 2 only added to them.

mod digest;
mod facts;
mod paths;
mod run;

pub(crate) use facts::Fact;
