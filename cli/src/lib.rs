//! The `whyoom` command, and the parts of it that the Python API calls.

mod answers;
mod arguments;
mod command;
mod files;
mod fit;
mod fix;
mod host;
mod levers;
mod pages;
mod program;
mod rehearse;
mod run;
mod terminal;

pub use answers::report_as;
pub use arguments::capacity;
pub use command::main;
pub use host::{Host, Launch, Launched, Rehearsal, Waiting};
pub use pages::page_of;
pub use run::report_run;
