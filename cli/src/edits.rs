//! Asks the edit engine for each finding's edit. The engine is in Python, whose parser it needs.
//! This side gives it what the trace shows.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use whyoom_model::{
    digest::Frame,
    facts,
    ledger::{self, Change},
    run::Run,
};
use whyoom_report::{EditKind, Finding, Report, words};
use whyoom_trace::{Fact, SafeEdit, SourceLine};

use crate::{files, host::Host, terminal::Result};

#[derive(Clone, Serialize, Deserialize)]
pub struct Edit {
    pub file: PathBuf,
    /// As the trace spells it.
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
    /// What only the engine reads: ranges of text, and a checksum of the file.
    replacements: Value,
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

fn ask<T: DeserializeOwned>(host: &dyn Host, function: &str, request: Value) -> Result<T> {
    let answer = host.edit_engine(function, &request.to_string())?;
    serde_json::from_str::<Result<T>>(&answer).map_err(|error| error.to_string())?
}

/// A trace may be a stranger's, so files to be edited must be under the working folder. If the caller
/// `only_reads`, they may be anywhere, provided that they have the recorded checksums.
pub fn propose(
    host: &dyn Host,
    run: &Run,
    findings: &[Finding],
    only_reads: bool,
) -> Result<Proposals> {
    let (digest, catalog) = (&run.digest, &run.stages.catalog);
    let lines = |frames: &[Frame]| -> Vec<(String, u32)> {
        frames.iter().map(|frame| (frame.file.to_string(), frame.line)).collect()
    };
    let finding = |it: &Finding| {
        // Finding the peak's stack replays the trace, and only a `del` needs it.
        let peak =
            if it.edit_kind == Some(EditKind::Delete) { peak_stack(run, it) } else { Vec::new() };
        json!({
            "edit": it.edit_kind, "path": it.path.parts, "is_measured": it.is_measured(),
            "lines": it.locations, "callers": it.callers, "through_graph": it.is_held_through_graph,
            "peak": lines(&peak),
        })
    };
    let sites = facts!(catalog, Graph).flat_map(|graph| &graph.groups).map(|group| group.site);
    let stacks = sites.collect::<BTreeSet<_>>().into_iter().map(|site| lines(&catalog.stack(site)));
    let checksums = facts!(catalog, Checksum).map(|it| (&*it.file, it.crc32));
    ask(
        host,
        "propose",
        json!({
            "only_reads": only_reads,
            "script": digest.environment.script,
            "checksums": checksums.collect::<BTreeMap<_, _>>(),
            "findings": findings.iter().map(finding).collect::<Vec<_>>(),
            "backward_sites": digest.autograd.calls.len(),
            "trained_lines": run.stages.trained_lines(),
            "graph_stacks": stacks.collect::<BTreeSet<_>>(),
        }),
    )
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

/// The files with all of the edits made. `None` if two edits touch each other.
pub fn combine(host: &dyn Host, edits: &[&Edit]) -> Result<Option<Vec<EditedFile>>> {
    ask(host, "combine", json!(edits))
}

/// Gives a run the safe edits that its report shows, if its trace has none yet and its source is at
/// hand. Returns whether it did.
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

/// For a run that has just been recorded here. Its safe edits are added to its trace too, so that
/// the page and a post can show them.
pub fn add_safe_ones(host: &dyn Host, trace: &Path, run: &mut Run) {
    // The recorder locks a trace for as long as it writes it.
    let is_closed = || std::fs::File::open(trace).is_ok_and(|file| file.try_lock_shared().is_ok());
    if find_safe_ones(host, run) && trace.is_file() && is_closed() {
        let facts: Vec<Fact> = run.digest.safe_edits.iter().cloned().map(Fact::SafeEdit).collect();
        files::append_facts(trace, &facts);
    }
}
