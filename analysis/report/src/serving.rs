//! A server's growth, for each request and each hour.

use whyoom_model::digest::Digest;

use crate::{
    finding::Finding,
    words::{self, count, size},
};

const MILLIS_PER_HOUR: f64 = 3.6e6;

/// `None` unless the run is a server's, and its pace is known.
fn steps_per_hour(digest: &Digest) -> Option<f64> {
    let millis = digest.millis_per_step.filter(|&millis| words::serves(digest) && millis > 0.0)?;
    Some(MILLIS_PER_HOUR / millis)
}

pub fn per_hour(digest: &Digest, bytes_per_step: u64) -> Option<u64> {
    Some((steps_per_hour(digest)? * bytes_per_step as f64) as u64).filter(|&bytes| bytes > 0)
}

/// Such as "That is 12.0 MiB a request, and 4.22 GiB an hour at the recorded 360 requests an hour."
pub fn sentence(digest: &Digest, bytes_per_step: u64) -> Option<String> {
    let hourly = size(per_hour(digest, bytes_per_step)?);
    let steps_per_request = match digest.prefill_steps {
        _ if words::step_noun(digest) == "request" => 1.0,
        0 => return Some(format!("At the recorded pace, that is {hourly} an hour.")),
        // A language model takes a step for each token, and begins each answer with a prefill.
        prefills => digest.steps as f64 / prefills as f64,
    };
    Some(format!(
        "That is {} a request, and {hourly} an hour at the recorded {} an hour.",
        size((bytes_per_step as f64 * steps_per_request) as u64),
        count((steps_per_hour(digest)? / steps_per_request).round() as u64, "request")
    ))
}

/// A growth's forecast, and before that, a server's growth by the hour.
pub fn outlook(digest: &Digest, finding: &Finding, capacity: Option<u64>) -> Option<String> {
    let hourly = finding.bytes_per_step.and_then(|bytes| sentence(digest, bytes));
    let full = finding.forecast.zip(capacity).map(|(it, all)| words::forecast(digest, it, all));
    Some(words::sentences([hourly, full])).filter(|text| !text.is_empty())
}
