//! Verdicts. Each kind has a file, and reads only the digest.

mod carry_over;
mod does_not_fit;
mod edits;
mod fragmentation;
mod grad_in_eval;
mod graph_retained;
mod growth;
mod outside_pytorch;
mod reference_cycle;
mod spike;
mod tensors_accumulated;
mod wasteful;
mod workspace;

use serde::{Deserialize, Serialize};
use whyoom_trace::{Device, Position};

pub(crate) use self::growth::is_leak;
use crate::{
    digest::{DeviceDigest, Digest, Frame, Holder, Place},
    words,
};

type Rule = fn(&Case, &[Finding]) -> Vec<Finding>;

/// Causes before their symptoms. A rule sees what the earlier ones found, and stays quiet about
/// what they explain.
const RULES: [Rule; 11] = [
    graph_retained::find,
    reference_cycle::find,
    tensors_accumulated::find,
    grad_in_eval::find,
    outside_pytorch::find,
    workspace::find,
    fragmentation::find,
    spike::find,
    carry_over::find,
    does_not_fit::find,
    wasteful::find,
];

/// The holder of memory that no tensor has.
const CACHE: &str = "the caching allocator";

/// A saving is a problem, and not mere advice, from this share of the peak.
const MARKED_SHARE: f64 = 0.2;
/// And from this size. Below it nobody runs out of memory.
const MARKED_BYTES: u64 = 1 << 20;
/// Below this share of the peak, a saving is not worth the reader's time.
const NOTABLE_SHARE: f64 = 0.05;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    GraphRetained,
    TensorsAccumulated,
    GradInEval,
    ReferenceCycle,
    Spike,
    CarryOver,
    DoesNotFit,
    Fragmentation,
    OutsidePytorch,
    Workspace,
    #[default]
    Wasteful,
}

impl Kind {
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    /// Whether a projection can tell what fixing it would do.
    pub fn has_lever(self) -> bool {
        self.is_growth() || matches!(self, Kind::GradInEval | Kind::CarryOver)
    }

    pub fn is_growth(self) -> bool {
        matches!(self, Kind::GraphRetained | Kind::TensorsAccumulated | Kind::ReferenceCycle)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Problem,
    #[default]
    Advice,
}

/// Sentences mark text from the trace with backticks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    pub device: String,
    pub title: String,
    pub bytes: u64,
    pub bytes_per_step: Option<u64>,
    pub holder: Option<String>,
    /// The line to change comes first.
    pub locations: Vec<Frame>,
    pub summary: String,
    pub fix: String,
    pub edit: Option<Edit>,
    /// By how much the fix would lower the peak.
    pub saves: Option<u64>,
    pub evidence: Vec<String>,
    pub forecast: Option<Forecast>,
    /// Where on the timeline to look.
    pub position: Option<Position>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub before: String,
    pub after: String,
}

/// When growth fills the device. Both count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    pub step: u64,
    pub epoch: Option<u64>,
}

impl Forecast {
    pub fn describe(&self, capacity: u64) -> String {
        let epoch = self
            .epoch
            .map_or(String::new(), |epoch| format!(", in epoch {}", words::number(epoch)));
        format!(
            "At this rate, {} is full at step {}{epoch}.",
            words::size(capacity),
            words::number(self.step)
        )
    }
}

/// One device of one run, to be judged.
pub(crate) struct Case<'a> {
    pub digest: &'a Digest,
    pub device: &'a DeviceDigest,
    pub capacity: Option<u64>,
}

impl<'a> Case<'a> {
    /// The user's `capacity` is for the GPUs, or for the CPU in a run without any.
    pub fn new(digest: &'a Digest, device: &'a DeviceDigest, capacity: Option<u64>) -> Self {
        let applies = device.device != Device::Cpu || digest.devices.len() == 1;
        let capacity =
            capacity.or(digest.environment.capacity).filter(|_| applies).or(device.capacity);
        Case { digest, device, capacity }
    }

    /// At the OOM or the peak: a neighbour that had left by then took nothing away.
    pub fn outside(&self) -> u64 {
        self.device.outside_at(self.device.worst().position)
    }

