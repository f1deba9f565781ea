//! The loaded traces, and what is worth keeping between queries.

use std::{
    collections::{HashMap, hash_map::Entry},
    rc::Rc,
};

use whyoom_model::{
    digest::{DeviceDigest, Frame, Role, Timeline},
    follow::Follower,
    idle,
    outline::Outline,
    run::Run,
    timeline::{self, Grouping},
};
use whyoom_projection::{Baseline, Projection, Refusal};
use whyoom_remedies::{Advice, Advisor};
use whyoom_report::{
    Document, Report,
    diff::{Diff, Side},
    explain::Explanation,
    inspect::{self, Inspection},
    share::{self, Shareable},
    whatif,
};
use whyoom_trace::{Device, Error, import, text};

use crate::queries::*;

type Answer<T> = Result<T, String>;
type Progress<'a> = &'a mut dyn FnMut(f64);

/// A longer range is cut from the whole run's columns, and a shorter one is replayed.
const LONGEST_REPLAY: u64 = 1 << 20;
const OVERVIEW_COLUMNS: usize = 1 << 14;
/// From this few events in view, allocations are listed one by one.
const LONGEST_LISTED: u64 = 600;
const MOST_STEP_MARKS: usize = 200;

#[derive(Default)]
pub struct Session {
    /// The file that came with the request being answered.
    pub file: Option<Vec<u8>>,
    runs: Vec<Rc<Run>>,
    names: Vec<String>,
    overviews: HashMap<(Selection, Grouping), Timeline>,
    /// By source: each followed trace, and once it has a run, that run's index.
    followed: HashMap<usize, (Follower, Option<usize>)>,
    /// These stand in for the overviews while a run goes on.
    outlines: HashMap<(usize, Device, Grouping), Outline>,
    advisor: Option<((Selection, Option<u64>), Advisor)>,
}

fn words(error: Error) -> String {
    error.to_string()
}

/// `name` is that of its file.
fn loaded(name: String, run: &Rc<Run>) -> Loaded {
    let (digest, mut report) = (run.digest.clone(), Report::new(&run.digest, None));
    // A plan takes too long to find at each update.
    if !digest.is_running {
        report.add_plan(&digest, whyoom_report::find_plan(run, None));
    }
    Loaded { name: digest.rank.map_or(name, |rank| format!("rank {rank}")), digest, report }
}

/// The page has fields where the command has flags.
fn refusal(refusal: Refusal) -> String {
    match refusal {
        Refusal::UnknownBatch => "the recorded batch size is not in this trace; enter it under \"Recorded at batch size\"".into(),
        other => whatif::refusal(other),
    }
}

impl Session {
    fn run(&self, index: usize) -> Answer<Rc<Run>> {
        self.runs.get(index).cloned().ok_or("that trace is not loaded".into())
    }

    fn device(run: &Run, at: Selection) -> Answer<&DeviceDigest> {
        run.digest.devices.get(at.device).ok_or("No tensor was allocated in this trace.".into())
    }

    /// Other loaded runs of the same script at other batch sizes tell how allocations scale.
    fn advisor(&mut self, ask: &WhatIf) -> Answer<&Advisor> {
        let key = (ask.at, ask.recorded_batch_size);
        if self.advisor.as_ref().is_none_or(|(known, _)| *known != key) {
            let run = self.run(ask.at.run)?;
            let is_smaller_twin = |other: &&Rc<Run>| {
                let (ours, theirs) = (&run.digest, &other.digest);
                theirs.environment.script == ours.environment.script
                    && theirs.axes.batch_size < ours.axes.batch_size
                    && !other.is_thinned
            };
            let mut runs: Vec<_> = self
                .runs
                .iter()
                .filter(is_smaller_twin)
                .map(|other| (other.clone(), None))
                .collect();
            runs.push((run.clone(), ask.recorded_batch_size));
            let baseline = Baseline::new(&runs, Some(Self::device(&run, ask.at)?.device));
            self.advisor = Some((key, Advisor::new(baseline.map_err(refusal)?)));
        }
        Ok(&self.advisor.as_ref().expect("just set").1)
    }
}

