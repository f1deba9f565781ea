//! Where a run stands, in the few figures and sentences that fit one screen.

use whyoom_model::{digest::Digest, live_set::LiveSet, run::Run};
use whyoom_rules::{Case, Forecast};
use whyoom_trace::{Device, Ending, Result, text::printable};

use crate::{
    finding::Finding,
    report::Report,
    words::{self, count, duration, number, size},
};

/// A holder of less than the peak divided by this is not listed.
const SMALLEST_HOLDER_DIVISOR: u64 = 1000;

#[derive(Clone, Default)]
pub struct Status {
    /// Such as "running" or "ran out of memory".
    pub state: &'static str,
    /// Such as "120 steps in 42 seconds".
    pub progress: String,
    pub is_running: bool,
    pub steps: u64,
    /// The device that matters most, once there is one. The next figures are its own.
    pub device: Option<Device>,
    pub allocated: u64,
    pub peak: u64,
    /// What PyTorch may use.
    pub room: Option<u64>,
    pub seconds_left: Option<u64>,
    /// When the device will be full, as a sentence.
    pub time_left: Option<String>,
    /// Each with its bytes, at the peak of the last whole step.
    pub holders: Vec<(String, u64)>,
    pub report: Report,
}

impl Status {
    pub fn new(run: &Run, capacity: Option<u64>) -> Result<Self> {
        let (digest, report) = (&run.digest, Report::new(&run.digest, capacity));
        let status = Status {
            state: state(digest),
            progress: progress(digest),
            is_running: digest.is_running,
            steps: digest.steps,
            ..Status::default()
        };
        let Some(device) = digest.devices.first() else { return Ok(Status { report, ..status }) };
        let last_whole = device.steps.iter().rev().nth(1).filter(|_| digest.is_running);
        let holders = match last_whole {
            Some(step) => LiveSet::at(&run.stages, device.device, step.peak_at)?.moment().holders,
            None => device.worst().holders.clone(),
        };
        let large =
            holders.iter().filter(|it| it.bytes >= device.peak_allocated / SMALLEST_HOLDER_DIVISOR);
        let named = large.filter_map(|group| {
            let holder = group.holder.as_ref()?;
            let graph = if holder.through_graph { ", through its graph" } else { "" };
            Some((printable(&words::path(&holder.path)) + graph, group.bytes))
        });
        Ok(Status {
            device: Some(device.device),
            allocated: device.allocated_at_end,
            peak: device.peak_allocated,
            room: Case::new(digest, device, capacity).room(),
            seconds_left: filling(digest, &report).and_then(|(_, it)| seconds_until(digest, it)),
            time_left: time_left(digest, &report),
            holders: named.collect(),
            report,
            ..status
        })
    }

    /// Such as "peak 3.10 GiB of 7.50 GiB on cuda:0".
    pub fn peak_in_words(&self) -> String {
        let room = self.room.map(|room| format!(" of {}", size(room))).unwrap_or_default();
        let peak = |device| format!("peak {}{room} on {device}", size(self.peak));
        self.device.map_or("no tensor yet".into(), peak)
    }
}

fn state(digest: &Digest) -> &'static str {
    match digest.ending.as_ref().map(|end| end.ending) {
        None if digest.is_running => "running",
        None => "cut off",
        Some(Ending::Finished) => "finished",
        Some(Ending::OutOfMemory) => "ran out of memory",
        Some(_) if digest.has_failed() => "crashed",
        Some(_) => "stopped",
    }
}

/// Such as "running, 120 steps in 42 seconds".
pub fn heading(digest: &Digest) -> String {
    format!("{}, {}", state(digest), progress(digest))
}

fn progress(digest: &Digest) -> String {
    format!(
        "{} in {}",
        count(digest.steps, words::step_noun(digest)),
        duration(digest.millis() / 1000)
    )
}

/// The finding that will fill a device first, in a run that goes on.
pub(super) fn filling<'a>(digest: &Digest, report: &'a Report) -> Option<(&'a Finding, Forecast)> {
    let leaks = report.findings.iter().filter(|it| digest.is_running && it.is_growing_leak());
    leaks.filter_map(|it| Some((it, it.forecast?))).min_by_key(|(_, forecast)| forecast.step)
}

fn seconds_until(digest: &Digest, forecast: Forecast) -> Option<u64> {
    let steps = forecast.step.saturating_sub(digest.steps);
    Some((steps as f64 * digest.millis_per_step? / 1000.0).ceil() as u64)
}

/// Such as "If it goes on like this, cuda:0 is full in about 12 minutes, at step 4,100."
pub fn time_left(digest: &Digest, report: &Report) -> Option<String> {
    let (finding, forecast) = filling(digest, report)?;
    let time =
        seconds_until(digest, forecast).map(|left| format!(" in about {},", duration(left.max(1))));
    Some(format!(
        "If it goes on like this, {} is full{} at {} {}.",
        finding.device,
        time.unwrap_or_default(),
        words::step_noun(digest),
        number(forecast.step.max(digest.steps))
    ))
}
