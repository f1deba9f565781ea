//! Reads the numbers out of an out-of-memory error, in any of PyTorch's wordings.

use std::collections::BTreeSet;

use regex_lite::Regex;

use crate::{Bytes, Error, Result, limits, text};

/// Who says that memory ran out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    /// PyTorch's caching allocator, or the runtime under it.
    #[default]
    Gpu,
    Mps,
    /// PyTorch's `cudaMallocAsync` backend.
    AsyncPool,
    Host,
    Nccl,
    Cublas,
    Cudnn,
    /// vLLM has no room for its key-value cache.
    VllmCache,
    /// vLLM found less free memory at its start than it was told to use.
    VllmStart,
    /// A DataLoader's worker was killed.
    KilledWorker,
    SharedMemory,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub source: Source,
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
    /// The ranks whose lines in the log say that they ran out.
    pub ranks: Vec<u32>,
    /// The traceback's files and functions.
    pub frames: Vec<(String, String)>,
}

impl Message {
    pub fn cached(&self) -> Option<u64> {
        Some(self.reserved?.saturating_sub(self.allocated?))
    }

    /// The memory in use on the device that PyTorch had not reserved. It is worked out from what is
    /// free, or where that is not printed, as on MPS, from this process's own use.
    pub fn outside(&self) -> Option<u64> {
        let rest =
            || Some(self.capacity?.saturating_sub(self.free? + self.reserved.or(self.allocated)?));
        let own = || Some(self.this_process?.saturating_sub(self.reserved.or(self.allocated)?));
        rest().filter(|_| self.source != Source::AsyncPool).or_else(own).max(self.other_processes)
    }
}

/// How each wording starts. The patterns are for lower-case text with all white space removed,
/// since pasted text may be wrapped even inside a word.
const STARTS: [(Source, &str); 11] = [
    (
        Source::Gpu,
        r"(cuda|hip|xpu)outofmemory|preemptivelyrejected|error(:|\(2\):|=2:)outofmemory|triedtoallocate",
    ),
    (Source::Mps, "mpsbackendoutofmemory"),
    (Source::AsyncPool, "allocationondevice"),
    (
        Source::Host,
        r"defaultcpuallocator|posix_memalign|\[errno12\]cannotallocatememory|unabletoallocate[\d.]+.ibforanarray",
    ),
    (Source::Nccl, "(cuda|hip)failure2?'outofmemory'|failedtocudacalloc"),
    (Source::Cublas, "cublas_status_(alloc_failed|not_initialized)"),
    (
        Source::Cudnn,
        "unabletofindavalidcudnnalgorithm|wasunabletofindanengine|cudnn_status_(alloc_failed|not_initialized|internal_error)",
    ),
    (
        Source::VllmCache,
        "noavailablememoryforthecacheblocks|canbestoredinkvcache|largerthantheavailablekvcachememory",
    ),
    (Source::VllmStart, "onstartupislessthandesiredgpumemoryutilization"),
    (
        Source::KilledWorker,
        r"worker\(pid\d+\)iskilledbysignal:killed|dataloaderworker\(pid\(s\)[\d,]+\)exitedunexpectedly",
    ),
    (
        Source::SharedMemory,
        "outofsharedmemory|insufficientsharedmemory|iskilledbysignal:buserror|unableto(writetofile</torch_|allocatesharedmemory)",
    ),
];
/// How many messages of each source are read, in a log that repeats them.
const MOST_REPEATS: usize = 20;
const MOST_FRAMES: usize = 500;
/// A size with its unit. `§` stands for this in every pattern.
const SIZE: &str = r"(\d+(?:\.\d+)?(?:bytes|[kmgtpe]i?b))";
/// How many characters of one message are read. None is longer, even with a line for each of dozens
/// of processes.
const LONGEST_MESSAGE: usize = 4000;

