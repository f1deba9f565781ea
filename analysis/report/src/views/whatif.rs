//! The What if view: what an answer rests on, the cards to compare with, and a typed capacity.

use serde::{Deserialize, Serialize};
use whyoom_projection::{Baseline, Fit, Projection, gpus};
use whyoom_remedies::Question;
use whyoom_trace::{Bytes, RemarkKind};

use crate::{
    rehearsal,
    words::{code, size},
};

const COMMON_GPUS: [&str; 5] = ["RTX-4060", "T4", "RTX-4090", "A100-40GB", "H100"];
/// A number with no unit means GiB up to this, which is more than any card has.
const MOST_BARE_GIB: f64 = 1023.0;
/// No device is smaller than this.
const SMALLEST_CAPACITY: u64 = 1 << 20;

/// How far a projection is known, and how far it was only worked out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Basis {
    /// `Estimate`, `Rehearsed` or `Measured`.
    pub label: String,
    pub words: String,
}

pub fn basis(baseline: &Baseline, question: &Question, projection: &Projection) -> Basis {
    let (digest, device) = (&baseline.run.digest, baseline.device());
    let is_as_recorded = projection.batch_size == projection.recorded_batch_size
        && *question == Question { batch_size: question.batch_size, ..Question::default() };
    let is_whole = device.oom.is_none() && !projection.is_lower_bound;
    if !(is_as_recorded && is_whole) {
        return Basis { label: "Estimate".into(), words: estimate(baseline, question, projection) };
    }
    let (label, subject) = match device.is_virtual || digest.has_remark(RemarkKind::Began) {
        true => ("Rehearsed", "On the virtual GPU, they"),
        false => ("Measured", "The run"),
    };
    let words = format!(
        "These are the trace's own settings. {subject} peaked at {}. The other figures are worked out from that.",
        size(device.peak_allocated)
    );
    Basis { label: label.into(), words }
}

fn estimate(baseline: &Baseline, question: &Question, projection: &Projection) -> String {
    let (digest, what) =
        (&baseline.run.digest, "This was worked out from the trace, and not tried.");
    let room = projection.room.filter(|_| !digest.is_on_other_accelerator());
    let Some(room) = room else { return what.into() };
    let gpu = question.gpu.as_deref().and_then(gpus::named);
    let command = code(&rehearsal::command(digest, gpu, room.capacity));
    format!("{what} Make any changes, and try it {}: {command}", rehearsal::where_to(digest))
}

/// Common cards, each with the room that this program would have on it.
pub fn cards(baseline: &Baseline) -> Vec<(String, u64)> {
    let card = |name: &str| Some((name.into(), baseline.room(Some(name), None)?.for_pytorch()));
    COMMON_GPUS.into_iter().filter_map(card).collect()
}

/// A class for the style sheet, and words for the legend.
pub fn fit(fit: Fit) -> (&'static str, &'static str) {
    match fit {
        Fit::Yes => ("yes", "fits"),
        Fit::No(_) => ("no", "does not fit"),
        Fit::TooClose => ("close", "too close to tell"),
        Fit::TooWide | Fit::Unfinished | Fit::NoCapacity => ("unknown", "unknown"),
    }
}

/// Reads a capacity as people type it. They say `16` for 16 GiB, but `16000` may mean anything.
pub fn capacity(text: &str) -> Result<u64, String> {
    let bytes = match text.trim().parse::<f64>() {
        Ok(number) if number <= MOST_BARE_GIB => format!("{text} GiB").parse::<Bytes>(),
        _ => text.parse(),
    };
    match bytes.map_err(|_| format!("{} is not a size. Write one like `12GiB`.", code(text)))?.0 {
        bytes if bytes >= SMALLEST_CAPACITY => Ok(bytes),
        bare if text.trim().parse::<u64>().is_ok_and(|it| it > 0) => {
            Err(format!("Do you mean `{bare}MiB`? Add the unit."))
        }
        bytes => {
            Err(format!("{} is too little for any device. Write a size like `12GiB`.", size(bytes)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_number_is_gib_or_gets_a_question() {
        for text in ["16", " 16 ", "16.0", "16GB", "16384 MiB", "17179869184"] {
            assert_eq!(capacity(text), Ok(16 << 30), "{text}");
        }
        assert_eq!(capacity("16000"), Err("Do you mean `16000MiB`? Add the unit.".into()));
        for text in ["0", "16 B", "-4", "nan", "much"] {
            assert!(capacity(text).unwrap_err().contains("12GiB"), "{text}");
        }
    }
}
