//! The figures of one error.

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use super::{Killer, Source};
use crate::{Bytes, limits, text};

/// A size with its unit. `§` stands for this in every pattern. A translated page may have a comma
/// for the point.
const SIZE: &str = r"(\d+(?:,\d{3})*(?:\.\d+|,\d\d)?(?:bytes|[kmgtpe]i?b))";
/// How much of one message is read. None is longer, even with a line for each of dozens of
/// processes.
const LONGEST_MESSAGE: usize = 4000;
/// Servers and NumPy give figures up to this far before the words that they are known by.
const LONGEST_PREAMBLE: usize = 150;
/// No real request is larger than an exbibyte. Some versions print 2^64 for "unknown".
const LARGEST_SIZE: u64 = 1 << 60;

/// Sizes are in bytes. A figure that the message does not give is `None`, and never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Figures {
    /// The GPU's index.
    pub device: Option<u64>,
    pub requested: Option<u64>,
    pub capacity: Option<u64>,
    pub allocated: Option<u64>,
    /// Always includes `allocated`.
    pub reserved: Option<u64>,
    pub free: Option<u64>,
    /// The limit from `set_per_process_memory_fraction`.
    pub allowed: Option<u64>,
    /// This process's use, PyTorch's or not.
    pub this_process: Option<u64>,
    pub other_processes: Option<u64>,
    pub in_private_pools: Option<u64>,
    /// The part of the GPU that vLLM was told to use.
    pub server_share: Option<u64>,
    /// The key-value cache that a server's longest request needs, and what it has.
    pub kv_needed: Option<u64>,
    pub kv_available: Option<u64>,
    /// The same two, in tokens.
    pub tokens_wanted: Option<u64>,
    pub tokens_that_fit: Option<u64>,
    /// The host's memory in use at a kill, and the limit on it.
    pub host_used: Option<u64>,
    pub host_limit: Option<u64>,
}

impl Figures {
    pub fn cached(&self) -> Option<u64> {
        Some(self.reserved?.saturating_sub(self.allocated?))
    }

    /// The memory in use on the device that PyTorch is known not to have reserved. In a message
    /// that is cut short, only the other processes' part may be known.
    pub fn outside(&self) -> Option<u64> {
        let beside = |ours: Option<u64>| Some(self.capacity?.saturating_sub(self.free? + ours?));
        // MPS does not say what is free, and has no cache apart from what is allocated.
        let in_this_process = || Some(self.this_process?.saturating_sub(self.allocated?));
        let rest = match self.free {
            Some(_) => beside(self.reserved.or(self.this_process)),
            None => in_this_process(),
        };
        rest.max(self.other_processes)
    }

    /// Whether PyTorch counts more than the driver says that the whole process has. It does so
    /// for a vLLM that is asleep, whose tensors keep their addresses and give back their memory.
    pub fn is_overcounted(&self) -> bool {
        self.allocated.zip(self.this_process).is_some_and(|(allocated, all)| allocated > all)
    }
}

fn pattern(source: &str) -> Regex {
    Regex::new(&source.replace('§', SIZE)).expect("a fixed pattern")
}

fn parse_size(text: &str) -> Option<u64> {
    let has_decimal_comma = text
        .rsplit_once(',')
        .is_some_and(|(_, end)| end.bytes().take_while(u8::is_ascii_digit).count() == 2);
    let size = text.replace(',', if has_decimal_comma { "." } else { "" }).parse::<Bytes>().ok()?;
    Some(size.0).filter(|&size| size <= LARGEST_SIZE)
}

/// The size that the first pattern to match finds.
fn size(text: &str, patterns: &[&str]) -> Option<u64> {
    patterns.iter().find_map(|source| parse_size(&pattern(source).captures(text)?[1]))
}

/// A figure that is printed without its unit.
fn size_in(unit: &str, text: &str, source: &str) -> Option<u64> {
    parse_size(&format!("{}{unit}", &pattern(source).captures(text)?[1]))
}

fn number(text: &str, patterns: &[&str]) -> Option<u64> {
    patterns.iter().find_map(|source| pattern(source).captures(text)?[1].parse().ok())
}

/// The message that starts at `start`, without the next one's figures.
pub fn wording_at(squeezed: &str, start: usize) -> &str {
    let text = text::first(&squeezed[start..], LONGEST_MESSAGE);
    text.match_indices("triedtoallocate").nth(1).map_or(text, |(next, _)| &text[..next])
}