pub fn parse(pasted: &str) -> Result<Message> {
    if pasted.len() > limits::MESSAGE_BYTES {
        return Err(limits::too_large("a pasted message", limits::MESSAGE_BYTES));
    }
    let squeezed = text::squeeze(pasted).to_ascii_lowercase();
    let pattern = |source: &str| Regex::new(&source.replace('§', SIZE)).expect("a fixed pattern");
    let (mut starts, request) = (Vec::new(), pattern("triedtoallocate"));
    for (source, start) in STARTS {
        starts.extend(
            pattern(start)
                .find_iter(&squeezed)
                .take(MOST_REPEATS)
                .map(|found| (found.start(), source)),
        );
    }
    starts.sort_by_key(|&(start, _)| start);
    let read = |&(start, source): &(usize, Source)| {
        let window: String = squeezed[start..].chars().take(LONGEST_MESSAGE).collect();
        let next = request.find_iter(&window).nth(1).map(|m| m.start());
        read_numbers(source, &window[..next.unwrap_or(window.len())], &pattern)
    };
    // A traceback may hold several errors, and the least vague is taken. The allocator's own, with
    // numbers, is the cause of the rest. A worker's death or a bare "out of memory" says least.
    let vagueness = |message: &Message| match message.source {
        Source::Gpu | Source::Mps | Source::AsyncPool | Source::Host
            if message.requested.is_some() =>
        {
            0
        }
        Source::Gpu => 3,
        Source::KilledWorker => 2,
        _ => 1,
    };
    let best = starts.iter().map(read).min_by_key(vagueness).ok_or(Error::NoMessage)?;
    let frames = pattern(r#"File \\?"?([^"\s,]+\.py)(?:\\?", line |:)\d+, in (?:\w+\.)*(\w+)"#);
    let frames = frames
        .captures_iter(pasted)
        .take(MOST_FRAMES)
        .map(|found| (found[1].into(), found[2].into()));
    let ranks = pattern(r"\[rank(\d{1,6})\]:[^\n\[]*out of memory");
    let ranks: BTreeSet<u32> =
        ranks.captures_iter(pasted).filter_map(|found| found[1].parse().ok()).collect();
    Ok(Message { frames: frames.collect(), ranks: ranks.into_iter().collect(), ..best })
}

fn read_numbers(source: Source, text: &str, pattern: &impl Fn(&str) -> Regex) -> Message {
    let find = |source: &&str| {
        let size = pattern(source).captures(text)?[1].parse::<Bytes>().ok()?;
        // 2^64 bytes stands for "unknown" in some versions.
        Some(size.0).filter(|&size| size <= 1 << 60)
    };
    let first = |sources: &[&str]| sources.iter().find_map(find);
    let allocated = first(&[
        "§alreadyallocated",
        "§isallocatedbypytorch",
        "mpsallocated:§",
        "currentlyallocated:§",
    ]);
    let cached = first(&["§cached", "§isreservedbypytorchbutunallocated"]);
    let other = first(&["otherallocations:§"]);
    let reserved = first(&["§reservedintotal"]).or(allocated.zip(cached).map(|(a, b)| a + b));
    let this_process = first(&["thisprocesshas§"]).or(allocated.zip(other).map(|(a, b)| a + b));
    let listed = pattern(r"process\d+has§");
    let listed = listed.captures_iter(text).filter_map(|found| found[1].parse::<Bytes>().ok());
    let mut others: Vec<u64> = listed.map(|size| size.0.min(limits::SIZE)).collect();
    // In a container, PyTorch lists its own process among the others. Take it to be the smallest
    // one that is large enough to hold what PyTorch has reserved.
    others.sort_unstable();
    let ours =
        others.iter().position(|&size| Some(size) >= reserved).filter(|_| this_process.is_none());
    let ours = ours.map(|index| others.remove(index));
    Message {
        source,
        other_processes: (!others.is_empty()).then(|| others.iter().sum()),
        in_private_pools: first(&["§allocatedinprivatepools"]),
        requested: match source {
            Source::Nccl => first(&["calloc(?:async)?§"]),
            _ => first(&[
                "triedtoallocate(?:morethan)?§",
                "requested(?:size)?:§",
                "^unabletoallocate§",
            ]),
        },
        capacity: first(&["§totalcapacity", "totalcapaci?tyof§", "maxallowed:§", "devicelimit:§"]),
        allocated,
        reserved,
        free: first(&["accordingtocuda\\):§", "§(?:is)?free"]),
        allowed: first(&["§allowed;", "memoryfraction\\):§"]),
        this_process: this_process.or(ours),
        ..Message::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const RECENT: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB. \
        GPU 0 has a total capacity of 8.00 GiB of which 4.00 MiB is free. Process 77 has 2.00 GiB \
        memory in use. Including non-PyTorch memory, this process has 5.50 GiB memory in use. Of the \
        allocated memory 4.00 GiB is allocated by PyTorch, and 512.00 MiB is reserved by PyTorch but \
        unallocated.";

    #[test]
    fn the_recent_wording_gives_every_number() {
        let expected = Message {
            requested: Some(20 * MIB),
            capacity: Some(8192 * MIB),
            allocated: Some(4096 * MIB),
            reserved: Some(4608 * MIB),
            free: Some(4 * MIB),
            allowed: None,
            this_process: Some(5632 * MIB),
            other_processes: Some(2048 * MIB),
            ..Message::default()
        };
        assert_eq!(parse(RECENT), Ok(expected));
    }

    #[test]
    fn wrapping_quoting_and_escaping_change_nothing() {
        for (width, prefix) in [(7, "> "), (40, "&gt; &gt; "), (13, "# "), (30, "[rank1]: ")] {
            let lines = RECENT.as_bytes().chunks(width).map(String::from_utf8_lossy);
            let pasted: String = lines.map(|line| format!("{prefix}{line}\r\n")).collect();
            assert_eq!(
                parse(&format!("Traceback:\n  x = f(3)\n{pasted}"))
                    .map(|it| Message { ranks: vec![], ..it }),
                parse(RECENT),
                "{prefix}"
            );
        }
    }

    #[test]
    fn cached_excludes_allocated_in_the_old_wording() {
        let old = "CUDA out of memory. Tried to allocate 2.00 MiB (GPU 0; 4.00 GiB total capacity; \
            3.00 GiB already allocated; 1.00 MiB free; 100.00 MiB cached)";
        assert_eq!(parse(old).unwrap().reserved, Some(3172 * MIB));
    }

    #[test]
    fn other_backends_are_read() {
        let mps = "MPS backend out of memory (MPS allocated: 5.00 GB, other allocations: 1.00 GB, \
            max allowed: 6.50 GB). Tried to allocate 1024.00 MB on private pool.";
        let mps = parse(mps).unwrap();
        assert_eq!(
            (mps.source, mps.requested, mps.capacity),
            (Source::Mps, Some(1024 * MIB), Some(6656 * MIB))
        );
        let pool = "Allocation on device 0 would exceed allowed memory. (out of memory)\n\
            Currently allocated     : 3.00 GiB\nRequested               : 2.00 GiB\n\
            Device limit            : 4.00 GiB\nFree (according to CUDA): 0 bytes\n\
            PyTorch limit (set by user-supplied memory fraction)\n   : 17179869184.00 GiB";
        let pool = parse(pool).unwrap();
        assert_eq!((pool.requested, pool.free, pool.allowed), (Some(2048 * MIB), Some(0), None));
    }

    #[test]
    fn other_text_is_no_message() {
        assert_eq!(parse("ValueError: shapes differ"), Err(Error::NoMessage));
    }
}
