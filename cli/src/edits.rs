//! Asks the edit engine for each finding's edit, and tells it what the trace shows.
//!
//! The engine is `whyoom._source.edits`, and is the only code that makes edits. It is in Python
//! because it needs Python's parser.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use whyoom_model::{
    digest::Frame,
    facts,
    ledger::{self, Change},
    run::Run,
};
use whyoom_report::{EditKind, Finding, Report, words};
use whyoom_rules::Severity;
use whyoom_trace::{Fact, Part, SafeEdit, SourceLine};

use crate::{files, host::Host, terminal::Result};

#[derive(Clone, Serialize, Deserialize)]
pub struct Edit {
    pub file: PathBuf,
    /// The file's path on the machine that recorded the trace.
    pub recorded_file: String,
    pub line: u32,
    /// Such as "adds .detach()".
    pub what: String,
    /// Why it may change results. Empty if it cannot.
    pub risk: String,
    /// The lines that change, without the indentation that they share. Empty if they hold a string
    /// of several lines.
    pub before: Vec<String>,
    pub after: Vec<String>,
    replacements: Replacements,
}

/// The change itself. Only the engine reads it, when it is asked to [`combine`] edits.
#[derive(Clone, Serialize, Deserialize)]
struct Replacements {
    /// Of the file as it was when the edit was proposed.
    crc32: u32,
    /// The start and the end of each range of characters, and the text that replaces it.
    ranges: Vec<(usize, usize, String)>,
}

/// A file and a line number.
type Place = (String, u32);

/// `whyoom._source.edits.request` has the same types in Python.
#[derive(Serialize)]
struct ProposalRequest<'a> {
    /// No file will be written. See [`propose`].
    only_reads: bool,
    script: &'a str,
    /// Of each source file that was seen to run, as it was then.
    checksums: BTreeMap<&'a str, u32>,
    findings: Vec<FindingRequest<'a>>,
    /// How many places in the program were seen to call backward.
    backward_sites: usize,
    /// The lines that made part of a graph which backward then ran.
    trained_lines: BTreeSet<Place>,
    /// The stack of each place that made a node of a recorded graph.
    graph_stacks: BTreeSet<Vec<Place>>,
}

#[derive(Serialize)]
struct FindingRequest<'a> {
    /// The kind of edit that would fix it, if there is one.
    edit: Option<EditKind>,
    /// The way from a variable to the tensors.
    path: &'a [Part],
    /// False if the finding is only inferred, which makes any edit for it unsafe.
    is_measured: bool,
    /// The variable holds the memory through an autograd graph, and not directly.
    through_graph: bool,
    /// The lines that the finding blames, the likeliest first.
    lines: &'a [Frame],
    /// The calls that led to those lines, the innermost first.
    callers: &'a [Frame],
    /// The stack at the peak. It is sent only for edits that free something, which must come
    /// before the peak.
    peak: Vec<Place>,
}

#[derive(Deserialize)]
pub struct Proposals {
    /// The program's script, if it is under the working folder.
    pub script: Option<PathBuf>,
    /// One for each finding.
    pub edits: Vec<Option<Edit>>,
}

#[derive(Deserialize)]
pub struct EditedFile {
    pub path: PathBuf,
    pub original: Vec<u8>,
    pub edited: Vec<u8>,
    /// As `git apply` takes it.
    pub patch: Vec<u8>,
}

fn ask<T: DeserializeOwned>(
    host: &dyn Host,
    function: &str,
    request: &impl Serialize,
) -> Result<T> {
    let request = serde_json::to_string(request).map_err(|error| error.to_string())?;
    let answer = host.edit_engine(function, &request)?;
    serde_json::from_str::<Result<T>>(&answer).map_err(|error| error.to_string())?
}

/// Finds an edit for each finding.
///
/// A trace may be a stranger's, so a file that is to be edited must be under the working folder. If
/// the caller `only_reads`, the file may be anywhere, provided that it has the recorded checksum.
pub fn propose<'a>(
    host: &dyn Host,
    run: &Run,
    findings: &'a [Finding],
    only_reads: bool,
) -> Result<Proposals> {
    let (digest, catalog) = (&run.digest, &run.stages.catalog);
    let lines = |frames: &[Frame]| -> Vec<Place> {
        frames.iter().map(|frame| (frame.file.to_string(), frame.line)).collect()
    };
    let finding = |finding: &'a Finding| FindingRequest {
        edit: finding.edit_kind,
        path: &finding.path.parts,
        is_measured: finding.is_measured(),
        through_graph: finding.is_held_through_graph,
        lines: &finding.locations,
        callers: &finding.callers,
        // Finding the peak's stack replays the trace, and few edits need it.
        peak: match finding.edit_kind {
            Some(EditKind::Delete | EditKind::ClearFrames) => lines(&peak_stack(run, finding)),
            _ => Vec::new(),
        },
    };
    let sites = facts!(catalog, Graph).flat_map(|graph| &graph.groups).map(|group| group.site);
    let stacks = sites.collect::<BTreeSet<_>>().into_iter().map(|site| lines(&catalog.stack(site)));
    let request = ProposalRequest {
        only_reads,
        script: &digest.environment.script,
        checksums: facts!(catalog, Checksum).map(|it| (&*it.file, it.crc32)).collect(),
        findings: findings.iter().map(finding).collect(),
        backward_sites: digest.autograd.calls.len(),
        trained_lines: run.stages.trained_lines(),
        graph_stacks: stacks.collect(),
    };
    ask(host, "propose", &request)
}

