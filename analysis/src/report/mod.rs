//! The report: a verdict, its findings, and the answers to what helpers always ask.

mod answers;
pub mod diff;
mod document;
pub mod explain;
mod json;
mod ranks;
pub mod whatif;

use serde::{Deserialize, Serialize};
use whyoom_trace::{Ending, Origin};

pub use self::document::{Document, Part};
use crate::{
    categories::Category,
    digest::{DeviceDigest, Digest, Frame, Moment},
    findings::{self, Case, Finding, Severity},
    words::{self, code, count, percent, size},
};

/// Growth shows as three rises, so fewer steps cannot rule it out.
const STEPS_TO_JUDGE: u64 = 5;
const CACHED_MEANS: &str = "Reserved by PyTorch for reuse, and not in use.";
const OUTSIDE_MEANS: &str = "The CUDA context, other libraries and other processes.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Markdown,
    Json,
}

impl Format {
    fn render(
        self,
        document: impl FnOnce() -> Document,
        json: impl FnOnce() -> serde_json::Value,
    ) -> String {
        match self {
            Format::Text => document().to_text(),
            Format::Markdown => document().to_markdown(),
            Format::Json => format!("{:#}\n", json()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Problem,
    Healthy,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub verdict: Verdict,
    pub headline: String,
    /// For a run with no problem: why it is healthy, or what to record next.
    pub explanation: String,
    /// What limits this trace.
    pub caveats: Vec<String>,
    pub findings: Vec<Finding>,
    pub answers: Vec<(String, String)>,
    /// For each of the digest's devices.
    pub capacities: Vec<Option<u64>>,
}

/// One part of a device's memory at some moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Portion {
    pub name: String,
    pub meaning: String,
    pub bytes: u64,
}

/// A moment's allocated memory by category, then the cache and what is outside PyTorch.
pub fn portions(device: &DeviceDigest, moment: &Moment) -> Vec<Portion> {
    let categories = Category::ALL
        .iter()
        .zip(moment.breakdown)
        .map(|(category, bytes)| (category.name(), category.meaning(), bytes));
    let others = [
        ("cached", CACHED_MEANS, moment.reserved.saturating_sub(moment.allocated)),
        ("outside PyTorch", OUTSIDE_MEANS, device.outside_at(moment.position)),
    ];
    categories
        .chain(others)
        .map(|(name, meaning, bytes)| Portion { name: name.into(), meaning: meaning.into(), bytes })
        .collect()
}

impl Report {
    pub fn new(digest: &Digest, capacity: Option<u64>) -> Self {
        let findings = findings::find(digest, capacity);
        let (verdict, headline, explanation) =
            match findings.first().filter(|first| first.severity == Severity::Problem) {
                Some(first) => (Verdict::Problem, first.title.clone(), String::new()),
                None => without_problem(digest),
            };
        Report {
            verdict,
            headline,
            explanation,
            caveats: caveats(digest),
            findings,
            answers: answers::all(digest, capacity),
            capacities: digest
                .devices
                .iter()
                .map(|device| Case::new(digest, device, capacity).capacity)
                .collect(),
        }
    }

    fn write(&self, digest: &Digest, out: &mut Document) {
        if self.verdict != Verdict::Problem {
            out.heading(&self.headline);
            out.text(&self.explanation);
        }
        self.caveats.iter().for_each(|caveat| out.text(caveat));
        self.findings.iter().for_each(|finding| write_finding(finding, out));
        let worth_showing = digest
            .devices
            .iter()
            .enumerate()
            .filter(|(rank, one)| *rank == 0 || one.device != whyoom_trace::Device::Cpu);
        worth_showing.for_each(|(_, device)| write_breakdown(digest, device, out));
        out.heading("What a helper will ask");
        out.labelled(
            self.answers.iter().map(|(question, answer)| (question.as_str(), answer.clone())),
        );
    }
}

/// The report of one run, or of several ranks of one. Each comes with its file's name.
pub fn render(runs: &[(&str, &Digest)], capacity: Option<u64>, format: Format) -> String {
    let reports: Vec<Report> =
        runs.iter().map(|(_, digest)| Report::new(digest, capacity)).collect();
    let comparison = ranks::compare(runs, &reports);
    let shown = comparison.as_ref().map_or(0, |comparison| comparison.shown);
    let document = || {
        let mut out =
            comparison.as_ref().map(|comparison| comparison.document.clone()).unwrap_or_default();
        reports[shown].write(runs[shown].1, &mut out);
        out
    };
    format.render(document, || json::report(runs, &reports, comparison.as_ref()))
}

/// Which of several runs [`render`] reports on.
pub fn shown(runs: &[(&str, &Digest)], capacity: Option<u64>) -> usize {
    let reports: Vec<Report> =
        runs.iter().map(|(_, digest)| Report::new(digest, capacity)).collect();
    ranks::compare(runs, &reports).map_or(0, |comparison| comparison.shown)
}

fn without_problem(digest: &Digest) -> (Verdict, String, String) {
    let unknown =
        |why: String| (Verdict::Unknown, "Unknown: there is too little to judge".to_owned(), why);
    let Some(device) = digest.devices.first() else {
        return unknown(
            "No tensor was allocated while recording. Record the part of the program that trains."
                .into(),
        );
    };
    let peak = format!(
        "The peak is {} on {}, {}.",
        size(device.peak_allocated),
        device.device,
        words::when(digest, &device.peak)
    );
    if digest.steps < STEPS_TO_JUDGE {
        return unknown(format!(
            "{peak} Growth cannot be ruled out in {}. Record at least ten, and a validation pass.",
            count(digest.steps, "step")
        ));
    }
    let growing =
        device.growths.iter().find(|growth| growth.bytes > device.peak_allocated / 100).map(
            |growth| {
                let name =
                    growth.holder.as_ref().map_or("Something".into(), |holder| code(&holder.path));
                let why = match () {
                    () if growth.levelled_off => "and then stays level",
                    () if growth.is_read => "and the program reads it back",
                    () if growth.max_length.is_some() => "towards a fixed limit",
                    () => "which is little; a longer recording would show whether it stops",
                };
                format!("{name} grows by {}, {why}.", size(growth.bytes))
            },
        );
    let growth = growing
        .unwrap_or_else(|| format!("Nothing piles up over {}.", count(digest.steps, "step")));
    (Verdict::Healthy, "No memory problem found".into(), format!("{growth} {peak}"))
}

fn caveats(digest: &Digest) -> Vec<String> {
    let ending = match &digest.ending {
        None => Some("This trace is incomplete: it was cut off, damaged, or is still being written. The report covers the part that is whole.".into()),
        Some(Ending::Interrupted) => Some("This trace is incomplete: the run was cut off with Ctrl-C.".into()),
        Some(Ending::Exception(name)) => Some(format!("The program ended with {}, which is not an out-of-memory error.", code(name))),
        _ => None,
    };
    let origin = match digest.environment.origin {
        Origin::Hooks => None,
        Origin::History => Some(
            "This was recorded through PyTorch's memory history, which has no CPU tensors, shapes or modules.",
        ),
        Origin::Snapshot => Some(
            "A PyTorch snapshot shows where memory was allocated. Recording with `whyoom run` would add who holds it, graphs, shapes and modules.",
        ),
        Origin::Profiler => Some(
            "A profiler trace has sizes and operators. Recording with `whyoom run` would add who holds the memory, your lines, graphs and shapes.",
        ),
    };
    ending.into_iter().chain(origin.map(String::from)).collect()
}

/// `` `train.py:12` `total += loss` ``
pub fn line(frame: &Frame) -> String {
    if frame.source.is_empty() {
        code(&frame.label())
    } else {
        format!("{} {}", code(&frame.label()), code(&frame.source))
    }
}

/// A finding's line, holder, fix and saving, each with its label.
pub fn particulars(finding: &Finding) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    lines.extend(finding.locations.first().map(|first| ("Line", line(first))));
    lines.extend(finding.holder.as_ref().map(|holder| ("Holder", code(holder))));
    lines.push(("Fix", finding.fix.clone()));
    lines.extend(
        finding
            .saves
            .filter(|&saves| saves >= 4096)
            .map(|saves| ("Saves", format!("about {}", size(saves)))),
    );
    lines
}

pub fn evidence(finding: &Finding) -> Vec<String> {
    let related =
        finding.locations.iter().skip(1).take(2).map(|frame| format!("See also {}", line(frame)));
    finding.evidence.iter().cloned().chain(related).collect()
}

fn write_finding(finding: &Finding, out: &mut Document) {
    let severity = if finding.severity == Severity::Problem { "Problem" } else { "Advice" };
    out.heading(format!(
        "{severity}: {} ({}, {})",
        finding.title,
        finding.kind.name(),
        finding.device
    ));
    out.text(&finding.summary);
    out.labelled(particulars(finding));
    if let Some(edit) = &finding.edit {
        out.0.push(Part::Code(format!(
            "- {}\n+ {}",
            edit.before,
            edit.after.replace('\n', "\n+ ")
        )));
    }
    out.bullets(evidence(finding));
}

fn write_breakdown(digest: &Digest, device: &DeviceDigest, out: &mut Document) {
    let (moment, what) = (device.worst(), if device.oom.is_some() { "OOM" } else { "peak" });
    out.heading(format!("Memory on {} at the {what}", device.device));
    out.text(format!("{} allocated, {}.", size(moment.allocated), words::when(digest, moment)));
    let portions = portions(device, moment);
    let total: u64 = portions.iter().map(|portion| portion.bytes).sum();
    let shown = portions.into_iter().filter(|portion| portion.bytes > total / 1000);
    out.table(
        ["What", "Size", "Share"],
        shown.map(|portion| [portion.name, size(portion.bytes), percent(portion.bytes, total)]),
    );
    let holders = moment
        .holders
        .iter()
        .filter_map(|share| Some((share, share.holder.as_ref()?)))
        .filter(|(share, _)| share.bytes > moment.allocated / 50);
    let through = |holder: &crate::digest::Holder| {
        if holder.through_graph { ", through its graph" } else { "" }
    };
    out.table(
        ["Held by", "Size"],
        holders.take(4).map(|(share, holder)| {
            [format!("{}{}", code(&holder.path), through(holder)), size(share.bytes)]
        }),
    );
    if moment.holders.is_empty() {
        out.table(
            ["Allocated at", "Size"],
            moment
                .sites
                .iter()
                .take(5)
                .map(|share| [code(&share.place.label()), size(share.bytes)]),
        );
    }
}
