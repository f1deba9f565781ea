//! The report as JSON. Programs rely on it: add keys freely, and change none.

use serde_json::{Map, Value, json};

use whyoom_model::digest::{Breakdown, Dead, DeviceDigest, Digest, Evidence, Role};

use whyoom_trace::{Ending, Route};

use crate::{finding::Finding, now, ranks::Comparison, rehearsal, report::Report, words};

pub fn report(
    runs: &[(&str, &Digest)],
    reports: &[Report],
    comparison: Option<&Comparison>,
) -> Value {
    let shown = comparison.map_or(0, |comparison| comparison.shown);
    let mut all = run(runs[shown].1, &reports[shown]);
    if let Some(comparison) = comparison {
        let rank = |&index: &usize| runs[index].1.rank.map_or(index as u64, u64::from);
        let ranks = comparison.order.iter().map(|&index| {
            let mut one = run(runs[index].1, &reports[index]);
            one["file"] = json!(runs[index].0);
            one
        });
        all["ranks"] = ranks.collect();
        all["differing_rank"] = json!(comparison.differing.as_ref().map(rank));
        let groups = comparison.groups.iter().map(|group| Value::from_iter(group.iter().map(rank)));
        all["rank_groups"] = groups.collect();
        all["complete"] = json!(runs.iter().all(|(_, digest)| digest.is_complete()));
    }
    all
}

fn run(digest: &Digest, report: &Report) -> Value {
    let (environment, autograd) = (&digest.environment, &digest.autograd);
    json!({
        "schema": 1,
        "complete": digest.is_complete(),
        "events": digest.events,
        "verdict": report.verdict,
        "happened": report.happened,
        "rank": digest.rank,
        "steps": digest.steps,
        "training_steps": digest.training_steps,
        "epochs": digest.epochs,
        "optimizer_steps": digest.optimizer_steps,
        "collections": digest.collection_count,
        "prefill_steps": digest.prefill_steps,
        "decode_steps": digest.decode_steps,
        "batch_size": digest.axes.batch_size,
        "batch_size_evidence_level": evidence(digest.axes.evidence),
        "axes": { "input": digest.axes.input, "batch": digest.axes.batch_axis, "length": digest.axes.length_axes, "length_varies": digest.axes.length_varies },
        "unfinished_searches": digest.unfinished_searches,
        "peak_resident": digest.peak_resident,
        "ending": own_ending(digest).map(ending),
        "host": digest.host.as_ref().map(|host| json!({
            "peak_used": host.peak.used, "by_workers": host.peak.by_workers, "limit": host.peak.limit, "pinned": host.pinned,
            "shared": host.shared_peak.shared, "shared_limit": host.shared_peak.shared_limit,
        })),
        "rehearsal": rehearsal::json(digest),
        "marks": digest.marks.iter().map(|mark| &mark.label).collect::<Vec<_>>(),
        "environment": { "torch": known(&environment.torch), "cuda": known(&environment.cuda), "python": known(&environment.python), "allocator": known(&environment.allocator_settings) },
        "autograd": {
            "nodes_made": autograd.nodes_made,
            "backwards": autograd.backwards,
            "retain_graph": autograd.calls.iter().any(|call| call.retain_graph),
            "create_graph": autograd.calls.iter().any(|call| call.create_graph),
            "largest_graph": autograd.by_node.iter().map(|part| json!({ "node": part.op, "nodes": part.nodes, "saved_bytes": part.saved_bytes })).collect::<Vec<_>>(),
        },
        "devices": digest.devices.iter().zip(&report.capacities).map(|(one, &capacity)| device(digest, one, capacity)).collect::<Vec<_>>(),
        "findings": report.findings.iter().map(finding).collect::<Vec<_>>(),
    })
}

/// How the program ended on its own card, which a second rehearsal with no limit does not show.
fn own_ending(digest: &Digest) -> Option<Ending> {
    let ran_out = digest.devices.iter().any(|device| device.ran_out_before.is_some());
    ran_out.then_some(Ending::OutOfMemory).or(digest.ending.as_ref().map(|end| end.ending))
}

fn known(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn role(role: Role) -> &'static str {
    match role {
        Role::Parameters => "parameters",
        Role::OptimizerState => "optimizer_state",
        Role::SetUp => "set_up_data",
        Role::Leaked => "leaked",
        Role::Gradients => "gradients",
        Role::Inputs => "inputs",
        Role::Activations => "saved_activations",
        Role::Temporaries => "temporaries",
        Role::Workspaces => "workspaces",
        Role::KvCache => "kv_cache",
        Role::Communication => "communication",
        Role::Unknown => "unknown",
    }
}

fn ending(ending: Ending) -> &'static str {
    match ending {
        Ending::Stopped => "stopped",
        Ending::Finished => "finished",
        Ending::Exception | Ending::LibraryFailed => "exception",
        Ending::OutOfMemory => "out-of-memory",
        Ending::Interrupted => "interrupted",
        Ending::Terminated => "terminated",
        Ending::HostOutOfMemory => "host-out-of-memory",
        Ending::Killed => "killed",
        Ending::WorkerKilled => "worker-killed",
        Ending::SharedMemoryFull => "shared-memory-full",
    }
}

