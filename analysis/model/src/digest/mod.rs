//! The digest: a run reduced to the facts that findings are made from.
//!
//! Each file here has one topic: its types, and the code that finds them. A type that an earlier
//! stage finds is defined in that stage and exported again here, so that a reader of digests needs
//! only this module.
//!
//! A thinned trace stores the digest as JSON, so the field names of all these types are part of the
//! file format: add fields freely, and rename none.

mod attention;
mod autograd;
mod broadcast;
mod checkpointing;
mod device;
mod driver;
mod habits;
mod host;
mod kept;
mod kv_cache;
mod oom;
mod partly_read;
mod program;
mod run;
mod unoptimized;
mod unused_graph;
mod unusual;
mod waste;
mod worst;

pub use whyoom_trace::Mark;

pub(crate) use self::run::find;
pub use self::{
    attention::{Attention, AttentionSource},
    autograd::{Autograd, BackwardCall, GraphPart, GraphSample},
    broadcast::Broadcast,
    checkpointing::Checkpointing,
    device::DeviceDigest,
    driver::Reading,
    habits::{EmptyCache, Float64},
    host::{Climb, Host, HostGrowth},
    kept::{Kept, KeptAs},
    kv_cache::Cache,
    oom::{CacheMiss, Oom, ToCome},
    partly_read::PartlyRead,
    program::Program,
    run::Digest,
    unoptimized::Unoptimized,
    unused_graph::UnusedGraph,
    unusual::{SiteChange, Unusual, Usual},
    waste::Waste,
};
pub use crate::{
    axes::Axes,
    breakdown::{Breakdown, Role},
    catalog::Frame,
    evidence::Evidence,
    group::Group,
    growth::{Growth, LeakScale, Usage},
    holders::Holder,
    lifetimes::{Step, merge_steps},
    live_set::{Moment, ParameterKinds},
    needed::{Dead, Needed},
    numbers::{ratio, thin_evenly},
    roles::GrowingSite,
    sites::Place,
    stages::Excerpts,
    steps::{FirstStep, StepKind},
    timeline::{Column, Timeline},
};
