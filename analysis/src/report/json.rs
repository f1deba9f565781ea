//! The report as JSON. Programs rely on it: add keys freely, and change none.

use serde_json::{Map, Value, json};

use super::{Report, portions, ranks::Comparison};
use crate::{
    digest::{DeviceDigest, Digest},
    findings::Finding,
};

pub fn report(
    runs: &[(&str, &Digest)],
    reports: &[Report],
    comparison: Option<&Comparison>,
) -> Value {
    let shown = comparison.map_or(0, |comparison| comparison.shown);
    let mut all = run(runs[shown].1, &reports[shown]);
    if let Some(comparison) = comparison {
        let ranks = runs.iter().zip(reports).map(|((file, digest), report)| {
            let mut one = run(digest, report);
            one["file"] = json!(file);
            one
        });
        all["ranks"] = ranks.collect();
        all["differing_rank"] = json!(
            comparison.differing.map(|index| runs[index].1.rank.map_or(index as u64, u64::from))
        );
        all["complete"] = json!(runs.iter().all(|(_, digest)| digest.is_complete()));
    }
    all
}

fn run(digest: &Digest, report: &Report) -> Value {
    let (environment, autograd) = (&digest.environment, &digest.autograd);
    let known = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    json!({
        "schema": 1,
        "complete": digest.is_complete(),
        "events": digest.events,
        "verdict": report.verdict,
        "rank": digest.rank,
        "steps": digest.steps,
        "training_steps": digest.training_steps,
        "epochs": digest.epochs,
        "optimizer_steps": digest.optimizer_steps,
        "collections": digest.collection_count,
        "batch_size": digest.batch_size,
        "peak_resident": digest.peak_resident,
        "marks": digest.marks.iter().map(|mark| &mark.label).collect::<Vec<_>>(),
        "environment": { "torch": known(&environment.torch), "cuda": known(&environment.cuda), "python": known(&environment.python) },
        "autograd": {
            "nodes_made": autograd.nodes_made,
            "backwards": autograd.backwards,
            "retain_graph": autograd.calls.iter().any(|call| call.retain_graph),
            "create_graph": autograd.calls.iter().any(|call| call.create_graph),
            "largest_graph": autograd.by_node.iter().map(|part| json!({ "node": part.op, "nodes": part.nodes, "saved_bytes": part.saved_bytes })).collect::<Vec<_>>(),
        },
        "devices": digest.devices.iter().zip(&report.capacities).map(|(one, &capacity)| device(one, capacity)).collect::<Vec<_>>(),
        "findings": report.findings.iter().map(finding).collect::<Vec<_>>(),
    })
}

/// `saved activations` becomes `saved_activations`.
pub fn key(name: &str) -> String {
    name.to_lowercase().replace([' ', '-'], "_")
}

fn device(device: &DeviceDigest, capacity: Option<u64>) -> Value {
    let caches = device.device != whyoom_trace::Device::Cpu;
    let breakdown: Map<String, Value> = portions(device, &device.peak)
        .into_iter()
        .map(|part| (key(&part.name), part.bytes.into()))
        .collect();
    let sites = device.peak.sites.iter().map(|share| {
        let frame = share.place.innermost();
        json!({
            "bytes": share.bytes, "file": frame.map(|at| &at.file), "line": frame.map(|at| at.line), "module": share.place.module,
            "op": share.place.op, "shape": share.shape, "holder": share.holder.as_ref().map(|holder| &holder.path),
        })
    });
    json!({
        "name": device.device.to_string(),
        "gpu": Some(&device.gpu).filter(|name| !name.is_empty()),
        "capacity": capacity,
        "peak_allocated": device.peak_allocated,
        "peak_requested": device.peak_requested,
        "peak_reserved": caches.then_some(device.peak_reserved),
        "allocated_at_end": device.allocated_at_end,
        "reserved_at_end": caches.then_some(device.reserved_at_end),
        "outside": device.outside.map(|reading| reading.outside()),
        "other_processes": device.outside.and_then(|reading| reading.other_processes),
        "peak_breakdown": breakdown,
        "peak_sites": sites.collect::<Vec<_>>(),
        "oom": device.oom.as_ref().map(|oom| json!({
            "count": oom.count, "fatal": oom.fatal, "requested": oom.requested,
            "step": oom.moment.step.map(|step| step + 1), "epoch": oom.moment.epoch + 1, "line": oom.place.innermost().map(|at| at.line),
        })),
    })
}

fn finding(finding: &Finding) -> Value {
    let locations = finding.locations.iter().map(|at| json!({ "file": at.file, "line": at.line, "source": Some(&at.source).filter(|text| !text.is_empty()) }));
    json!({
        "kind": finding.kind,
        "severity": finding.severity,
        "device": finding.device,
        "bytes": finding.bytes,
        "bytes_per_step": finding.bytes_per_step,
        "holder": finding.holder,
        "locations": locations.collect::<Vec<_>>(),
        "summary": finding.summary,
        "fix": finding.fix,
        "edit": finding.edit,
        "saves": finding.saves,
        "evidence": finding.evidence,
        "full_at": finding.forecast,
    })
}
