//! What the page can ask, each with the type of its answer.

use std::ops::Range;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use whyoom_model::{
    digest::{Digest, Frame, Timeline},
    timeline::Grouping,
};
use whyoom_projection::Projection;
use whyoom_remedies::{Advice, Question};
use whyoom_report::{
    Document, Report,
    explain::Explanation,
    inspect::{Allocation, Inspection},
    share::Shared,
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
    /// Adds the traces in the message's file, or explains it if it is an error message.
    Open { name: String, replace: bool } -> Opened = open;
    /// Takes the next bytes of a trace that is being written. `source` tells the traces apart.
    Follow { source: usize, name: String, is_written: bool } -> Followed = follow;
    /// `end` is that of the run, so that the query changes as the run grows.
    Draw { at: Selection, range: Range<Position>, grouping: Grouping, columns: usize, end: Position } -> Drawing = draw;
    /// Which of the runs matters most, and all of them side by side.
    Job {} -> (usize, Document) = job;
    Inspect { at: Selection, position: Position } -> Inspection = inspect;
    Stack { run: usize, site: SiteId } -> Vec<Frame> = stack;
    Project { ask: WhatIf } -> Projection = project;
    Advise { ask: WhatIf } -> Advice = advise;
    /// Each side is a run, and a step of it or else its peak.
    Compare { sides: [(usize, Option<u64>); 2] } -> Document = compare;
    Export { run: usize, form: Form, redaction: Redaction, max_size: Option<u64> } -> Exported = export;
}

/// Indexes of a run, and of a device in its digest.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selection {
    pub run: usize,
    pub device: usize,
}

#[derive(Serialize, Deserialize)]
pub enum Opened {
    /// The new runs, which of all the runs matters most, and all of them side by side.
    Runs(Vec<Loaded>, usize, Document),
    Message(Box<Explanation>),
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
    pub name: String,
    pub digest: Digest,
    pub report: Report,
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
    /// Why this is less than was asked for.
    pub note: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct WhatIf {
    pub at: Selection,
    pub recorded_batch_size: Option<u64>,
    pub question: Question,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Form {
    /// With this page's address, if it is hosted.
    Markdown(Option<String>),
    /// With the viewer's own source.
    Html(String),
    Trace,
    Link,
}

#[derive(Serialize, Deserialize)]
pub struct Exported {
    pub shared: Shared,
    /// Every text in it.
    pub texts: Vec<String>,
}
