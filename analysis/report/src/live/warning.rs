//! The one warning that `whyoom run` gives while the program runs.

use whyoom_model::digest::Digest;

use super::status::{filling, time_left};
use crate::{
    report::Report,
    serving,
    words::{self, code, size},
};

/// Much that grows stops by itself, as a validation's results do. So a forecast must reach at most
/// this many times as far ahead as the leak has come: it has then taken a tenth of the free memory.
const FARTHEST_FORECAST: u64 = 9;

/// `None` until a leak is well on its way to filling a device.
pub fn warning(digest: &Digest, capacity: Option<u64>) -> Option<String> {
    // It waits for the clock to show the pace, since it has to say when.
    digest.millis_per_step?;
    let report = Report::new(digest, capacity);
    let (leak, forecast) = filling(digest, &report)?;
    let alongside =
        report.findings.iter().filter(|it| it.is_growing_leak() && it.forecast == leak.forecast);
    let (bytes, per_step) = alongside.fold((0, 0), |(bytes, per_step), it| {
        (bytes + it.bytes, per_step + it.bytes_per_step.unwrap_or(0))
    });
    if forecast.step.saturating_sub(digest.steps) > FARTHEST_FORECAST * (bytes / per_step.max(1)) {
        return None;
    }
    let holder = leak.holder.as_deref().map_or("Something".into(), code);
    let line = leak.locations.first().map(|at| format!(", at {}", code(&at.label())));
    let per_step = leak.bytes_per_step?;
    let noun = words::step_noun(digest);
    Some(words::sentences([
        Some(format!(
            "memory is leaking. {holder} keeps {} more in each {noun}{}.",
            size(per_step),
            line.unwrap_or_default()
        )),
        serving::sentence(digest, per_step),
        time_left(digest, &report),
        Some("Save your work before then.".into()),
    ]))
}
