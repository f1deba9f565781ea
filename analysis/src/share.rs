//! Makes a trace safe and small enough to hand to a stranger.
//!
//! A thinned trace is the digest, which gives the same findings, and whatever detail still fits.

use std::ops::Range;

use whyoom_trace::{
    Batch, Bytes, Ending, Error, Event, Fact, Journal, Position, Redaction, Result, SiteId, Trace,
    Writer, capsule, limits, page, redact,
};

use crate::{
    Analysis, Digest,
    digest::{Excerpts, merge_steps, thin_evenly},
    ledger::{self, Change},
    projection,
    report::{self, Format},
    timeline::Grouping,
};

/// A forum post may have 32,000 characters, and the asker needs some for the question.
pub const POST_CHARACTERS: usize = 30_000;
/// How many columns and steps a thinned trace's timeline has, from the most to the fewest.
const RESOLUTIONS: [usize; 6] = [1000, 400, 200, 100, 40, 10];
const CAPSULE_LINE: usize = 100;
/// An excerpt is one chunk, and is built in memory.
const LONGEST_EXCERPT: u64 = 4_000_000;

/// In any list of a stored digest.
const MOST_ITEMS: usize = 4096;

/// A redacted run.
pub struct Shareable(Analysis);

impl Shareable {
    pub fn new(trace: &Trace, redaction: Redaction) -> Result<Self> {
        Analysis::new(redact(trace, redaction), &mut |_| {}).map(Shareable)
    }

    pub fn digest(&self) -> &Digest {
        &self.0.digest
    }

    /// The whole trace if it fits; else the digest with the steps that matter; else the digest alone.
    pub fn file(&self, max_size: Option<u64>) -> Result<Vec<u8>> {
        let fits = |bytes: &Vec<u8>| max_size.is_none_or(|most| bytes.len() as u64 <= most);
        let whole = self.0.trace().to_bytes();
        if fits(&whole) {
            return Ok(whole);
        }
        let mut digest = self.with_overview()?;
        let mut thinned = self.0.trace().clone();
        thinned.facts.retain(|fact| {
            !matches!(
                fact,
                Fact::Digest(_) | Fact::Resident { .. } | Fact::Driver(_) | Fact::Graph(_)
            )
        });
        let mut windows = self.windows();
        let excerpts = Some(self.0.describe_excerpts(&windows));
        thinned
            .facts
            .push(digest_fact(&Digest { excerpts, ..coarsen(digest.clone(), RESOLUTIONS[1]) }));
        while !windows.is_empty() {
            let file = thinned.to_bytes_with(&self.excerpts(windows.clone())?);
            if fits(&file) {
                return Ok(file);
            }
            windows.pop();
        }
        for resolution in RESOLUTIONS {
            digest = coarsen(digest, resolution);
            let mut journal = Journal::default();
            journal.fact(digest_fact(&digest));
            let file = journal.finish(Writer::deflate(9), Ending::Finished)?.to_bytes();
            if fits(&file) {
                return Ok(file);
            }
        }
        Err(Error::NoRoom("even the findings alone", Bytes(max_size.unwrap_or(0))))
    }

    fn with_overview(&self) -> Result<Digest> {
        let mut digest = Digest { excerpts: None, ..self.0.digest.clone() };
        for device in digest.devices.iter_mut().filter(|device| device.overview.is_none()) {
            device.overview = Some(self.0.timeline(
                device.device,
                0..digest.end,
                Grouping::Category,
                RESOLUTIONS[0],
            )?);
        }
        Ok(digest)
    }

    /// The stretches worth keeping, most important first: the peak's step, the first, the last, the rest.
    fn windows(&self) -> Vec<Range<Position>> {
        let Some(survey) = self.0.survey.devices.first() else { return Vec::new() };
        let steps = &survey.steps;
        let opening = steps.first.last().map(|step| 0..step.end);
        let [highest, last, steepest] = [steps.highest, steps.last, steps.steepest]
            .map(|step| step.map(|step| step.start..step.end));
        let all = [highest, opening, last, steepest]
            .into_iter()
            .flatten()
            .chain(projection::windows(&self.0, survey));
        all.filter(|window| {
            window.end - window.start <= LONGEST_EXCERPT && self.0.has_events(window.clone())
        })
        .collect()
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
                    Change::Free(block) => Event::Free(block.id),
                    Change::Note(note) => Event::Note(note),
                };
                batches.last_mut().into_iter().for_each(|batch| batch.events.push(event));
            })?;
        }
        Ok(batches)
    }
}

impl Analysis {
    fn describe_excerpts(&self, windows: &[Range<Position>]) -> Excerpts {
        let first_step = |window: &Range<Position>| {
            (window.start, self.survey.step_at(window.start + 1).map_or(0, |step| step.index))
        };
        let growing = self.profiles.iter().zip(0..).filter(|(profile, _)| profile.grows);
        Excerpts {
            first_steps: windows.iter().map(first_step).collect(),
            growing_sites: growing
                .map(|(profile, site)| (SiteId(site), profile.leaks))
                .take(MOST_ITEMS)
                .collect(),
        }
    }

