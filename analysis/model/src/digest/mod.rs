//! The digest: a run reduced to the facts that findings are made from.
//!
//! Each file here has one topic: its types, and the code that finds them. A type that an earlier
//! stage finds is defined in that stage and exported again here, so that a reader of digests needs
//! only this module.
//!
//! A thinned trace stores the digest as JSON, so the field names of all these types are part of the
//! file format: add fields freely, and rename none.

mod all_at_once;
mod attention;
mod autograd;
mod broadcast;
mod checkpointing;
mod device;
mod driver;
mod fallback;
mod habits;
mod host;
mod host_growth;
mod idle_models;
mod kept;
mod kv_cache;
mod oom;
mod partly_read;
mod program;
mod run;
mod sharding;
mod unoptimized;
mod unused_graph;
mod unusual;
mod waste;
mod widened;
mod worst;

pub use whyoom_trace::Mark;

pub(crate) use self::run::find;
pub use self::{
    all_at_once::AllAtOnce,
    attention::{Attention, AttentionSource},
    autograd::{Autograd, BackwardCall, GraphPart, GraphSample},
    broadcast::Broadcast,
    checkpointing::Checkpointing,
    device::DeviceDigest,
    driver::Reading,
    fallback::{AMPERE, Fallback},
    habits::{EmptyCache, Float64},
    host::Host,
    host_growth::{Climb, HostGrowth},
    idle_models::{IdleModel, Idleness},
    kept::{Kept, KeptAs},
    kv_cache::Cache,
    oom::{CacheMiss, Oom, ToCome},
    partly_read::PartlyRead,
    program::Program,
    run::Digest,
    sharding::FsdpGradients,
    unoptimized::Unoptimized,
    unused_graph::UnusedGraph,
    unusual::{SiteChange, Unusual, Usual},
    waste::Waste,
    widened::{Widened, WidenedKind},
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
    modules::ModuleUse,
    needed::{Dead, Needed},
    numbers::{ratio, thin_evenly},
    roles::GrowingSite,
    sites::Place,
    stages::Excerpts,
    steps::{FirstStep, StepKind},
    timeline::{Column, Timeline},
};
