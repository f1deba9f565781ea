//! `whyoom fix`. The edits themselves are Python's, whose parser finds their ranges.

use serde_json::json;
use whyoom_model::facts;
use whyoom_projection::gpus;
use whyoom_report::{Report, words};

use crate::{arguments::Fix, files, host::Host, terminal::Result};

/// A rerun goes on to the step of the last finding, within these bounds.
const FEWEST_STEPS: u64 = 10;
const MOST_STEPS: u64 = 100;

pub fn fix(host: &dyn Host, options: Fix) -> Result<i64> {
    let run = files::only_run(&options.file)?;
    let (digest, catalog) = (&run.digest, &run.stages.catalog);
    let finding = |finding: &whyoom_report::Finding| {
        json!({
            "kind": words::kind(finding.kind), "mend": finding.mend, "path": finding.path.parts,
            "lines": finding.locations, "is_measured": finding.is_measured(),
        })
    };
    let findings = Report::new(digest, None).findings;
    let device = digest.devices.first();
    let virtual_gpu = device
        .filter(|device| device.is_virtual)
        .map(|device| gpus::named(&device.gpu).unwrap_or(gpus::GPUS[0]));
    let gpu = options.gpu.or(virtual_gpu);
    let capacity = device
        .and_then(|device| device.capacity)
        .filter(|_| options.gpu.is_none() && gpu.is_some());
    let last_step = findings.iter().filter_map(|one| run.stages.steps.index_at(one.position)).max();
    let request = json!({
        "findings": findings.iter().map(finding).collect::<Vec<_>>(),
        "checksums": facts!(catalog, Checksum).map(|it| (it.file.to_string(), it.crc32.into())).collect::<serde_json::Map<_, _>>(),
        "trains": digest.autograd.backwards > 0,
        "apply": options.apply, "unsafe": options.with_unsafe, "verify": options.verify, "yes": options.yes,
        "script": digest.environment.script, "arguments": digest.environment.arguments,
        "gpu": gpu.map(|gpu| gpu.name), "capacity": capacity.or(digest.environment.capacity),
        "steps": options.steps.unwrap_or((last_step.unwrap_or(0) + 2).clamp(FEWEST_STEPS, MOST_STEPS)),
    });
    host.fix(&request.to_string())
}