    /// Gives a thinned trace's steps the numbers, and its sites the leaks, of the whole run.
    pub(crate) fn adopt_excerpts(&mut self) {
        let Some(excerpts) = &self.digest.excerpts else { return };
        for &(site, leaks) in &excerpts.growing_sites {
            if let Some(profile) = self.profiles.get_mut(site.index()) {
                (profile.grows, profile.leaks) = (true, leaks);
            }
        }
        let mut first_steps = excerpts.first_steps.clone();
        first_steps.sort_unstable();
        let (mut first_steps, mut next) = (first_steps.into_iter().peekable(), 0);
        for start in &mut self.survey.starts {
            while let Some((_, index)) = first_steps.next_if(|first| first.0 <= start.position) {
                next = index;
            }
            (start.index, next) = (next, next + 1);
        }
    }
}

/// Files that share `max_size` between them, once each has grown by `expansion`.
fn files(runs: &[Shareable], max_size: Option<u64>, expansion: f64) -> Result<Vec<Vec<u8>>> {
    let each = max_size.map(|most| (most as f64 / expansion) as u64 / runs.len().max(1) as u64);
    runs.iter().map(|run| run.file(each)).collect()
}

/// One HTML file, viewer and traces together, that can make no request.
pub fn html(viewer: &str, runs: &[Shareable], max_size: Option<u64>) -> Result<String> {
    let overhead = (viewer.len() + 64 * runs.len()) as u64;
    let room = max_size
        .map(|most| {
            most.checked_sub(overhead).ok_or(Error::NoRoom("the viewer itself", Bytes(most)))
        })
        .transpose()?;
    Ok(page::with_traces(viewer, &files(runs, room, 4.0 / 3.0)?))
}

/// A capsule of at most `characters`.
pub fn capsule(run: &Shareable, characters: usize) -> Result<String> {
    Ok(capsule::encode(&run.file(Some(characters.saturating_sub(16) as u64 * 3 / 4))?))
}

/// The report, then a folded capsule of the run that it is about.
pub fn markdown(
    runs: &[Shareable],
    capacity: Option<u64>,
    max_size: Option<u64>,
) -> Result<String> {
    let names: Vec<String> = (1..=runs.len()).map(|number| format!("trace {number}")).collect();
    let named: Vec<(&str, &Digest)> =
        names.iter().zip(runs).map(|(name, run)| (name.as_str(), run.digest())).collect();
    let opening = "\n<details><summary>Trace: paste this whole post into whyoom's page, or give it to whyoom view</summary>\n\n```text\n";
    let (report, closing) =
        (report::render(&named, capacity, Format::Markdown), "\n```\n\n</details>\n");
    let most =
        max_size.map_or(POST_CHARACTERS, |most| most.min(POST_CHARACTERS as u64) as usize) - 1;
    let room = most.saturating_sub(report.len() + opening.len() + closing.len()) * CAPSULE_LINE
        / (CAPSULE_LINE + 1);
    let capsule = capsule(&runs[report::shown(&named, capacity)], room)?;
    let lines: Vec<_> =
        capsule.as_bytes().chunks(CAPSULE_LINE).map(String::from_utf8_lossy).collect();
    Ok(format!("{report}{opening}{}{closing}", lines.join("\n")))
}

/// Drops resolution from what is only drawn. Findings read none of it.
fn coarsen(mut digest: Digest, resolution: usize) -> Digest {
    digest.ticks = thin_evenly(&digest.ticks, resolution / 4);
    digest.collections = thin_evenly(&digest.collections, resolution / 4);
    for (rank, device) in digest.devices.iter_mut().enumerate() {
        let resolution = if rank == 0 { resolution } else { resolution / 4 };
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

fn digest_fact(digest: &Digest) -> Fact {
    Fact::Digest(serde_json::to_string(digest).expect("plain data always serializes"))
}

/// A stored digest comes from a stranger too. Its numbers are bounded, so that no sum overflows.
pub(crate) fn read_digest(json: &str) -> Result<Digest> {
    const LARGEST: usize = 16 << 20;

    fn is_bounded(value: &serde_json::Value, key: &str) -> bool {
        match value {
            serde_json::Value::Number(number) => number
                .as_u64()
                .is_none_or(|n| n <= if key == "requested" { 1 << 60 } else { limits::SIZE }),
            serde_json::Value::Array(items) => {
                items.len() <= MOST_ITEMS && items.iter().all(|item| is_bounded(item, key))
            }
            serde_json::Value::Object(fields) => {
                fields.iter().all(|(key, value)| is_bounded(value, key))
            }
            _ => true,
        }
    }
    if json.len() > LARGEST {
        return Err(limits::too_large("a digest", LARGEST));
    }
    let value = serde_json::from_str(json).ok().filter(|value| is_bounded(value, ""));
    value
        .and_then(|value| serde_json::from_value(value).ok())
        .ok_or(Error::Damaged("its digest does not parse"))
}
