//! Redacts a trace, and thins it to a size.
//!
//! A thinned trace is the digest, which gives the same findings, and whatever detail still fits.

use std::{ops::Range, rc::Rc};

use whyoom_model::{
    digest::{Digest, Excerpts, FirstStep, GrowingSite, merge_steps, thin_evenly},
    ledger::{self, Change},
    run::Run,
    stored,
    timeline::{self, Grouping},
};
use whyoom_projection as projection;
use whyoom_trace::{
    Batch, Bytes, Ending, Error, Event, Fact, Journal, Position, Redact, Redaction, Redactor,
    Result, SiteId, Trace, Writer,
};

/// How many columns and steps a thinned trace's timeline has, from the most to the fewest.
const RESOLUTIONS: [usize; 6] = [1000, 400, 200, 100, 40, 10];
/// An excerpt is one chunk, and is built in memory.
const LONGEST_EXCERPT: u64 = 4_000_000;

/// A redacted run.
#[derive(Clone)]
pub struct Shareable(pub(super) Rc<Run>, Vec<String>);

/// A trace's bytes, and what is left of it in them.
pub struct Thinned {
    pub bytes: Vec<u8>,
    pub has_all_events: bool,
    pub has_some_events: bool,
    pub what_if: WhatIf,
}

/// How well a file answers What if, from the worst to the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WhatIf {
    Not,
    /// It has the workload's blocks, but not its calls.
    WithWiderRanges,
    AsTheWholeTrace,
}

impl Shareable {
    pub fn new(trace: &Trace, redaction: Redaction) -> Result<Self> {
        let mut redactor = Redactor::new(trace, redaction);
        let mut redacted = redactor.trace(trace);
        if let Some(Fact::Digest(json)) =
            trace.facts.iter().rfind(|fact| matches!(fact, Fact::Digest(_)))
        {
            let mut digest = stored::read(json)?;
            digest.redact(&mut redactor);
            redacted.facts.push(stored::fact(&digest));
        }
        let texts = redactor.said.into_iter().filter(|text| !text.is_empty()).collect();
        Ok(Shareable(Rc::new(Run::new(redacted, &mut |_| {})?), texts))
    }

    /// All the text that a file of it may hold.
    pub fn texts(&self) -> &[String] {
        &self.1
    }

    pub fn digest(&self) -> &Digest {
        &self.0.digest
    }

    /// The whole trace if it fits; else the digest and the projection, with the steps that matter or
    /// without; else the digest alone.
    pub fn file(&self, max_size: Option<u64>) -> Result<Thinned> {
        let fits = |bytes: &Vec<u8>| max_size.is_none_or(|most| bytes.len() as u64 <= most);
        let whole = self.0.trace().to_bytes();
        let grades = [WhatIf::AsTheWholeTrace, WhatIf::WithWiderRanges];
        let mut workloads: Vec<_> =
            projection::pack(&self.0).into_iter().map(Some).zip(grades).collect();
        workloads.push((None, WhatIf::Not));
        let (best, what_if) = workloads[0].clone();
        let result = |bytes, has_all_events, has_some_events, what_if| {
            Ok(Thinned { bytes, has_all_events, has_some_events, what_if })
        };
        if fits(&whole) {
            return result(whole, !self.0.is_thinned, self.0.trace().end() > 0, what_if);
        }
        let digest = self.with_overview()?;
        let mut thinned = self.0.trace().clone();
        thinned.facts.retain(|fact| {
            !matches!(
                fact,
                Fact::Digest(_)
                    | Fact::Projection(_)
                    | Fact::Workload { .. }
                    | Fact::Dataflow(_)
                    | Fact::Resident { .. }
                    | Fact::Driver(_)
                    | Fact::Graph(_)
                    | Fact::Reads(_)
                    | Fact::Coverage(_)
                    | Fact::Host(_)
                    | Fact::HostSearch(_)
                    | Fact::HostGarbage(_)
                    | Fact::WorkerMemory(_)
            )
        });
        thinned.facts.extend(best);
        let mut windows = self.windows();
        let excerpts = Some(self.describe_excerpts(&windows));
        thinned
            .facts
            .push(stored::fact(&Digest { excerpts, ..coarsen(digest.clone(), RESOLUTIONS[1]) }));
        if !fits(&thinned.to_bytes_with(&[])) {
            windows.clear();
        }
        while !windows.is_empty() {
            let file = thinned.to_bytes_with(&self.excerpts(windows.clone())?);
            if fits(&file) {
                return result(file, false, true, what_if);
            }
            windows.pop();
        }
        for (workload, what_if) in workloads {
            for resolution in RESOLUTIONS {
                let mut journal = Journal::default();
                journal.fact(stored::fact(&coarsen(digest.clone(), resolution)));
                workload.iter().for_each(|fact| journal.fact(fact.clone()));
                let file = journal.finish(Writer::deflate(9), Ending::Finished)?.to_bytes();
                if fits(&file) {
                    return result(file, false, false, what_if);
                }
            }
        }
        Err(Error::NoRoom("even the report alone", Bytes(max_size.unwrap_or(0))))
    }

