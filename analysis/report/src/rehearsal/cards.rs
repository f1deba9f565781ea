//! The table of GPUs.

use serde_json::json;
use whyoom_projection::gpus::GPUS;

use crate::{
    document::{Document, Format},
    words::size,
};

/// `whyoom gpus`.
pub fn gpus(format: Format) -> String {
    let capability = |(major, minor)| format!("{major}.{minor}");
    let document = || {
        let mut out = Document::default();
        let rows = GPUS.map(|gpu| {
            [
                gpu.name.into(),
                size(gpu.capacity),
                capability(gpu.capability),
                gpu.multiprocessors.to_string(),
                size(gpu.context),
            ]
        });
        out.table(["GPU", "Memory", "Capability", "Multiprocessors", "Usual context"], rows);
        out
    };
    let describe = |gpu: &whyoom_projection::gpus::Gpu| {
        json!({
            "name": gpu.name, "model": gpu.model, "capacity": gpu.capacity, "context": gpu.context,
            "capability": capability(gpu.capability), "multiprocessors": gpu.multiprocessors,
        })
    };
    format.render(document, || GPUS.iter().map(describe).collect())
}
