//! Finds a shorter last batch, which shows how each allocation scales.

use std::ops::Range;

use whyoom_model::{axes::leading_dimension, stages::Stages};
use whyoom_trace::{Position, Result};

/// A step with a smaller batch than the usual one's, and that batch's size.
pub fn short_step(stages: &Stages, batch: u64) -> Result<Option<(Range<Position>, u64)>> {
    let samples = stages.lifetimes.devices.first().map(|device| device.steps.main_samples());
    let steps = samples.and_then(|samples| samples.quantile(0.0).zip(samples.quantile(0.5)));
    let Some((lowest, usual)) = steps.filter(|(lowest, usual)| lowest.rise() != usual.rise())
    else {
        return Ok(None);
    };
    let size = leading_dimension(stages, &lowest)?
        .zip(leading_dimension(stages, &usual)?)
        .and_then(|(short, full)| {
            let scaled = short.checked_mul(batch)?;
            (0 < short && short < full && scaled % full == 0).then(|| scaled / full)
        });
    Ok(size.map(|size| (lowest.start..lowest.end, size)))
}
