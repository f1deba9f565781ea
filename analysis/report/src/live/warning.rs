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
    let hourly = serving::sentence(digest, per_step);
    let keeps = match words::step_noun(digest) {
        "request" if hourly.is_some() => "keeps more with each request".into(),
        noun => format!("keeps {} more in each {noun}", size(per_step)),
    };
    Some(words::sentences([
        Some(format!("memory keeps growing. {holder} {keeps}{}.", line.unwrap_or_default())),
        hourly,
        time_left(digest, &report),
        Some("Unless the loop or the growth ends by then, save your work.".into()),
    ]))
}