impl Answerer for Session {
    fn open(&mut self, query: Open, progress: Progress) -> Answer<Opened> {
        let file = self.file.take().unwrap_or_default();
        let log = text::end_of_log(&file);
        let traces = match import::open_all(file) {
            Err(Error::Message) => {
                let explanation = Explanation::new(&text::decode(&log)).map_err(words)?;
                return Ok(Opened::Message(Box::new(explanation)));
            }
            traces => traces.map_err(words)?,
        };
        let opened = traces.into_iter().map(|trace| Run::new(trace, progress).map(Rc::new));
        let opened = opened.collect::<Result<Vec<_>, _>>().map_err(words)?;
        let name = |index: usize| match (&opened[index].trace().member, opened.len()) {
            (Some(member), _) => text::printable(member),
            (None, 1) => text::printable(&query.name),
            _ => format!("{} ({})", text::printable(&query.name), index + 1),
        };
        let runs: Vec<Loaded> =
            opened.iter().enumerate().map(|(index, run)| loaded(name(index), run)).collect();
        if query.replace {
            *self = Session::default();
        }
        self.runs.extend(opened);
        self.names.extend(runs.iter().map(|run| run.name.clone()));
        self.advisor = None;
        let (shown, table) = self.job(Job {}, progress)?;
        Ok(Opened::Runs(runs, shown, table))
    }

    fn job(&mut self, _: Job, _: Progress) -> Answer<(usize, Document)> {
        let all: Vec<_> =
            self.names.iter().zip(&self.runs).map(|(name, run)| (&**name, &run.digest)).collect();
        Ok(whyoom_report::side_by_side(&all, None))
    }

    fn follow(&mut self, query: Follow, progress: Progress) -> Answer<Followed> {
        let (follower, index) = self.followed.entry(query.source).or_default();
        let replacements = follower.replacements;
        let is_current = follower.take(&self.file.take().unwrap_or_default());
        if follower.replacements != replacements {
            self.outlines.retain(|key, _| Some(key.0) != *index);
        }
        let run = is_current.and_then(|is_current| match is_current {
            true => follower.run(query.is_written, progress),
            false => Ok(None),
        });
        // After an error, the page sends the file from its start.
        let run = run.inspect_err(|_| *follower = Follower::default()).map_err(words)?;
        let wanted_from = follower.wanted_from() as u64;
        let is_new = |run: &Rc<Run>| index.is_none_or(|index| !Rc::ptr_eq(run, &self.runs[index]));
        let Some(run) = run.filter(is_new) else { return Ok(Followed { wanted_from, run: None }) };
        let (index, loaded) =
            (*index.get_or_insert(self.runs.len()), loaded(text::printable(&query.name), &run));
        if index == self.runs.len() {
            self.runs.push(run);
            self.names.push(loaded.name.clone());
        } else {
            (self.runs[index], self.names[index]) = (run, loaded.name.clone());
        }
        self.overviews.retain(|(at, _), _| at.run != index);
        self.advisor = None;
        Ok(Followed { wanted_from, run: Some((index, loaded)) })
    }

