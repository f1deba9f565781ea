//! The `.whyoom` file format, and importers of other tools' formats.
//!
//! A [`Journal`] collects a run, a [`Writer`] turns it into bytes, and [`open`] reads those bytes,
//! or a PyTorch snapshot, profile or forum post, as a [`Trace`]. `docs/trace-format.md` has the
//! layout. Nothing here touches a file, a clock or Python.
//!
//! ```
//! use whyoom_trace::*;
//!
//! let mut journal = Journal::default();
//! let shape = journal.shape(Shape { requested: 400, ..Shape::default() });
//! journal.alloc(Device::Cpu, 0x1000, NewBlock { site: SiteId::NONE, shape, size: 400, nodes: 0 });
//! journal.free(Device::Cpu, 0x1000);
//! let trace = journal.finish(Writer::deflate(6), Ending::Finished)?;
//!
//! assert_eq!(open(trace.to_bytes())?.end(), 2);
//! # Ok::<(), Error>(())
//! ```

mod bytes;
pub mod capsule;
mod columns;
mod container;
mod coverage;
mod dataflow;
mod device;
mod environment;
mod error;
mod event;
mod fact;
mod free_text;
mod growing;
mod holder;
mod host;
mod ids;
pub mod import;
mod index;
mod interner;
mod journal;
mod keys;
pub mod limits;
mod open_enum;
pub mod page;
mod private;
mod ration;
mod read_facts;
mod reader;
mod redact;
mod rehearsal;
mod relocate;
mod route;
mod sandbox;
mod scrub;
mod segments;
mod solving;
mod span;
mod tables;
mod tape;
pub mod text;
mod unpack;
mod v1;
mod varints;
mod writer;

pub use bytes::Bytes;
pub use container::{MAGIC, VERSION};
pub use coverage::{BlockCoverage, Coverage, SiteCoverage};
pub use dataflow::{Dataflow, OperatorCall, View};
pub use device::Device;
pub use environment::*;
pub use error::{Error, Result};
pub use event::*;
pub use fact::*;
pub use free_text::without_free_text;
pub use growing::{Growing, Reading};
pub use holder::*;
pub use host::*;
pub use ids::*;
pub use import::open;
pub use interner::INTERNED;
pub use journal::{Journal, NewBlock};
pub use private::*;
pub use reader::Trace;
pub use redact::{Redaction, Redactor};
pub use rehearsal::*;
pub use route::*;
pub use sandbox::*;
pub use segments::Segments;
pub use solving::*;
pub use span::Span;
pub use tables::*;
pub use tape::{Edit, Tape};
pub use writer::{Batch, Writer};