/// `squeezed` is in lower case, with no white space.
pub fn read(source: Source, squeezed: &str, start: usize) -> Figures {
    let text = wording_at(squeezed, start);
    let whole = &[text::last(&squeezed[..start], LONGEST_PREAMBLE), text].concat();
    let none = Figures::default();
    match source {
        Source::Gpu | Source::Mps | Source::AsyncPool => of_allocator(text),
        Source::Host => {
            let requested = size(text, &["triedtoallocate§"])
                .or(size(whole, &["unabletoallocate§", "unabletommap§"]));
            Figures { requested, ..none }
        }
        Source::Nccl => Figures { requested: size(text, &["calloc(?:async)?§"]), ..none },
        Source::ServerCache => Figures {
            kv_needed: size(whole, &["§kvcacheisneeded"]),
            kv_available: size(whole, &[r"availablekvcachememory\(§"]),
            tokens_wanted: number(whole, &[r"maxseqlen\((\d+)\)"]),
            tokens_that_fit: number(whole, &[r"inkvcache\((\d+)\)", r"modellengthis(\d+)\."]),
            ..none
        },
        Source::VllmStart => Figures {
            free: size_in("gib", whole, r"\(([\d.]+)/[\d.]+gib\)onstartup"),
            capacity: size(whole, &[r"/§\)onstartup"]),
            server_share: size(whole, &[r"utilization\([\d.]+,§"]),
            ..none
        },
        Source::Killed(killer) => of_kill(killer, text),
        Source::Cublas | Source::Cudnn | Source::KilledWorker | Source::SharedMemory => none,
    }
}

fn of_kill(killer: Killer, text: &str) -> Figures {
    let (host_used, host_limit) = match killer {
        Killer::Slurm => (
            size_in("kb", text, r"memorylimit\((\d+)>"),
            size_in("kb", text, r"memorylimit\(\d+>(\d+)"),
        ),
        Killer::Pbs => (size(text, &["mem(?:jobtotal)?§"]), size(text, &["exceededlimit§"])),
        Killer::Lsf => (size(text, &["maxmemory:§"]), size(text, &["totalrequestedmemory:§"])),
        Killer::Ray => (size(text, &["runningwas§/"]), size(text, &[r"runningwas[\d.]+gb/§"])),
        Killer::Condor => (
            size_in("mb", text, r"usage:(\d+)megabytes"),
            size_in("mb", text, r"limitof(\d+)megabytes"),
        ),
        Killer::Kernel => (size(text, &["anon-rss:§"]), size(text, &[r"memory:usage\d+kb,limit§"])),
        Killer::Container | Killer::Notebook | Killer::Unknown => (None, None),
    };
    Figures { host_used, host_limit, ..Figures::default() }
}

fn of_allocator(text: &str) -> Figures {
    let allocated = size(
        text,
        &["§alreadyallocated", "§isallocatedbypytorch", "mpsallocated:§", "currentlyallocated:§"],
    );
    let with_allocated = |patterns| Some(allocated? + size(text, patterns)?);
    let reserved = size(text, &["§reservedintotal"])
        .or(with_allocated(&["§cached", "§isreservedbypytorchbutunallocated"]))
        .map(|reserved| reserved.max(allocated.unwrap_or(0)));
    // Some drivers say of every process that it has nothing.
    let this_process = size(text, &["thisprocesshas§"])
        .filter(|&size| size > 0)
        .or(with_allocated(&["otherallocations:§"]));
    let listed = pattern(r"process\d+has§");
    let listed = listed.captures_iter(text).filter_map(|found| parse_size(&found[1]));
    let listed = listed.filter(|size| (1..limits::SIZE).contains(size)).collect();
    let (this_process, other_processes) = split_processes(this_process, listed, reserved);
    Figures {
        device: number(text, &[r"gpu(\d+)(?:;|hasatotal)", r"^allocationondevice(\d+)would"]),
        requested: size(text, &["triedtoallocate(?:morethan)?§", "requested(?:size)?:§"]),
        capacity: size(
            text,
            &["§totalcapacity", "totalcapaci?tyof§", "maxallowed:§", "devicelimit:§"],
        ),
        allocated,
        reserved,
        free: size(text, &[r"accordingtocuda\):§", "§(?:is)?free"]),
        allowed: size(text, &["§allowed;", r"memoryfraction\):§"]),
        this_process,
        other_processes,
        in_private_pools: size(text, &["§allocatedinprivatepools"]),
        ..Figures::default()
    }
}

/// This process's use, and that of all others.
///
/// In a container, PyTorch lists its own process among the others. It is taken to be the smallest
/// that can hold what PyTorch has reserved. If that is unknown, it is taken to be the largest, so
/// that the others are not blamed for it.
fn split_processes(
    this_process: Option<u64>,
    mut listed: Vec<u64>,
    reserved: Option<u64>,
) -> (Option<u64>, Option<u64>) {
    listed.sort_unstable();
    let this_process = this_process.or_else(|| {
        let fitting = listed.iter().position(|&size| reserved.is_some_and(|least| size >= least));
        Some(listed.remove(fitting.or(listed.len().checked_sub(1))?))
    });
    (this_process, (!listed.is_empty()).then(|| listed.iter().sum()))
}