/// The frames that were running at the peak. Empty if a thinned trace lacks that moment.
fn peak_stack(run: &Run, finding: &Finding) -> Vec<Frame> {
    let Some(device) = run.digest.devices.iter().find(|it| it.device == finding.device) else {
        return Vec::new();
    };
    if let Some(oom) = &device.oom {
        return oom.place.frames.clone();
    }
    let (peak, mut site) = (device.peak.position, None);
    let _ = ledger::replay(run.trace(), peak.saturating_sub(1)..peak, |_, change, _| {
        if let Change::Alloc { block, .. } = change {
            site = Some(block.site);
        }
    });
    site.map(|site| run.stages.catalog.stack(site)).unwrap_or_default()
}

/// Returns the contents of the files with all the edits made, or `None` if two edits overlap.
pub fn combine(host: &dyn Host, edits: &[&Edit]) -> Result<Option<Vec<EditedFile>>> {
    ask(host, "combine", &edits)
}

/// The edits to make, by their indices in `proposed`: each that overlaps no earlier one.
pub fn choose<'a>(
    host: &dyn Host,
    proposed: &'a [Option<Edit>],
    with_unsafe: bool,
) -> Result<BTreeMap<usize, &'a Edit>> {
    let mut chosen = BTreeMap::new();
    for (index, edit) in proposed.iter().enumerate() {
        let Some(edit) = edit.as_ref().filter(|it| with_unsafe || it.risk.is_empty()) else {
            continue;
        };
        let together: Vec<&Edit> = chosen.values().copied().chain([edit]).collect();
        if combine(host, &together)?.is_some() {
            chosen.insert(index, edit);
        }
    }
    Ok(chosen)
}

/// Finds the safe edits that a run's report shows, if the trace has none yet and the source is on
/// this machine. Returns whether it added any to `run`.
pub fn find_safe_ones(host: &dyn Host, run: &mut Run) -> bool {
    if !run.digest.safe_edits.is_empty() || facts!(run.stages.catalog, Checksum).next().is_none() {
        return false;
    }
    let findings = Report::new(&run.digest, None).findings;
    let is_wanted = findings.iter().any(|it| it.edit_kind.is_some());
    // Without edits, the report still says in words what to do.
    let Some(Ok(proposals)) = is_wanted.then(|| propose(host, run, &findings, true)) else {
        return false;
    };
    let record = |(finding, edit): (&Finding, Option<Edit>)| {
        let first = finding.locations.first()?;
        let place =
            |file: &str, line| SourceLine { file: file.into(), line, ..SourceLine::default() };
        let kind = words::kind(finding.kind).as_str().into();
        let none =
            SafeEdit { kind, finding_at: place(&first.file, first.line), ..SafeEdit::default() };
        let Some(edit) = edit.filter(|it| it.risk.is_empty()) else { return Some(none) };
        let code = |lines: &[String]| lines.iter().map(|line| line.as_str().into()).collect();
        let at = place(&edit.recorded_file, edit.line);
        Some(SafeEdit { at, before: code(&edit.before), after: code(&edit.after), ..none })
    };
    run.digest.safe_edits = findings.iter().zip(proposals.edits).filter_map(record).collect();
    true
}

/// Like [`find_safe_ones`], for a run that has just been recorded here. It also appends the edits
/// to the trace's file, so that the page and a post can show them without the source.
pub fn add_safe_ones(host: &dyn Host, trace: &Path, run: &mut Run) {
    // The recorder locks a trace for as long as it writes it.
    let is_closed = || std::fs::File::open(trace).is_ok_and(|file| file.try_lock_shared().is_ok());
    if find_safe_ones(host, run) && trace.is_file() && is_closed() {
        let facts: Vec<Fact> = run.digest.safe_edits.iter().cloned().map(Fact::SafeEdit).collect();
        files::append_facts(trace, &facts);
    }
}

/// The files as `whyoom fix --apply` would leave them, if that mends a problem.
pub fn safe_ones_for_problems(host: &dyn Host, run: &Run) -> Option<Vec<EditedFile>> {
    let findings = Report::new(&run.digest, None).findings;
    let proposed = propose(host, run, &findings, false).ok()?.edits;
    let chosen = choose(host, &proposed, false).ok()?;
    let mends_problem = chosen.keys().any(|&index| findings[index].severity == Severity::Problem);
    combine(host, &Vec::from_iter(chosen.into_values())).ok()?.filter(|_| mends_problem)
}