fn evidence(evidence: Evidence) -> &'static str {
    match evidence {
        Evidence::Measured => "measured",
        Evidence::Inferred => "inferred",
        Evidence::Unknown => "unknown",
    }
}

pub fn breakdown(breakdown: &Breakdown) -> Value {
    breakdown
        .parts()
        .into_iter()
        .map(|(part, bytes)| (role(part).to_owned(), bytes.into()))
        .collect::<Map<_, _>>()
        .into()
}

fn dead(Dead { group, since, .. }: &Dead) -> Value {
    let frame = group.place.innermost();
    json!({
        "bytes": group.bytes, "role": role(group.role), "holder": group.holder.as_ref().map(|holder| words::path(&holder.path)),
        "since_step": since.map(|step| step + 1), "file": frame.map(|at| &at.file), "line": frame.map(|at| at.line),
    })
}

fn device(digest: &Digest, device: &DeviceDigest, capacity: Option<u64>) -> Value {
    let (caches, needed) = (device.peak_reserved > 0, device.needed.as_ref());
    let mut breakdown = breakdown(&device.peak.breakdown);
    breakdown["cached"] = device.peak.reserved.saturating_sub(device.peak.allocated).into();
    breakdown["outside_pytorch"] = device.outside_at(device.peak.position).into();
    let sites = device.peak.sites.iter().map(|group| {
        let frame = group.place.innermost();
        json!({
            "bytes": group.bytes, "file": frame.map(|at| &at.file), "line": frame.map(|at| at.line), "module": group.place.module,
            "op": group.place.op, "shape": group.shape.to_string(), "role": role(group.role), "holder": group.holder.as_ref().map(|holder| words::path(&holder.path)),
        })
    });
    json!({
        "name": device.device.to_string(),
        "gpu": known(&device.gpu),
        "virtual": device.is_virtual,
        "capacity": capacity,
        "allowance": device.allowance,
        "workspaces_refused": device.workspaces_refused,
        "route": match device.route { Route::UsualAllocator => "allocator", Route::StreamOrderedPool => "stream-ordered-pool", Route::Operators => "operators" },
        "own_peak": device.own_peak,
        "peak_allocated": device.peak_allocated,
        "demand": digest.whole_demand(device),
        "real_peak_range": rehearsal::range(digest, device),
        "needed": needed.map(|needed| needed.bytes),
        "needed_evidence_level": evidence(needed.map_or(Evidence::Unknown, |needed| needed.evidence)),
        "dead_at_peak": needed.map(|needed| needed.dead_bytes),
        "dead": needed.iter().flat_map(|needed| &needed.dead).map(dead).collect::<Vec<_>>(),
        "peak_requested": device.peak_requested,
        "peak_reserved": caches.then_some(device.peak_reserved),
        "allocated_at_end": device.allocated_at_end,
        "reserved_at_end": caches.then_some(device.reserved_at_end),
        "outside": device.outside.map(|reading| reading.outside()),
        "other_processes": device.outside.and_then(|reading| reading.other_processes),
        "peak_breakdown": breakdown,
        "peak_parameters": device.peak.parameters,
        "peak_sites": sites.collect::<Vec<_>>(),
        "modules": device.modules.iter().map(|it| json!({
            "path": known(&it.path), "copies": it.copies, "own": it.is_own, "breakdown": self::breakdown(&it.breakdown),
        })).collect::<Vec<_>>(),
        "kv_cache_per_token": device.cache.as_ref().filter(|cache| !cache.is_partial).map(|cache| cache.bytes_per_token()),
        "kept": device.kept.iter().map(|kept| json!({
            "holder": words::path(&kept.variable), "what": now::what(kept), "bytes": kept.group.bytes, "to_free": now::freeing(kept),
        })).collect::<Vec<_>>(),
        "oom": device.oom.as_ref().map(|oom| json!({
            "count": oom.count, "fatal": oom.fatal, "requested": oom.requested,
            "step": oom.moment.step.map(|step| step + 1), "epoch": oom.moment.epoch + 1, "line": oom.place.innermost().map(|at| at.line),
        })).or(device.ran_out_before.as_ref().map(|first| json!({
            "count": 1, "fatal": true, "requested": first.requested,
            "step": first.step.map(|step| step + 1), "epoch": first.epoch + 1, "line": first.line.as_ref().map(|at| at.line),
        }))),
    })
}

pub(crate) fn finding(finding: &Finding) -> Value {
    let locations = finding
        .locations
        .iter()
        .map(|at| json!({ "file": at.file, "line": at.line, "source": known(&at.source) }));
    json!({
        "kind": finding.kind,
        "severity": finding.severity,
        "evidence_level": evidence(finding.evidence_level),
        "device": finding.device.to_string(),
        "bytes": finding.bytes,
        "bytes_per_step": finding.bytes_per_step,
        "bytes_per_hour": finding.bytes_per_hour,
        "holder": finding.holder,
        "locations": locations.collect::<Vec<_>>(),
        "summary": finding.summary,
        "fix": finding.fix,
        "edit": finding.edit,
        "saves": finding.saves,
        "evidence": finding.evidence.iter().chain(&finding.outlook).collect::<Vec<_>>(),
        "full_at": finding.forecast,
    })
}
