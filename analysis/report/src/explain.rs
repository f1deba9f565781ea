//! What a pasted out-of-memory error does and does not show.

use serde::{Deserialize, Serialize};
use serde_json::json;
use whyoom_model::digest::ratio;
use whyoom_trace::{Result, import::message};

use crate::{
    document::{Document, Format},
    memory::{CACHED_MEANS, OUTSIDE_MEANS, Portion},
    wording::message::{circumstances, describe},
    words::size,
};

const BAR_WIDTH: f64 = 40.0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    pub cause: whyoom_rules::message::Cause,
    pub headline: String,
    pub summary: String,
    pub portions: Vec<Portion>,
    pub requested: Option<u64>,
    pub capacity: Option<u64>,
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
}

pub const WHAT_IT_CANNOT_SHOW: &str = "The message cannot show what the allocated memory is, or whether it leaks: the line \
    in the traceback is only the one that came last. `whyoom run train.py` finds the cause, the line and the variable.";

impl Explanation {
    pub fn new(pasted: &str) -> Result<Self> {
        let message = message::parse(pasted)?;
        let parts = [
            ("allocated", "Tensors that the program holds.", message.allocated),
            ("cached", CACHED_MEANS, message.cached()),
            ("outside PyTorch", OUTSIDE_MEANS, message.outside()),
            ("free", "What the driver still had.", message.free),
        ];
        let portions = parts.into_iter().filter_map(|(name, meaning, bytes)| {
            Some(Portion { name: name.into(), meaning: meaning.into(), bytes: bytes? })
        });
        let cause = whyoom_rules::message::judge(&message);
        let (headline, summary) = describe(cause, &message);
        Ok(Explanation {
            cause,
            headline: headline.into(),
            summary: [summary]
                .into_iter()
                .chain(circumstances(cause, &message))
                .collect::<Vec<_>>()
                .join(" "),
            portions: portions.collect(),
            requested: message.requested,
            capacity: message.capacity,
            allocated: message.allocated,
            reserved: message.reserved,
        })
    }

    pub fn render(&self, format: Format) -> String {
        let document = || {
            let mut out = Document::default();
            out.heading(&self.headline);
            out.text(&self.summary);
            let whole =
                self.capacity.unwrap_or(0).max(self.portions.iter().map(|part| part.bytes).sum());
            let rows = self
                .portions
                .iter()
                .map(|part| (part.name.as_str(), part.bytes))
                .chain(self.requested.map(|bytes| ("requested", bytes)));
            let bar =
                |bytes| "█".repeat((ratio(bytes, whole).min(1.0) * BAR_WIDTH).ceil() as usize);
            out.table(
                ["Where", "Size", ""],
                rows.filter(|_| whole > 0)
                    .map(|(name, bytes)| [name.into(), size(bytes), bar(bytes)]),
            );
            out.text(WHAT_IT_CANNOT_SHOW);
            out
        };
        format.render(document, || {
            json!({
                "schema": 1, "requested": self.requested, "capacity": self.capacity, "allocated": self.allocated,
                "reserved": self.reserved, "cause": self.cause, "summary": self.summary,
            })
        })
    }
}
