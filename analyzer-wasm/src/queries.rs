//! What the page can ask, each with the type of its answer.

use std::ops::Range;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use whyoom_model::{
    digest::{Digest, Frame, Timeline},
    timeline::Grouping,
};
use whyoom_projection::Projection;
use whyoom_remedies::{Advice, Grid, Plan, Question};
use whyoom_report::{
    Document, Job, Report,
    explain::Explanation,
    inspect::{Allocation, Inspection},
    share::Shared,
    views::{modules::ModuleTree, to_do::ToDo, whatif::Basis},
};
use whyoom_trace::{Position, Redaction, SiteId};

pub trait Query: Into<Request> + Clone + PartialEq + Send + Sync + 'static {
    type Answer: Serialize + DeserializeOwned + Send + Sync + 'static;
}

macro_rules! queries {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $kind:ty),* } -> $answer:ty = $method:ident;)*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, PartialEq, Serialize, Deserialize)]
            pub struct $name { $(pub $field: $kind),* }

            impl Query for $name {
                type Answer = $answer;
            }

            impl From<$name> for Request {
                fn from(query: $name) -> Self {
                    Request::$name(query)
                }
            }
        )*

        #[derive(Serialize, Deserialize)]
        pub enum Request { $($name($name)),* }

        /// Whatever answers the queries, with one method for each.
        pub(crate) trait Answerer {
            $(fn $method(&mut self, query: $name, progress: &mut dyn FnMut(f64)) -> Result<$answer, String>;)*
        }

        impl Request {
            /// The reply is a postcard `Result<Answer, String>`.
            pub(crate) fn answer(self, answerer: &mut impl Answerer, progress: &mut dyn FnMut(f64)) -> Vec<u8> {
                let reply = match self {
                    $(Request::$name(query) => postcard::to_stdvec(&answerer.$method(query, progress)),)*
                };
                reply.expect("plain data always serializes")
            }
        }
    };
}

queries! {
    /// Takes the message's file apart, and keeps its traces for [`Analyze`]. With `is_first`, it
    /// forgets any that it had kept before.
    Unpack { name: String, origin: Origin, is_first: bool } -> Unpacked = unpack;
    /// Analyses the unpacked traces, which are to join the runs, or with `replace`, to take their place.
    Analyze { replace: bool } -> Opened = analyze;
    /// Only this changes the runs. The page sends it as it shows them, so that the two always agree.
    Adopt { replace: bool } -> () = adopt;
    /// Takes the next bytes of a trace that is being written. `source` tells the traces apart.
    Follow { source: usize, name: String, is_written: bool } -> Followed = follow;
    SideBySide {} -> Job = side_by_side;
    /// `end` is that of the run, so that the query changes as the run grows. A higher `round` asks
    /// again, for a drawing that was not done.
    Draw { at: Selection, range: Range<Position>, stacking: Stacking, columns: usize, end: Position, round: u64 } -> Drawing = draw;
    /// `module` is a row's key in the [`ModuleTree`].
    Inspect { at: Selection, position: Position, module: Option<String> } -> Inspection = inspect;
    Modules { at: Selection, position: Position } -> ModuleTree = modules;
    Stack { run: usize, site: SiteId } -> Vec<Frame> = stack;
    Project { ask: WhatIf } -> (Projection, Basis) = project;
    /// It also gives common cards, each with its room.
    Advise { ask: WhatIf } -> (Advice, Vec<(String, u64)>) = advise;
    /// For the question's card alone. `None` if the run needs no change there.
    FindPlan { ask: WhatIf } -> Option<Plan> = plan;
    Map { ask: WhatIf } -> Option<Grid> = map;
    /// Each side is a run, and a step of it or else its peak.
    Compare { sides: [(usize, Option<u64>); 2] } -> Document = compare;
    Export { form: Form, redaction: Redaction, max_size: Option<u64> } -> Exported = export;
}

/// Indexes of a run, and of a device in its digest.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selection {
    pub run: usize,
    pub device: usize,
}

/// Where some bytes came from.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// A file of that name, which a command could be given.
    File,
    Pasted,
    Other,
}

#[derive(Serialize, Deserialize)]
pub enum Unpacked {
    /// A long trace comes with a first look.
    Traces(Option<Box<FirstLook>>),
    Message(Box<Explanation>),
}

/// What a few stretches of a long trace show.
#[derive(Serialize, Deserialize)]
pub struct FirstLook {
    pub name: String,
    pub digest: Digest,
    pub report: Report,
    pub drawing: Drawing,
    /// The share of the events that was read.
    pub share: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Opened {
    /// The new ones.
    pub runs: Vec<Loaded>,
    pub job: Job,
    /// A sentence for each trace that did not open.
    pub problems: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Followed {
    /// The offset in the file from which to send its bytes next.
    pub wanted_from: u64,
    /// If the run has changed: its index among the loaded ones, and its new state.
    pub run: Option<(usize, Loaded)>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Loaded {
    pub digest: Digest,
    pub report: Report,
    pub to_do: Option<ToDo>,
}

/// What a timeline's series are.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Stacking {
    #[default]
    Role,
    /// The modules inside the one with this key, or else all.
    Module(Option<String>),
    Line,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Drawing {
    /// With a name for every series.
    pub timeline: Timeline,
    /// For a thinned trace, it may not be the one asked for.
    pub grouping: Grouping,
    /// Positions and numbers of the steps that start in range.
    pub steps: Vec<(Position, u64)>,
    /// Only when the range is short enough to list them.
    pub allocations: Vec<Allocation>,
    /// Part of it is only an outline. Asking again makes more of it exact.
    pub is_rough: bool,
    /// Why this is less than was asked for.
    pub note: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct WhatIf {
    pub at: Selection,
    pub recorded_batch_size: Option<u64>,
    pub question: Question,
}

/// The first two hold all the runs, as the command's do. The others hold the run with that index.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Form {
    /// With this page's address, if it is hosted.
    Markdown(Option<String>),
    /// With the viewer's own source.
    Html(String),
    Trace(usize),
    Link(usize),
}

#[derive(Serialize, Deserialize)]
pub struct Exported {
    pub shared: Shared,
    /// Every text in it.
    pub texts: Vec<String>,
}