    fn with_overview(&self) -> Result<Digest> {
        let mut digest = Digest { excerpts: None, ..self.0.digest.clone() };
        for device in digest.devices.iter_mut().filter(|device| device.overview.is_none()) {
            device.overview = Some(timeline::draw(
                &self.0.stages,
                device.device,
                0..digest.end,
                Grouping::Role,
                RESOLUTIONS[0],
            )?);
        }
        Ok(digest)
    }

    /// The stretches worth keeping, most important first: the peak's step, the first, the last, the rest.
    fn windows(&self) -> Vec<Range<Position>> {
        let Some(life) = self.0.stages.lifetimes.devices.first() else { return Vec::new() };
        let steps = &life.steps;
        let opening = steps.first.last().map(|step| 0..step.end);
        let [highest, last, steepest] = [steps.highest, steps.last, steps.steepest]
            .map(|step| step.map(|step| step.start..step.end));
        let all = [highest, opening, last, steepest]
            .into_iter()
            .flatten()
            .chain(projection::windows(&self.0, life));
        all.filter(|window| {
            window.end - window.start <= LONGEST_EXCERPT && self.0.has_events(window.clone())
        })
        .collect()
    }

    fn describe_excerpts(&self, windows: &[Range<Position>]) -> Excerpts {
        let stages = &self.0.stages;
        let first_step = |window: &Range<Position>| FirstStep {
            position: window.start,
            index: stages.steps.index_at(window.start + 1).unwrap_or(0),
        };
        let growing = stages.roles.sites.iter().zip(0..).filter(|(role, _)| role.grows);
        Excerpts {
            first_steps: windows.iter().map(first_step).collect(),
            growing_sites: growing
                .map(|(role, site)| GrowingSite { site: SiteId(site), leaks: role.leaks })
                .take(stored::MOST_ITEMS)
                .collect(),
        }
    }

    fn excerpts(&self, windows: Vec<Range<Position>>) -> Result<Vec<Batch>> {
        let mut batches: Vec<Batch> = Vec::new();
        for window in projection::merged(windows) {
            ledger::replay(self.0.trace(), window, |position, change, ledger| {
                let event = match change {
                    Change::Restart => {
                        return batches.push(Batch {
                            checkpoint: Some(ledger.checkpoint(position)),
                            ..Batch::default()
                        });
                    }
                    Change::Alloc { block, nodes } => Event::Alloc { block, nodes },
                    Change::Free { block, .. } => Event::Free { block: block.id, idle: 0 },
                    Change::Note(note) => Event::Note(note),
                };
                batches.last_mut().into_iter().for_each(|batch| batch.events.push(event));
            })?;
        }
        Ok(batches)
    }
}

/// Drops resolution from what is only drawn. Findings read none of it.
fn coarsen(mut digest: Digest, resolution: usize) -> Digest {
    digest.ticks = thin_evenly(&digest.ticks, resolution / 4);
    digest.collections = thin_evenly(&digest.collections, resolution / 4);
    for (index, device) in digest.devices.iter_mut().enumerate() {
        let resolution = if index == 0 { resolution } else { resolution / 4 };
        let at_peaks =
            [Some(device.peak.position), device.oom.as_ref().map(|oom| oom.moment.position)];
        let needed: Vec<_> = at_peaks
            .iter()
            .filter_map(|&at| device.readings.iter().rfind(|one| Some(one.position) <= at))
            .copied()
            .collect();
        device.readings = [thin_evenly(&device.readings, resolution / 10), needed].concat();
        device.readings.sort_by_key(|reading| reading.position);
        device.steps = merge_steps(&device.steps, resolution / 4);
        device.overview =
            device.overview.take().map(|overview| overview.slice(0..Position::MAX, resolution));
    }
    digest
}
