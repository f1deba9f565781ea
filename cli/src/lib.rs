//! The `whyoom` command, and the parts of it that the Python API calls.

mod answers;
mod arguments;
mod choices;
mod command;
mod demand;
mod edits;
mod estimate;
mod files;
mod fit;
mod fix;
mod follow;
mod host;
mod launch;
mod now;
mod pages;
mod program;
mod recorded_command;
mod rehearse;
mod rounds;
mod run;
mod run_report;
mod solve;
mod terminal;
mod trial;

pub use answers::report_as;
pub use arguments::capacity;
pub use command::main;
pub use host::Host;
pub use launch::{Recording, Request, rank, report_at_exit, trace_names};
pub use pages::page_of;
pub use run_report::{RunReport, ending_by_signal, note_exit_status};
