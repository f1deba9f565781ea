//! A finding: a cause, with its sizes, its lines of source and how much it matters.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::{Digest, Evidence, Frame, Holder, Place, ratio};
use whyoom_trace::{Device, Position};

use crate::{
    case::Case,
    cause::{Cause, Kind},
};

/// A saving is a problem, and not mere advice, from this share of the peak.
pub const PROBLEM_SHARE: f64 = 0.2;
/// A problem must also save this much. Nobody runs out of memory for less.
pub const PROBLEM_BYTES: u64 = 1 << 20;
/// Below this share of the peak, a saving is not worth the reader's time.
pub const ADVICE_SHARE: f64 = 0.05;
/// Nor is a saving below this size.
pub const ADVICE_BYTES: u64 = PROBLEM_BYTES / 4;
const MOST_LOCATIONS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Problem,
    #[default]
    Advice,
}

#[derive(Clone)]
pub struct Finding<'a> {
    pub case: Case<'a>,
    pub cause: Cause<'a>,
    pub severity: Severity,
    pub evidence: Evidence,
    /// The size of the memory that the finding is about.
    pub bytes: u64,
    pub holder: Option<&'a Holder>,
    /// The line to change comes first.
    pub locations: Vec<Frame>,
    /// By how much the fix would lower the peak.
    pub saves: Option<u64>,
    pub forecast: Option<Forecast>,
    /// Where on the timeline to look.
    pub position: Position,
}

/// The step and the epoch in which growth would fill the device. Both count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    pub step: u64,
    pub epoch: Option<u64>,
}

impl<'a> Finding<'a> {
    /// A measured finding at the device's OOM or peak. Rules add the holder, lines and saving.
    pub(crate) fn new(case: Case<'a>, cause: Cause<'a>, severity: Severity, bytes: u64) -> Self {
        Finding {
            case,
            cause,
            severity,
            evidence: Evidence::Measured,
            bytes,
            holder: None,
            locations: Vec::new(),
            saves: None,
            forecast: None,
            position: case.device.worst().position,
        }
    }

    /// A finding about something that the program's author cannot have meant. `None` if it saves
    /// too little to mention.
    pub(crate) fn mistake(
        case: Case<'a>,
        cause: Cause<'a>,
        bytes: u64,
        saves: u64,
    ) -> Option<Self> {
        let severity = Severity::of_saving(case, saves)?.unless_ample_room(case);
        Some(Finding { saves: Some(saves), ..Finding::new(case, cause, severity, bytes) })
    }

    /// A finding about something that a sound program may well do. It is reported only if memory is
    /// short or the saving is large. It is advice, and the accounting pass makes it a problem if
    /// the run needs its saving to fit.
    pub(crate) fn by_design(
        case: Case<'a>,
        cause: Cause<'a>,
        bytes: u64,
        saves: u64,
    ) -> Option<Self> {
        let is_worth_reporting = case.falls_short() || ratio(saves, case.demand()) >= PROBLEM_SHARE;
        let found = Finding::mistake(case, cause, bytes, saves).filter(|_| is_worth_reporting)?;
        Some(Finding { severity: Severity::Advice, ..found })
    }

    /// Whether it is about the host's memory as a whole, and not about a device's tensors.
    pub fn is_about_host(&self) -> bool {
        use Cause::*;
        matches!(self.cause, HostLeak(..) | HostFull(_) | CopiedByWorkers(_) | HostGarbage(_))
    }

    pub fn device(&self) -> Device {
        if self.is_about_host() { Device::Cpu } else { self.case.device.device }
    }

    pub fn kind(&self) -> Kind {
        self.cause.kind()
    }

    pub fn is_problem(&self) -> bool {
        self.severity == Severity::Problem
    }

    /// Whether it is tensors that pile up until any device is full.
    pub fn is_leak(&self) -> bool {
        matches!(self.cause, Cause::Growth(..)) && self.is_problem()
    }

    pub fn bytes_per_step(&self) -> Option<u64> {
        match self.cause {
            Cause::Growth(growth, _) => Some(growth.bytes_per_step),
            Cause::HostLeak(_, climb) => Some(climb.bytes_per_step()),
            _ => None,
        }
    }
}

impl Forecast {
    pub(crate) fn at(digest: &Digest, step: u64) -> Self {
        let epoch =
            digest.steps_per_epoch.map(|length| (step as f64 / length.max(1.0)).ceil() as u64);
        Forecast { step, epoch }
    }
}

impl Severity {
    /// How much a saving matters, or `None` if it is too small to mention.
    pub(crate) fn of_saving(case: Case, saves: u64) -> Option<Severity> {
        let share = ratio(saves, case.device.peak_allocated.max(saves));
        if share >= PROBLEM_SHARE && saves >= PROBLEM_BYTES {
            Some(Severity::Problem)
        } else if share >= ADVICE_SHARE && saves >= ADVICE_BYTES {
            Some(Severity::Advice)
        } else {
            None
        }
    }

    /// Lowers the severity to advice where the device has ample room. It is for findings that do
    /// not get worse with time.
    pub(crate) fn unless_ample_room(self, case: Case) -> Severity {
        if case.has_ample_room() { Severity::Advice } else { self }
    }
}

/// The first few distinct lines among `frames`.
pub fn locations<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> Vec<Frame> {
    let mut lines: Vec<Frame> = Vec::new();
    for frame in frames {
        if lines.len() < MOST_LOCATIONS && !lines.iter().any(|known| known.is_same_line(frame)) {
            lines.push(frame.clone());
        }
    }
    lines
}

/// The likeliest line that writes to the holder, then the lines that allocate what it holds, then
/// its other writers.
pub fn holder_then_place(holder: Option<&Holder>, place: Option<&Place>) -> Vec<Frame> {
    let writes = holder.map_or(&[][..], |holder| &holder.writes);
    let allocating = place
        .into_iter()
        .flat_map(|place| place.outside_model().into_iter().chain(place.innermost()));
    locations(writes.iter().take(1).chain(allocating).chain(writes))
}
