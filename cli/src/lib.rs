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
pub mod rank;
mod recorded_command;
mod rehearse;
mod rounds;
mod run;
mod run_report;
mod solve;
mod terminal;
pub mod trace_names;
mod trial;

pub use answers::report_as;
pub use arguments::capacity;
pub use command::main;
pub use host::Host;
pub use launch::{Recording, Request, report_at_exit};
pub use pages::page_of;
pub use run_report::{RunReport, ending_by_signal, note_exit_status};
