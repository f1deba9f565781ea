//! A finding in words.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::{Evidence, Frame};
use whyoom_rules::{Forecast, Kind, Severity};
use whyoom_trace::{Device, Path, Position};

use crate::{
    document::{Document, Part},
    edit::{Edit, EditKind},
    words::{self, code, line, size},
};

/// A saving of less than one page of memory is not mentioned.
const SMALLEST_SAVING: u64 = 4096;

/// A finding as the report shows it. In its sentences, backticks mark text from the trace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    pub evidence_level: Evidence,
    pub device: Device,
    pub title: String,
    pub bytes: u64,
    pub bytes_per_step: Option<u64>,
    /// For a server, at the pace of its requests.
    pub bytes_per_hour: Option<u64>,
    pub holder: Option<String>,
    /// The line to change comes first.
    pub locations: Vec<Frame>,
    pub summary: String,
    pub fix: String,
    /// A plan, if one is found, replaces the fix.
    pub follows_plan: bool,
    /// Only one that was shown to be safe.
    pub edit: Option<Edit>,
    /// What `whyoom fix` is to try, and the holder that it is about.
    pub edit_kind: Option<EditKind>,
    pub path: Path,
    pub is_held_through_graph: bool,
    /// The user's frames where the memory was made, innermost first.
    pub callers: Vec<Frame>,
    /// By how much the fix would lower the peak.
    pub saves: Option<u64>,
    /// The device's peak, if the run showed all of it and the saving comes off that.
    pub whole_peak: Option<u64>,
    pub evidence: Vec<String>,
    pub forecast: Option<Forecast>,
    /// A server's growth by the hour, and the forecast, as sentences.
    pub outlook: Option<String>,
    /// Where on the timeline to look.
    pub position: Position,
}

impl Finding {
    pub fn is_measured(&self) -> bool {
        self.evidence_level == Evidence::Measured
    }

    /// Whether it is tensors that pile up, and that the program does not need.
    pub(crate) fn is_growing_leak(&self) -> bool {
        self.kind.is_growth() && self.severity == Severity::Problem
    }

    /// `Problem`, `Advice` or `Inferred advice`.
    pub fn weight(&self) -> &'static str {
        match (self.severity, self.evidence_level) {
            (Severity::Problem, _) => "Problem",
            (_, Evidence::Measured) => "Advice",
            _ => "Inferred advice",
        }
    }

    pub fn summary_with_outlook(&self) -> String {
        words::sentences([Some(self.summary.clone()), self.outlook.clone()])
    }

    /// Its line and its holder, each with its label.
    pub fn whereabouts(&self) -> Vec<(&'static str, String)> {
        let mut lines = Vec::new();
        lines.extend(self.locations.first().map(|first| ("Line", line(first))));
        lines.extend(self.holder.as_ref().map(|holder| ("Held by", code(holder))));
        lines
    }

    /// The same, and then its fix and its saving.
    pub fn particulars(&self) -> Vec<(&'static str, String)> {
        let mut lines = self.whereabouts();
        lines.push(("What to do", self.fix.clone()));
        lines
            .extend(self.notable_saving().map(|saves| ("Saves", format!("about {}", size(saves)))));
        lines
    }

    pub(crate) fn notable_saving(&self) -> Option<u64> {
        self.saves.filter(|&saves| saves >= SMALLEST_SAVING)
    }

    /// Whether its edit is at another line than its first, so that the diff must name the place.
    fn is_edited_elsewhere(&self) -> bool {
        let first = self.locations.first().map(Frame::label);
        self.edit.as_ref().is_some_and(|edit| first.as_ref() != Some(&edit.at))
    }

    /// The evidence, and then the related lines.
    pub fn details(&self) -> Vec<String> {
        let related =
            self.locations.iter().skip(1).take(2).map(|frame| format!("See also {}", line(frame)));
        self.evidence.iter().cloned().chain(related).collect()
    }

    /// With `names_device`, for a run that has several.
    pub fn heading(&self, names_device: bool) -> String {
        let device = if names_device { format!(", {}", self.device) } else { String::new() };
        format!("{}: {} ({}{device})", self.weight(), self.title, words::kind(self.kind))
    }

    pub(crate) fn patch(&self) -> Option<Part> {
        self.diff().map(Part::Code)
    }

    /// Its edit, as a diff.
    pub fn diff(&self) -> Option<String> {
        let edit = self.edit.as_ref()?;
        let place =
            if self.is_edited_elsewhere() { format!("@@ {} @@\n", edit.at) } else { String::new() };
        // Lines that stay are shown once, with no sign.
        let (before, after): (Vec<&str>, Vec<&str>) =
            (edit.before.lines().collect(), edit.after.lines().collect());
        let same = before.iter().zip(&after).take_while(|(old, new)| old == new).count();
        let signed = [("  ", &before[..same]), ("- ", &before[same..]), ("+ ", &after[same..])];
        let lines = signed
            .iter()
            .flat_map(|(sign, lines)| lines.iter().map(move |line| format!("{sign}{line}\n")));
        Some(place + &lines.collect::<String>())
    }

    pub(crate) fn write(&self, names_device: bool, out: &mut Document) {
        out.heading(self.heading(names_device));
        out.text(self.summary_with_outlook());
        out.labelled(self.particulars());
        out.0.extend(self.patch());
        out.bullets(self.details());
    }
}
