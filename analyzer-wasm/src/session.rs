//! The loaded traces, and what is worth keeping between queries.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    rc::Rc,
};

use whyoom_model::{
    digest::{DeviceDigest, Digest, Frame},
    follow::Follower,
    modules::Part,
    run::Run,
};
use whyoom_projection::{Baseline, Projection, Refusal};
use whyoom_remedies::{Advice, Advisor, Grid, Plan};
use whyoom_report::{
    Document, Job, Report,
    diff::{Diff, Side},
    inspect::{self, Inspection},
    share::{self, Shareable},
    views::{self, modules::ModuleTree, whatif::Basis},
    whatif,
    words::code,
};
use whyoom_trace::{Error, Redaction};

use crate::{
    drawing::Drawings,
    opening::{self, Opening, Pending},
    queries::*,
};

type Answer<T> = Result<T, String>;
type Progress<'a> = &'a mut dyn FnMut(f64);

const THINNED: &str = "This trace was thinned for sharing, and keeps only its peak and its OOM. Ask for the full .whyoom file.";

#[derive(Default)]
pub struct Session {
    /// The file that came with the request being answered.
    pub file: Option<Vec<u8>>,
    opening: Opening,
    /// The runs that wait to be adopted, each with its file's name.
    analyzed: Vec<(String, Rc<Run>)>,
    runs: Vec<Rc<Run>>,
    /// The name of each run's file.
    names: Vec<String>,
    /// By source: each followed trace, and once it has a run, that run's index.
    followed: HashMap<usize, (Follower, Option<usize>)>,
    drawings: Drawings,
    advisor: Option<((Selection, Option<u64>), Advisor)>,
    /// By their index, the runs that were redacted in that way.
    redacted: (Redaction, HashMap<usize, Shareable>),
}

fn words(error: Error) -> String {
    error.to_string()
}

/// `file` is the name of the file that has this run alone.
fn loaded(run: &Rc<Run>, file: Option<&str>) -> Loaded {
    let (digest, mut report) = (run.digest.clone(), Report::new(&run.digest, None));
    // A plan takes too long to find at each update.
    if !digest.is_running {
        report.add_plan(&digest, whyoom_report::find_plan(run, None));
    }
    Loaded { to_do: views::to_do::find(run, &report, file), digest, report }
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

    fn named(&self) -> impl Iterator<Item = (&str, &Digest)> {
        self.names.iter().zip(&self.runs).map(|(name, run)| (&**name, &run.digest))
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

    fn redacted(&mut self, index: usize, redaction: Redaction) -> Answer<Shareable> {
        if self.redacted.0 != redaction {
            self.redacted = (redaction, HashMap::new());
        }
        let run = self.run(index)?;
        Ok(match self.redacted.1.entry(index) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                new.insert(Shareable::new(run.trace(), redaction).map_err(words)?).clone()
            }
        })
    }
}

impl Answerer for Session {
    fn unpack(&mut self, query: Unpack, _: Progress) -> Answer<Unpacked> {
        if query.is_first {
            self.opening = Opening::default();
        }
        self.opening.add(query, self.file.take().unwrap_or_default())
    }

    fn analyze(&mut self, Analyze { replace }: Analyze, progress: Progress) -> Answer<Opened> {
        let Opening { traces, mut problems } = std::mem::take(&mut self.opening);
        let (count, mut runs) = (traces.len() as f64, Vec::new());
        self.analyzed.clear();
        for (index, Pending { trace, name, is_file }) in traces.into_iter().enumerate() {
            match Run::new(trace, &mut |done| progress((index as f64 + done) / count)).map(Rc::new)
            {
                Ok(run) => {
                    runs.push(loaded(&run, is_file.then_some(&name)));
                    self.analyzed.push((name, run));
                }
                Err(error) => problems.push(opening::problem(&name, error)),
            }
        }
        let staying = self.named().filter(|_| !replace);
        let new = self.analyzed.iter().map(|(name, run)| (&**name, &run.digest));
        Ok(Opened {
            runs,
            job: whyoom_report::side_by_side(&Vec::from_iter(staying.chain(new))),
            problems,
        })
    }

