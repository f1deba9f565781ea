//! torch.profiler's Chrome traces: `[memory]` events, placed in the operators around them.

use std::{borrow::Cow, collections::BTreeMap};

use rustc_hash::FxHashMap;
use serde::{Deserialize, de::IgnoredAny};

use super::Import;
use crate::{
    Device, Ending, Environment, Error, Fact, Journal, NewBlock, Note, Origin, Phase, Result,
    Segment, Shape, Site, SiteId, Trace, limits,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File<'a> {
    #[serde(borrow)]
    trace_events: Vec<Entry<'a>>,
    #[serde(default)]
    device_properties: Vec<Properties>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Properties {
    id: u8,
    name: String,
    total_global_mem: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    cat: Cow<'a, str>,
    ts: f64,
    dur: f64,
    tid: Thread,
    args: Arguments,
}

/// Some versions write a thread's id as a number, and some as a string.
#[derive(Deserialize)]
#[serde(untagged)]
enum Thread {
    Number(i64),
    Text(String),
    Other(IgnoredAny),
}

impl Default for Thread {
    fn default() -> Self {
        Thread::Number(0)
    }
}

impl Thread {
    fn id(&self) -> Option<i64> {
        match self {
            Thread::Number(id) => Some(*id),
            Thread::Text(id) => id.parse().ok(),
            Thread::Other(_) => None,
        }
    }
}

#[derive(Default, Deserialize)]
struct Arguments {
    #[serde(rename = "Device Type")]
    device_type: Option<i64>,
    #[serde(rename = "Device Id")]
    device_id: Option<i64>,
    #[serde(rename = "Bytes")]
    bytes: Option<i64>,
    #[serde(rename = "Addr")]
    address: Option<i128>,
    #[serde(rename = "Total Allocated")]
    allocated: Option<i64>,
    #[serde(rename = "Total Reserved")]
    reserved: Option<i64>,
}

struct Change {
    device: Device,
    size: u64,
    allocates: bool,
    /// Made up for files without addresses, where a free goes to the newest block of its size.
    address: u64,
    site: SiteId,
    reserved: Option<u64>,
    millis: u64,
}

pub fn import(json: &str) -> Result<Trace> {
    let file: File = serde_json::from_str(json).map_err(|error| match error.classify() {
        serde_json::error::Category::Eof => Error::Damaged("the JSON is cut short"),
        _ => Error::Foreign,
    })?;
    let mut import =
        Import::new(Environment { origin: Origin::Profiler, ..Environment::default() });
    let mut entries = file.trace_events;
    entries.sort_by(|a, b| a.ts.total_cmp(&b.ts).then(b.dur.total_cmp(&a.dur)));
    let (changes, earlier) = changes(&entries, &mut import.journal)?;
    if changes.is_empty() {
        return Err(Error::NoMemoryEvents);
    }
    for gpu in file.device_properties {
        let (device, capacity) = (Device::Cuda(gpu.id), gpu.total_global_mem.min(limits::SIZE));
        import.journal.fact(Fact::Gpu { device, name: gpu.name, capacity });
    }
    let (mut millis, mut reserved) = (0, FxHashMap::default());
    for change in earlier.iter().chain(&changes) {
        let (journal, &Change { device, size, address, site, .. }) = (&mut import.journal, change);
        if let Some(now) = change.reserved {
            follow_reserved(journal, device, reserved.insert(device, now).unwrap_or(0), now);
        }
        if change.allocates {
            let shape = journal.shape(Shape { requested: size, ..Shape::default() });
            journal.alloc(device, address, NewBlock { site, shape, size, nodes: 0 });
        } else {
            journal.free(device, address);
        }
        super::advance(journal, &mut import.writer, &mut millis, change.millis);
    }
    import.finish(Ending::Finished)
}

/// The file has only the total, so reserved memory is one range that grows and shrinks.
fn follow_reserved(journal: &mut Journal, device: Device, before: u64, now: u64) {
    let (address, size) = (before.min(now), before.abs_diff(now));
    let segment = Segment { device, address, size, stream: 0, expandable: true };
    if now > before {
        journal.note(Note::Reserve(segment));
    } else if now < before {
        journal.note(Note::Release { segment, site: SiteId::NONE });
    }
}

/// The memory events in order, and the allocations from before the profile that they imply.
fn changes(entries: &[Entry], journal: &mut Journal) -> Result<(Vec<Change>, Vec<Change>)> {
    let start = entries.iter().find(|entry| entry.name == "[memory]").map_or(0.0, |entry| entry.ts);
    let mut scopes: FxHashMap<Option<i64>, Vec<&Entry>> = FxHashMap::default();
    let mut live: FxHashMap<(Device, u64), Vec<u64>> = FxHashMap::default();
    let mut unexplained: BTreeMap<Device, u64> = BTreeMap::new();
    let (mut changes, mut earlier) = (Vec::new(), Vec::new());
    for (index, entry) in entries.iter().enumerate() {
        let open = scopes.entry(entry.tid.id()).or_default();
        open.retain(|scope| scope.ts + scope.dur >= entry.ts);
        if entry.name != "[memory]" {
            let on_host = ["cpu_op", "Operator", "user_annotation", "python_function"];
            if on_host.contains(&&*entry.cat) && open.len() < limits::STACK_DEPTH {
                open.push(entry);
            }
            continue;
        }
        let arguments = &entry.args;
        let (device, bytes) = match (arguments.device_type, arguments.bytes) {
            (Some(0), Some(bytes)) => (Device::Cpu, bytes),
            (Some(1), Some(bytes)) => (Device::Cuda(arguments.device_id.unwrap_or(0) as u8), bytes),
            _ => continue,
        };
        let bounded = |number: u64| match number {
            0..=limits::SIZE => Ok(number),
            _ => Err(Error::Damaged("a size is out of range")),
        };
        let (size, allocates) = (bounded(bytes.unsigned_abs())?, bytes > 0);
        if let Some(total) = arguments.allocated {
            let before = bounded(total.saturating_sub(bytes).max(0) as u64)?;
            unexplained.entry(device).or_insert(before);
        }
        let reserved = arguments.reserved.filter(|_| device != Device::Cpu);
        let reserved = reserved.map(|total| bounded(total as u64)).transpose()?;
        let millis = ((entry.ts - start) / 1000.0) as u64;
        let same =
            live.entry((device, arguments.address.map_or(size, |at| at as u64))).or_default();
        let made_up = index as u64 + 1;
        let (address, site) = if allocates {
            same.push(made_up);
            (made_up, site_in(open, device, journal))
        } else {
            let address = same.pop().unwrap_or_else(|| {
                earlier.push(made_earlier(device, size, made_up, journal));
                unexplained.entry(device).and_modify(|rest| *rest = rest.saturating_sub(size));
                made_up
            });
            (address, SiteId::NONE)
        };
        changes.push(Change { device, size, allocates, address, site, reserved, millis });
    }
    for (device, size) in unexplained.into_iter().filter(|&(_, size)| size > 0) {
        earlier.push(made_earlier(device, size, 0, journal));
    }
    Ok((changes, earlier))
}

fn made_earlier(device: Device, size: u64, address: u64, journal: &mut Journal) -> Change {
    let site = journal.site(Site { device, phase: Phase::Earlier, ..Site::default() });
    Change { device, size, allocates: true, address, site, reserved: None, millis: 0 }
}

fn site_in(scopes: &[&Entry], device: Device, journal: &mut Journal) -> SiteId {
    let mut site = Site { device, ..Site::default() };
    let mut frames = Vec::new();
    for name in scopes.iter().map(|scope| &*scope.name) {
        if let Some((file, line, function)) = python_frame(name) {
            frames.push(journal.frame(file, function, line, line));
        } else if name.starts_with("Optimizer.step") {
            site.phase = Phase::Optimizer;
        } else if name.starts_with("enumerate(DataLoader)") {
            site.phase = Phase::DataLoader;
        } else if name.starts_with("autograd::engine") || name.contains("Backward") {
            site.phase = Phase::Backward;
            site.op = journal.text(name.rsplit(": ").next().unwrap_or(name));
        } else if name.starts_with("aten::") && site.op == Default::default() {
            site.op = journal.text(name);
        }
    }
    site.stack = journal.stack(&frames);
    journal.site(site)
}

/// Splits a name such as `train.py(12): main`, which `with_stack=True` writes.
fn python_frame(name: &str) -> Option<(&str, u32, &str)> {
    let (place, function) = name.split_once("): ")?;
    let (file, line) = place.rsplit_once('(')?;
    Some((file, line.parse().ok()?, function))
}
