//! Reads the numbers out of an out-of-memory error, in any of PyTorch's wordings.

use regex_lite::Regex;

use crate::{Bytes, Error, Result, limits, text};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// "CUDA", "HIP", "XPU", "MPS" or "CPU".
    pub backend: &'static str,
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
}

/// Patterns match text with its white space removed, since pastes wrap even inside words.
const START: &str = "(cuda|hip|xpu|mpsbackend)outofmemory|allocationondevice|defaultcpuallocator\
    |posix_memalign|preemptivelyrejected|error(:|\\(2\\):|=2:)outofmemory|triedtoallocate";
const SIZE: &str = r"(\d+(?:\.\d+)?(?:bytes|[kmgtpe]i?b))";
/// No wording is longer, even with a line for each of dozens of processes.
const LONGEST: usize = 4000;

pub fn parse(pasted: &str) -> Result<Message> {
    if pasted.len() > limits::MESSAGE_BYTES {
        return Err(limits::too_large("a pasted message", limits::MESSAGE_BYTES));
    }
    let squeezed = text::squeeze(pasted).to_ascii_lowercase();
    let pattern = |source: &str| Regex::new(&source.replace('§', SIZE)).expect("a fixed pattern");
    // A traceback may hold several errors. The first with numbers is the cause of the rest.
    let starts: Vec<usize> =
        pattern(START).find_iter(&squeezed).map(|m| m.start()).take(20).collect();
    let read = |start: usize| {
        let window: String = squeezed[start..].chars().take(LONGEST).collect();
        let next = pattern("triedtoallocate").find_iter(&window).nth(1).map(|m| m.start());
        read_numbers(&window[..next.unwrap_or(window.len())], &pattern)
    };
    let mut messages = starts.iter().map(|&start| read(start));
    let first = messages.next().ok_or(Error::NoMessage)?;
    Ok(if first.requested.is_some() {
        first
    } else {
        messages.find(|m| m.requested.is_some()).unwrap_or(first)
    })
}

fn read_numbers(text: &str, pattern: &impl Fn(&str) -> Regex) -> Message {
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
    let backends =
        [("hip", "HIP"), ("xpu", "XPU"), ("mps", "MPS"), ("defaultcpu", "CPU"), ("posix", "CPU")];
    let other = first(&["otherallocations:§"]);
    Message {
        backend: backends.iter().find(|(start, _)| text.starts_with(start)).map_or("CUDA", |b| b.1),
        requested: first(&["triedtoallocate(?:morethan)?§", "requested(?:size)?:§"]),
        capacity: first(&["§totalcapacity", "totalcapaci?tyof§", "maxallowed:§", "devicelimit:§"]),
        allocated,
        reserved: first(&["§reservedintotal"]).or(allocated.zip(cached).map(|(a, b)| a + b)),
        free: first(&["accordingtocuda\\):§", "§(?:is)?free"]),
        allowed: first(&["§allowed;", "memoryfraction\\):§"]),
        this_process: first(&["thisprocesshas§"]).or(allocated.zip(other).map(|(a, b)| a + b)),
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
            backend: "CUDA",
            requested: Some(20 * MIB),
            capacity: Some(8192 * MIB),
            allocated: Some(4096 * MIB),
            reserved: Some(4608 * MIB),
            free: Some(4 * MIB),
            allowed: None,
            this_process: Some(5632 * MIB),
        };
        assert_eq!(parse(RECENT), Ok(expected));
    }

    #[test]
    fn wrapping_quoting_and_escaping_change_nothing() {
        for (width, prefix) in [(7, "> "), (40, "&gt; &gt; "), (13, "# "), (30, "[rank1]: ")] {
            let lines = RECENT.as_bytes().chunks(width).map(String::from_utf8_lossy);
            let pasted: String = lines.map(|line| format!("{prefix}{line}\r\n")).collect();
            assert_eq!(
                parse(&format!("Traceback:\n  x = f(3)\n{pasted}")),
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
            (mps.backend, mps.requested, mps.capacity),
            ("MPS", Some(1024 * MIB), Some(6656 * MIB))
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
