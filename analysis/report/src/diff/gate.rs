//! Whether a change may pass: `whyoom diff --fail-over`.

use serde::Serialize;
use whyoom_model::digest::{DeviceDigest, Digest};
use whyoom_rules::Case;
use whyoom_trace::RemarkKind;

use crate::{
    ending,
    words::{self, size},
};

#[derive(Serialize)]
pub struct Gate {
    pub passed: bool,
    pub reason: String,
    limit_percent: f64,
    /// The two peaks, in bytes.
    before: u64,
    after: u64,
}

/// The most that a run asked of a device.
type Peak<'a> = (u64, &'a DeviceDigest);

/// In a run with a GPU, the host does not count.
fn peaks(digest: &Digest) -> impl Iterator<Item = Peak<'_>> {
    let has_gpu = digest.devices.iter().any(|it| !it.device.is_host());
    let devices = digest.devices.iter().filter(move |it| it.device.is_host() != has_gpu);
    let demand = |it: &DeviceDigest| {
        Case::new(digest, it, None).demand().max(it.demand_without_limit.unwrap_or(0))
    };
    devices.map(move |it| (demand(it), it)).filter(|&(bytes, _)| bytes > 0)
}

fn growth((old, _): Peak, (new, _): Peak) -> f64 {
    100.0 * (new as f64 - old as f64) / old as f64
}

/// Each run's highest peak, unless another device that both used grew past the limit, and by more.
fn compared<'a>(
    before: &'a Digest,
    after: &'a Digest,
    limit_percent: f64,
) -> Option<(Peak<'a>, Peak<'a>)> {
    let old = peaks(before).max_by_key(|peak| peak.0)?;
    let new = peaks(after).max_by_key(|peak| peak.0).unwrap_or((0, old.1));
    let with_twin =
        |old: Peak<'a>| Some((old, peaks(after).find(|new| new.1.device == old.1.device)?));
    let too_large =
        peaks(before).filter_map(with_twin).filter(|it| growth(it.0, it.1) > limit_percent);
    too_large.chain([(old, new)]).max_by(|a, b| growth(a.0, a.1).total_cmp(&growth(b.0, b.1)))
}

/// The step of the first run's peak, if the second ended before it. One that trained as often has
/// only lost other steps, and a rehearsal whose steps had come to repeat was ended on purpose.
fn missed_step(peak: &DeviceDigest, before: &Digest, after: &Digest) -> Option<u64> {
    let trained_as_often = (1..=after.training_steps).contains(&before.training_steps);
    let step = peak.peak.step.filter(|&step| step >= after.steps);
    step.filter(|_| !trained_as_often && !after.has_remark(RemarkKind::Settled))
}

fn ran_out(digest: &Digest) -> bool {
    digest.devices.iter().any(DeviceDigest::ran_out)
}

fn was_cut_short(digest: &Digest) -> bool {
    ending::by_signal(digest).is_some() || digest.has_remark(RemarkKind::OutOfTime)
}

impl Gate {
    /// Fails with a message if the two cannot be compared. A run that ends early has a low peak, so
    /// that alone never passes.
    pub fn new(before: &Digest, after: &Digest, limit_percent: f64) -> Result<Self, String> {
        let (first, second) = compared(before, after, limit_percent)
            .ok_or("the first trace has no tensors, so it is no baseline; record it again")?;
        let ((old, old_device), (new, device), percent) = (first, second, growth(first, second));
        // Enough digits to tell it from the limit.
        let shown = if (percent - limit_percent).abs() < 0.1 {
            format!("{:.3}", percent.abs())
        } else {
            format!("{:.1}", percent.abs())
        };
        let change = match percent {
            0.0 => format!("The peak on {} is the same, {}.", device.device, size(new)),
            _ => format!(
                "The peak on {} {} by {shown}%, from {} to {}.",
                device.device,
                if new > old { "grew" } else { "fell" },
                size(old),
                size(new)
            ),
        };
        let figures = format!("{change} It may grow by {limit_percent}%.");
        let unknown = "So its peak is not known.";
        let failure = match ending::failure(after) {
            _ if ran_out(after) && !ran_out(before) => {
                Some(format!("The second run does not fit, and the first did. {figures}"))
            }
            Some(failure) => {
                Some(format!("The second run did not finish. {}. {unknown}", failure.headline))
            }
            None if was_cut_short(after) && !was_cut_short(before) => {
                Some(format!("The second run was ended early, and the first was not. {unknown}"))
            }
            None if new == 0 => Some(
                "The second run allocated no tensor, so it did not do the first one's work.".into(),
            ),
            None if before.steps > 0 && after.steps == 0 => {
                Some(format!("The second run never came to a step, and the first did. {unknown}"))
            }
            None if device.device.is_host() != old_device.device.is_host() => {
                return Err(format!(
                    "one run used {} and the other {}, so their peaks cannot be compared; record both in the same way",
                    old_device.device, device.device
                ));
            }
            None => missed_step(old_device, before, after).filter(|_| percent <= limit_percent).map(|step| {
                format!(
                    "The second run ended after {}, and the first had its peak in {}. {unknown}",
                    words::count(after.steps, "step"),
                    words::step(step)
                )
            }),
        };
        let weak_baseline = before
            .has_failed()
            .then(|| "The first run did not finish, so its peak may be too low.".into());
        let is_shortened = [RemarkKind::Settled, RemarkKind::Unsettled, RemarkKind::Limited]
            .map(|kind| after.has_remark(kind));
        let unseen = is_shortened.contains(&true).then(|| {
            format!(
                "The rehearsal was ended after {}, so what the program does later was not compared. `--steps all` runs it to its end.",
                words::count(after.steps, "step")
            )
        });
        Ok(Gate {
            passed: failure.is_none() && percent <= limit_percent,
            reason: words::sentences([failure.or(Some(figures)), weak_baseline, unseen]),
            limit_percent,
            before: old,
            after: new,
        })
    }

    pub fn headline(&self) -> &'static str {
        if self.passed { "Memory check passed" } else { "Memory check failed" }
    }
}
