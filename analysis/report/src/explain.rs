//! What a pasted out-of-memory error does and does not show.

use serde::{Deserialize, Serialize};
use serde_json::json;
use whyoom_model::digest::ratio;
use whyoom_rules::LARGEST_CONTEXT;
use whyoom_trace::{
    Result,
    import::message::{self, Message},
};

use crate::{
    document::{Document, Format},
    memory::{CACHED_MEANS, OUTSIDE_MEANS, Portion},
    words::{percent, size},
};

const MARKED_SHARE: f64 = 0.15;
const BAR_WIDTH: f64 = 40.0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    /// `request-too-large`, `outside-pytorch`, `fragmentation`, `limit`, `full` or `unknown`.
    pub cause: String,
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
        let Message { requested, capacity, allocated, reserved, free, .. } = message;
        let cached =
            reserved.zip(allocated).map(|(reserved, allocated)| reserved.saturating_sub(allocated));
        let outside = capacity
            .zip(free)
            .zip(reserved)
            .map(|((capacity, free), reserved)| capacity.saturating_sub(free + reserved));
        // MPS does not print what is free.
        let outside = outside.or(message
            .this_process
            .zip(reserved.or(allocated))
            .map(|(all, ours)| all.saturating_sub(ours)));
        let parts = [
            ("allocated", "Tensors that the program holds.", allocated),
            ("cached", CACHED_MEANS, cached),
            ("outside PyTorch", OUTSIDE_MEANS, outside),
            ("free", "What the driver still had.", free),
        ];
        let portions = parts.into_iter().filter_map(|(name, meaning, bytes)| {
            Some(Portion { name: name.into(), meaning: meaning.into(), bytes: bytes? })
        });
        let (cause, headline, summary) = judge(&message, cached.unwrap_or(0), outside.unwrap_or(0));
        Ok(Explanation {
            cause: cause.into(),
            headline: headline.into(),
            summary,
            portions: portions.collect(),
            requested,
            capacity,
            allocated,
            reserved,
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

fn judge(message: &Message, cached: u64, outside: u64) -> (&'static str, &'static str, String) {
    let Some(requested) = message.requested else {
        let summary = "This wording has no numbers. It comes from outside PyTorch's allocator or from a very old version, \
            and often means that another process has filled the GPU. Check `nvidia-smi`.";
        return ("unknown", "The message does not say where the memory was", summary.into());
    };
    let asked = format!("PyTorch asked for {}", size(requested));
    let Some(capacity) = message.capacity else {
        let whose = if message.backend == "CPU" {
            "the host's memory, not the GPU's"
        } else {
            "the device"
        };
        return (
            "unknown",
            "The message gives only the request",
            format!(
                "{asked} of {whose}. If that is more than you expect, check the tensor's shape."
            ),
        );
    };
    let (allocated, free) = (message.allocated.unwrap_or(0), message.free.unwrap_or(0));
    let limit =
        message.allowed.filter(|&allowed| allowed < capacity && allocated + requested > allowed);
    let is_marked = |bytes| ratio(bytes, capacity) >= MARKED_SHARE;
    if requested > capacity {
        let summary = format!(
            "{asked}, and the whole device has {}. Freeing memory cannot help: check the shape on the failing line for a broadcast or a size that you did not mean.",
            size(capacity)
        );
        ("request-too-large", "One request is larger than the device", summary)
    } else if let Some(allowed) = limit {
        (
            "limit",
            "The program reached its own limit",
            format!(
                "{asked}, but `set_per_process_memory_fraction` allows only {} of the {}.",
                size(allowed),
                size(capacity)
            ),
        )
    } else if message.backend != "MPS"
        && outside > LARGEST_CONTEXT
        && is_marked(outside)
        && outside + free + cached >= requested
    {
        let summary = format!(
            "{asked}, but {} of the device ({}) is not PyTorch's. Look for other processes with `nvidia-smi`, and for TensorFlow or JAX in this one.",
            size(outside),
            percent(outside, capacity)
        );
        ("outside-pytorch", "Something else holds much of the GPU", summary)
    } else if cached + free >= requested && is_marked(cached) {
        let summary = format!(
            "{asked} with {} unused in its cache, but in no single block that large. Try `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
            size(cached)
        );
        ("fragmentation", "The cache is fragmented", summary)
    } else if allocated + requested + outside + cached > capacity {
        let summary = format!(
            "{asked} with {} of the {} already in tensors. The cache is small, so allocator settings and `empty_cache()` will not help.",
            size(allocated),
            size(capacity)
        );
        ("full", "The device is simply full", summary)
    } else {
        (
            "unknown",
            "The numbers do not explain the failure",
            format!(
                "{asked}, and by these figures it should have fitted. The driver may limit one allocation, or another process may have come and gone."
            ),
        )
    }
}