    fn adopt(&mut self, Adopt { replace }: Adopt, _: Progress) -> Answer<()> {
        let (names, runs): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.analyzed).into_iter().unzip();
        if replace {
            *self = Session::default();
        }
        self.names.extend(names);
        self.runs.extend(runs);
        self.advisor = None;
        Ok(())
    }

    fn side_by_side(&mut self, _: SideBySide, _: Progress) -> Answer<Job> {
        Ok(whyoom_report::side_by_side(&Vec::from_iter(self.named())))
    }

    fn follow(&mut self, query: Follow, progress: Progress) -> Answer<Followed> {
        let (follower, index) = self.followed.entry(query.source).or_default();
        let replacements = follower.replacements;
        let is_current = follower.take(&self.file.take().unwrap_or_default());
        if let Some(index) = index.filter(|_| follower.replacements != replacements) {
            self.drawings.run_was_replaced(index);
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
            (*index.get_or_insert(self.runs.len()), loaded(&run, Some(&query.name)));
        if index == self.runs.len() {
            self.runs.push(run);
            self.names.push(query.name);
        } else {
            self.runs[index] = run;
        }
        self.drawings.run_has_grown(index);
        self.redacted.1.remove(&index);
        self.advisor = None;
        Ok(Followed { wanted_from, run: Some((index, loaded)) })
    }

    fn draw(&mut self, query: Draw, _: Progress) -> Answer<Drawing> {
        let run = self.run(query.at.run)?;
        self.drawings.draw(&run, Self::device(&run, query.at)?, query).map_err(words)
    }

    fn inspect(
        &mut self,
        Inspect { at, position, module }: Inspect,
        _: Progress,
    ) -> Answer<Inspection> {
        let run = self.run(at.run)?;
        let digest = Self::device(&run, at)?;
        let part = |key: String| {
            let found = Part::with_key(&run.stages.modules.tree, &key);
            found.ok_or(format!("This trace has no module {}.", code(&key)))
        };
        let module = module.map(part).transpose()?;
        if run.has_events(position..position) {
            return inspect::at(&run.stages, digest, position, module).map_err(words);
        }
        let kept = [
            Some(&digest.peak),
            digest.oom.as_ref().map(|oom| &oom.moment),
            digest.unusual.as_ref().map(|high| &high.moment),
        ];
        let moment = kept.into_iter().flatten().rfind(|moment| moment.position == position);
        moment.filter(|_| module.is_none()).map(Inspection::of_summary).ok_or(THINNED.into())
    }

    fn modules(&mut self, Modules { at, position }: Modules, _: Progress) -> Answer<ModuleTree> {
        let run = self.run(at.run)?;
        let digest = Self::device(&run, at)?;
        match run.has_events(position..position) {
            true => views::modules::at(&run.stages, digest, position).map_err(words),
            false => Err(THINNED.into()),
        }
    }

    fn stack(&mut self, query: Stack, _: Progress) -> Answer<Vec<Frame>> {
        Ok(self.run(query.run)?.stages.catalog.stack(query.site))
    }

    fn project(&mut self, Project { ask }: Project, _: Progress) -> Answer<(Projection, Basis)> {
        let advisor = self.advisor(&ask)?;
        let projection = advisor.project(&ask.question).map_err(refusal)?;
        let basis = views::whatif::basis(&advisor.baseline, &ask.question, &projection);
        Ok((projection, basis))
    }

    fn advise(
        &mut self,
        Advise { ask }: Advise,
        _: Progress,
    ) -> Answer<(Advice, Vec<(String, u64)>)> {
        let advisor = self.advisor(&ask)?;
        let advice = advisor.advise(&ask.question).map_err(refusal)?;
        Ok((advice, views::whatif::cards(&advisor.baseline)))
    }

    fn plan(&mut self, FindPlan { ask }: FindPlan, _: Progress) -> Answer<Option<Plan>> {
        Ok(self.advisor(&ask)?.plan(ask.question.gpu.as_deref(), ask.question.capacity))
    }

    fn map(&mut self, Map { ask }: Map, _: Progress) -> Answer<Option<Grid>> {
        Ok(self.advisor(&ask)?.map(&ask.question))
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

    fn export(
        &mut self,
        Export { form, redaction, max_size }: Export,
        _: Progress,
    ) -> Answer<Exported> {
        let indexes = match form {
            Form::Trace(index) | Form::Link(index) => index..index + 1,
            Form::Markdown(_) | Form::Html(_) => 0..self.runs.len(),
        };
        let runs =
            indexes.map(|index| self.redacted(index, redaction)).collect::<Answer<Vec<_>>>()?;
        let texts: BTreeSet<String> = runs.iter().flat_map(|run| run.texts()).cloned().collect();
        let shared = match form {
            Form::Markdown(address) => {
                let mut post = share::Post::default();
                runs.into_iter().for_each(|run| post.add(run));
                post.markdown(max_size, address.as_deref())
            }
            Form::Html(viewer) => share::html(&viewer, &runs, max_size),
            Form::Trace(_) => share::trace(&runs[0], max_size),
            Form::Link(_) => share::link(&runs[0]),
        };
        Ok(Exported { shared: shared.map_err(words)?, texts: texts.into_iter().collect() })
    }
}
