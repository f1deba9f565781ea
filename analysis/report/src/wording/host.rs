//! The words for the host's memory: how much was used, what grows in it, and how it ran out.

use whyoom_model::digest::{Climb, Digest, HostGrowth};
use whyoom_trace::{Ending, RemarkKind};

use crate::{
    finding::Finding,
    serving,
    words::{self, code, count, size},
};

/// Pinned memory is mentioned from a hundredth of what is in use.
const NEGLIGIBLE_PINNED_DIVISOR: u64 = 100;

/// How the run ended, if the host's memory ran out.
pub fn ending(digest: &Digest) -> Option<&'static str> {
    match digest.ending.as_ref()?.ending {
        Ending::HostOutOfMemory => {
            Some("The program ran out of the host's memory: the system refused a request.")
        }
        Ending::Killed => {
            Some("The program ran out of the host's memory, and the kernel killed it.")
        }
        Ending::WorkerKilled => Some(
            "A DataLoader worker was killed, which is what the kernel does when the host's memory runs out.",
        ),
        Ending::SharedMemoryFull => Some(
            "A DataLoader worker could not write its batch to shared memory, which is how a full `/dev/shm` shows.",
        ),
        _ => None,
    }
}

/// How much of the host's memory the run used, for the list of what a helper will ask.
pub fn usage(digest: &Digest) -> Option<String> {
    let mut text = format!("Up to {} resident.", size(digest.peak_resident?));
    let Some(host) = &digest.host else { return Some(text) };
    let of =
        |limit: Option<u64>| limit.map_or(String::new(), |limit| format!(" of {}", size(limit)));
    let workers = match host.peak.by_workers {
        0 => String::new(),
        bytes => format!(", {} of it in workers", size(bytes)),
    };
    text += &format!(
        " Without mapped files, {}{} in use{workers}.",
        size(host.peak.used),
        of(host.peak.limit)
    );
    if digest.has_remark(RemarkKind::Began) {
        text += " That counts any weights that a real run would hold there.";
    }
    if host.pinned > host.peak.used / NEGLIGIBLE_PINNED_DIVISOR {
        text += &format!(" {} pinned.", size(host.pinned));
    }
    if host.shared_peak.by_workers > 0 && host.shared_peak.shared_limit.is_some() {
        text += &format!(
            " `/dev/shm` had up to {}{}.",
            size(host.shared_peak.shared),
            of(host.shared_peak.shared_limit)
        );
    }
    Some(text)
}

pub fn leak(found: Finding, digest: &Digest, growth: Option<&HostGrowth>, climb: Climb) -> Finding {
    let rate = words::rate(digest, climb.bytes, climb.steps);
    let mut evidence = vec![format!("It was measured from {} on.", words::step(climb.first_step))];
    evidence.extend(growth.and_then(|growth| growth.length).map(|length| {
        format!(
            "It last had {}. Its size is scaled up from a sample of them.",
            count(length, "item")
        )
    }));
    let limit = digest.host.as_ref().and_then(|host| host.peak.limit);
    let outlook = serving::outlook(digest, &found, limit);
    let name = found.holder.as_deref().map_or(String::new(), code);
    let (summary, fix) = match growth {
        None => (
            format!(
                "The program takes ever more of the host's memory, beyond its tensors: {rate}. \
                 No Python container was seen to grow with it."
            ),
            "Look for a library that caches or leaks, such as plots that are never closed, and \
             for a dataset of very many Python objects, which each worker slowly copies.",
        ),
        Some(HostGrowth { max_length: Some(length), .. }) => (
            format!(
                "{name} is still filling up, towards its limit of {}: {rate}.",
                count(*length, "item")
            ),
            "Check that it fits when it is full, or store its items in a smaller type.",
        ),
        Some(HostGrowth { workers: 0, .. }) => (
            format!("{name} keeps growing in the host's memory: {rate}."),
            "Keep less of each item, write it to disk, or give the container a limit.",
        ),
        Some(HostGrowth { workers, .. }) => (
            format!(
                "{name} keeps growing in the DataLoader's {}: {rate}.",
                count((*workers).into(), "worker")
            ),
            "Do not keep samples in the dataset, or give that cache a limit. Each worker has a copy of its own.",
        ),
    };
    Finding {
        title: "The host's memory grows, step after step".into(),
        summary,
        outlook,
        fix: fix.into(),
        evidence,
        ..found
    }
}

pub fn copied(found: Finding, list: &HostGrowth) -> Finding {
    let name = found.holder.as_deref().map_or(String::new(), code);
    Finding {
        title: "Each DataLoader worker slowly copies the dataset".into(),
        summary: format!(
            "{name} holds {}. Each of the {} ends up with its own copy of every one that it reads: {} of the host's memory so far.",
            count(list.length.unwrap_or(0), "Python object"),
            count(list.workers.into(), "worker"),
            size(found.bytes)
        ),
        fix: "Store the items in one NumPy array, tensor or Arrow table, with no Python object for each. `np.array(strings)` does so for a list of strings. Fewer workers also help.".into(),
        evidence: vec![format!(
            "The first worker's own memory rose steadily from {} on, while no container in it grew. The others are taken to be like it.",
            words::step(list.climb.first_step)
        )],
        ..found
    }
}

pub fn garbage(found: Finding, cycle: &HostGrowth) -> Finding {
    Finding {
        title: "A reference cycle keeps finished work in the host's memory".into(),
        summary: format!(
            "The program has dropped these objects, but they refer to each other, so they keep {} until Python's garbage collector happens to run. It counts objects and not bytes, so it comes too late.",
            size(found.bytes)
        ),
        fix: super::growth::breaking_cycle(&cycle.holder.path),
        evidence: vec![format!(
            "One search found {} that no variable leads to.",
            count(cycle.length.unwrap_or(0), "such cycle")
        )],
        ..found
    }
}

pub fn full(found: Finding, digest: &Digest, how: Ending) -> Finding {
    let (title, fix) = match how {
        Ending::SharedMemoryFull => (
            "Shared memory ran out",
            "Make `/dev/shm` larger, as with Docker's `--shm-size`, or lower `num_workers`, \
             `prefetch_factor` or the batch size.",
        ),
        _ => (
            "The host's memory ran out",
            "Load less at a time, lower `num_workers` if there are workers, or ask for more \
             memory. The GPU's memory is not the limit here.",
        ),
    };
    Finding {
        title: title.into(),
        summary: "Nothing was seen to grow step after step.".into(),
        fix: fix.into(),
        evidence: Vec::from_iter(usage(digest)),
        ..found
    }
}
