//! Takes files apart into traces, and gives a long one a first look before it is analysed whole.

use whyoom_model::{run::Run, sketch::Sketch, timeline::Grouping};
use whyoom_report::{Report, explain::Explanation, words::code};
use whyoom_trace::{Error, Trace, import, text};

use crate::{
    drawing::name_series,
    queries::{Drawing, FirstLook, Origin, Unpack, Unpacked},
};

/// A first look reads this many spans, of about a million events each.
const SPANS_SAMPLED: usize = 5;
/// With fewer spans than this, the whole trace is read about as soon.
const FEWEST_SPANS_TO_SAMPLE: usize = 8;
const OUTLINE_COLUMNS: usize = 600;
const NO_ERROR: &str = "There is no out-of-memory error in this text, and no post of whyoom's. \
    Paste the last line of the traceback, which has words like `CUDA out of memory`, or the whole log.";

pub struct Pending {
    pub trace: Trace,
    pub name: String,
    /// `name` is that of a file which has this trace alone.
    pub is_file: bool,
}

/// The traces that wait to be analysed.
#[derive(Default)]
pub struct Opening {
    pub traces: Vec<Pending>,
    /// A sentence for each trace that does not open.
    pub problems: Vec<String>,
}

pub fn problem(name: &str, error: Error) -> String {
    format!("{}: {error}.", code(name))
}

impl Opening {
    pub fn add(
        &mut self,
        Unpack { name, origin, .. }: Unpack,
        file: Vec<u8>,
    ) -> Result<Unpacked, String> {
        let log = text::end_of_log(&file);
        let import::Contents { traces, damaged } = match import::open_each(file) {
            Ok(contents) => contents,
            Err(Error::Message) => {
                let explanation = Explanation::new(&text::decode(&log));
                return Ok(Unpacked::Message(Box::new(
                    explanation.map_err(|it| problem(&name, it))?,
                )));
            }
            // Pasted JSON is more likely a setting than a profile.
            Err(error)
                if origin == Origin::Pasted
                    && !text::decode(&log).contains(whyoom_trace::capsule::OPENING) =>
            {
                return Err(if matches!(error, Error::Empty) {
                    "Paste the error first."
                } else {
                    NO_ERROR
                }
                .into());
            }
            Err(error) => return Err(problem(&name, error)),
        };
        self.problems.extend(damaged.into_iter().map(|(member, error)| problem(&member, error)));
        let (had_long, is_alone) = (self.first_long().is_some(), traces.len() == 1);
        self.traces.extend(traces.into_iter().map(|trace| Pending {
            is_file: origin == Origin::File && is_alone && trace.member.is_none(),
            name: trace.member.clone().unwrap_or(name.clone()),
            trace,
        }));
        // Whatever is wrong with a trace will be told once it is read whole.
        let first_look = self.first_long().filter(|_| !had_long).and_then(first_look);
        Ok(Unpacked::Traces(first_look.map(Box::new)))
    }

    fn first_long(&self) -> Option<&Pending> {
        self.traces.iter().find(|it| it.trace.spans().count() >= FEWEST_SPANS_TO_SAMPLE)
    }
}

fn first_look(Pending { trace, name, .. }: &Pending) -> Option<FirstLook> {
    let events =
        |trace: &Trace| trace.spans().map(|span| span.end - span.start).sum::<u64>() as f64;
    let mut run = Run::new(trace.sampled(SPANS_SAMPLED), &mut |_| {}).ok()?;
    let share = events(run.trace()) / events(trace).max(1.0);
    // The outline takes its own samples, from all of the run.
    run.stages.catalog.trace = trace.clone();
    let sketch =
        Sketch::new(&run.stages, run.digest.devices.first()?.device, Grouping::Role).ok()?;
    let timeline = sketch.timeline.slice(0..trace.end(), OUTLINE_COLUMNS);
    let mut drawing = Drawing { timeline, is_rough: true, ..Drawing::default() };
    name_series(&run.stages.modules.tree, &mut drawing);
    let report = Report::new(&run.digest, None);
    Some(FirstLook { name: name.clone(), digest: run.digest, report, drawing, share })
}