    fn draw(
        &mut self,
        Draw { at, range, grouping, columns, end }: Draw,
        _: Progress,
    ) -> Answer<Drawing> {
        let run = self.run(at.run)?;
        let (digest, length) = (Self::device(&run, at)?, range.end.saturating_sub(range.start));
        let mut drawing = Drawing {
            steps: run.step_starts(range.clone(), MOST_STEP_MARKS),
            grouping,
            ..Drawing::default()
        };
        let draw = |range, columns| {
            let mut timeline =
                timeline::draw(&run.stages, digest.device, range, grouping, columns)?;
            idle::add_needed(&run.stages, digest.device, &mut timeline).map(|()| timeline)
        };
        if !run.has_events(range.clone()) {
            drawing.timeline =
                digest.overview.as_ref().map(|all| all.slice(range, columns)).unwrap_or_default();
            drawing.grouping = Grouping::Role;
            drawing.note = Some(
                "This trace was thinned for sharing: here it has only a coarse outline, by role."
                    .into(),
            );
        } else if run.digest.is_running && (length > LONGEST_REPLAY || length == end) {
            let outline = self.outlines.entry((at.run, digest.device, grouping)).or_default();
            let whole = outline.update(&run.stages, digest.device, grouping).map_err(words)?;
            drawing.timeline = whole.slice(range.clone(), columns);
        } else if length > LONGEST_REPLAY || length == run.digest.end {
            let whole = match self.overviews.entry((at, grouping)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(draw(0..run.digest.end, OVERVIEW_COLUMNS).map_err(words)?)
                }
            };
            drawing.timeline = whole.slice(range.clone(), columns);
        } else {
            drawing.timeline = draw(range.clone(), columns).map_err(words)?;
        }
        match drawing.grouping {
            Grouping::Role => {
                drawing.timeline.series =
                    Role::ALL.map(|role| whyoom_report::words::role(role).into()).into()
            }
            _ => drawing.timeline.series.push("other".into()),
        }
        if length <= LONGEST_LISTED && drawing.note.is_none() {
            let shown = drawing.timeline.columns.first().zip(drawing.timeline.columns.last());
            drawing.allocations = inspect::allocations(
                &run.stages,
                digest.device,
                shown.map_or(0..0, |(first, last)| first.start..last.end),
            )
            .map_err(words)?;
        }
        Ok(drawing)
    }

    fn inspect(&mut self, Inspect { at, position }: Inspect, _: Progress) -> Answer<Inspection> {
        let run = self.run(at.run)?;
        let digest = Self::device(&run, at)?;
        if run.has_events(position..position) {
            return inspect::at(&run.stages, digest.device, position).map_err(words);
        }
        let kept = [
            Some(&digest.peak),
            digest.oom.as_ref().map(|oom| &oom.moment),
            digest.unusual.as_ref().map(|high| &high.moment),
        ];
        let moment = kept.into_iter().flatten().find(|moment| moment.position == position);
        moment.map(Inspection::of_summary).ok_or("This trace was thinned for sharing, and keeps only its peak and its OOM. Ask for the full .whyoom file.".into())
    }

    fn stack(&mut self, query: Stack, _: Progress) -> Answer<Vec<Frame>> {
        Ok(self.run(query.run)?.stages.catalog.stack(query.site))
    }

    fn project(&mut self, Project { ask }: Project, _: Progress) -> Answer<Projection> {
        self.advisor(&ask)?.project(&ask.question).map_err(refusal)
    }

    fn advise(&mut self, Advise { ask }: Advise, _: Progress) -> Answer<Advice> {
        self.advisor(&ask)?.advise(&ask.question).map_err(refusal)
    }

    fn compare(
        &mut self,
        Compare { sides: [before, after] }: Compare,
        _: Progress,
    ) -> Answer<Document> {
        let (first, second) = (self.run(before.0)?, self.run(after.0)?);
        let diff =
            Diff::new(&Side { run: &first, step: before.1 }, &Side { run: &second, step: after.1 });
        Ok(diff.map_err(words)?.document())
    }

    fn export(&mut self, query: Export, _: Progress) -> Answer<Exported> {
        let run = Shareable::new(self.run(query.run)?.trace(), query.redaction).map_err(words)?;
        let texts = run.texts().to_vec();
        let shared = match query.form {
            Form::Markdown(address) => {
                let mut post = share::Post::default();
                post.add(run);
                post.markdown(query.max_size, address.as_deref())
            }
            Form::Html(viewer) => share::html(&viewer, &[run], query.max_size),
            Form::Trace => share::trace(&run, query.max_size),
            Form::Link => share::link(&run),
        };
        Ok(Exported { shared: shared.map_err(words)?, texts })
    }
}