    /// The least that PyTorch needed: after an OOM, the true figure is unknown.
    pub fn needed(&self) -> u64 {
        let at_oom = self.device.oom.as_ref().map_or(0, |oom| oom.moment.allocated + oom.requested);
        at_oom.max(self.device.peak_allocated)
    }

    fn exceeds_capacity(&self) -> bool {
        self.capacity.is_some_and(|capacity| self.needed() + self.outside() > capacity)
    }

    /// How much a saving matters, or `None` if it does not.
    fn severity_of(&self, saves: u64) -> Option<Severity> {
        let share = words::ratio(saves, self.device.peak_allocated);
        match () {
            () if share >= MARKED_SHARE && saves >= MARKED_BYTES => Some(Severity::Problem),
            () if share >= NOTABLE_SHARE && saves >= MARKED_BYTES / 4 => Some(Severity::Advice),
            () => None,
        }
    }

    fn finding(&self, kind: Kind, severity: Severity, title: &str) -> Finding {
        let (device, position) =
            (self.device.device.to_string(), Some(self.device.worst().position));
        // Every finding names a holder. The rule's own replaces this one.
        let holder = self.device.worst().holders.first().and_then(|share| path(&share.holder));
        Finding {
            kind,
            severity,
            device,
            title: title.into(),
            holder,
            position,
            ..Finding::default()
        }
    }
}

/// The findings of a run, most important first.
pub fn find(digest: &Digest, capacity: Option<u64>) -> Vec<Finding> {
    let mut all = Vec::new();
    for (rank, device) in digest.devices.iter().enumerate() {
        let (case, mut found) = (Case::new(digest, device, capacity), Vec::new());
        for rule in RULES {
            found.extend(rule(&case, &found));
        }
        // Beside a GPU, only the host's leaks and failures matter.
        let is_host = rank > 0 && device.device == Device::Cpu && device.oom.is_none();
        found.retain(|one| {
            !is_host
                || (one.kind.is_growth()
                    && one.bytes >= MARKED_BYTES
                    && one.severity == Severity::Problem)
        });
        all.extend(found.into_iter().map(|one| (rank, weight(&case, &one), one)));
    }
    all.sort_by_key(|(rank, weight, one)| (one.severity, *rank, *weight));
    all.into_iter().map(|(.., one)| one).collect()
}

/// Growth that matters comes first, largest first. Growth of next to nothing comes last.
fn weight(case: &Case, finding: &Finding) -> (u8, u64) {
    match finding.kind.is_growth() {
        true if case.severity_of(finding.bytes).is_some()
            && words::ratio(finding.bytes, case.needed()) >= NOTABLE_SHARE =>
        {
            (0, u64::MAX - finding.bytes)
        }
        true => (2, u64::MAX - finding.bytes),
        false => (1, 0),
    }
}

/// Whether an earlier finding accounts for much of the peak.
fn is_explained(case: &Case, found: &[Finding]) -> bool {
    let marked = |one: &Finding| words::ratio(one.bytes, case.needed()) >= MARKED_SHARE;
    found
        .iter()
        .any(|one| one.severity == Severity::Problem && (marked(one) || !one.kind.is_growth()))
}

fn path(holder: &Option<Holder>) -> Option<String> {
    holder.as_ref().map(|holder| holder.path.clone())
}

/// The first few different lines.
fn locations<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> Vec<Frame> {
    let mut lines: Vec<Frame> = Vec::new();
    for frame in frames {
        if lines.len() < 4
            && !lines.iter().any(|known| (&known.file, known.line) == (&frame.file, frame.line))
        {
            lines.push(frame.clone());
        }
    }
    lines
}

/// The line that writes to the holder, then those that allocate what it holds.
fn holder_then_place(holder: &Option<Holder>, place: Option<&Place>) -> Vec<Frame> {
    let writes = holder.as_ref().map_or(&[][..], |holder| &holder.writes);
    let allocating = place
        .into_iter()
        .flat_map(|place| place.outside_model().into_iter().chain(place.innermost()));
    locations(writes.iter().take(1).chain(allocating).chain(writes))
}
