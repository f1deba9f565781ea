//! Finds the out-of-memory error in pasted text or a log, and reads its figures and its traceback.

mod figures;
mod traceback;
mod wordings;

use std::collections::BTreeSet;

pub use figures::Figures;
use regex_lite::Regex;
use whyoom_semantics::Context;
pub use wordings::{Killer, Source, Vendor};

use crate::{Error, Result, limits, text};

/// This much of a log's end is searched first. It nearly always has the error, and an error before
/// it is more likely one that the program survived.
const RECENT_BYTES: usize = 1 << 20;
/// A log is searched this far to either side of its error for the name of a program.
const NEARBY_BYTES: usize = 8 << 10;
/// How many lines before an error, its own included, may say what was going on.
const LEAD_LINES: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub source: Source,
    pub figures: Figures,
    pub vendor: Vendor,
    /// The wording is that of torch 2.0 or earlier, which has no expandable segments.
    pub is_old_torch: bool,
    /// The ranks whose lines in the log say that they ran out.
    pub ranks: Vec<u32>,
    pub context: Context,
    /// The traceback has Windows' paths.
    pub is_windows: bool,
}

/// An error that the text may be about.
struct Candidate {
    /// Where it starts in the squeezed text.
    start: usize,
    source: Source,
    figures: Figures,
}

impl Candidate {
    /// A log may hold several errors, and the least vague is taken. An allocator's own, with its
    /// figures, is the cause of the rest. A process that dies may only have followed another.
    fn vagueness(&self) -> u8 {
        let Figures { requested, capacity, allocated, .. } = self.figures;
        match self.source {
            Source::Host if requested.is_some() => 0,
            Source::Gpu | Source::Mps | Source::AsyncPool if requested.is_some() => {
                u8::from(capacity.is_none()) + u8::from(allocated.is_none())
            }
            // The kernel does the killing for the others, whose own reports say which limit it was.
            Source::Killed(Killer::Kernel | Killer::Container) => 4,
            Source::Gpu => 5,
            Source::KilledWorker => 6,
            _ => 3,
        }
    }
}

/// Reads only the end of a long text.
pub fn parse(pasted: &str) -> Result<Message> {
    let earlier = || text::last(pasted, limits::LOG_END_BYTES);
    read(text::last(pasted, RECENT_BYTES))
        .or_else(|| (pasted.len() > RECENT_BYTES).then(earlier).and_then(read))
        .ok_or(Error::NoMessage)
}

fn read(pasted: &str) -> Option<Message> {
    let log = text::without_markup(pasted);
    // Pasted text may be wrapped even inside a word, so wordings are sought with no white space.
    // For each line, `ends` has where it ends in that text and in the log.
    let (mut squeezed, mut ends, mut end) = (String::new(), Vec::new(), 0);
    for line in log.split_inclusive(['\n', '\r']) {
        squeezed += &text::squeeze_line(line).replace('\\', "").to_ascii_lowercase();
        end += line.len();
        ends.push((squeezed.len(), end));
    }
    let ranks = ranks(&log);
    let (message, line_end) = match choose(&squeezed, ranks.len() > 1) {
        Some(Candidate { start, source, figures }) => {
            let wording = figures::wording_at(&squeezed, start);
            let is_old_torch = wording.contains("alreadyallocated");
            let vendor = wordings::vendor(&squeezed);
            let line = ends.partition_point(|&(end, _)| end <= start);
            (Message { source, figures, vendor, is_old_torch, ..Message::default() }, ends[line].1)
        }
        None => {
            let (source, end) = wordings::last_words(&log)?;
            (Message { source, ..Message::default() }, end)
        }
    };
    let (before, after) = log.split_at(line_end);
    let nearby = [text::last(before, NEARBY_BYTES), text::first(after, NEARBY_BYTES)];
    // A launcher prints its own traceback after a kill, which says nothing of the program.
    let (traceback, lead) = match message.source {
        Source::Killed(_) => (Default::default(), lead(traceback::without_last(nearby[0]))),
        _ => (traceback::beside(before, after), lead(nearby[0])),
    };
    let context = Context::new(&traceback.calls, &nearby.concat(), &lead);
    Some(Message { ranks, context, is_windows: traceback.is_windows, ..message })
}

/// The last lines of a log, back to any progress bar that had finished.
fn lead(log: &str) -> String {
    let lines = log.rsplit(['\n', '\r']).filter(|line| !line.trim().is_empty());
    lines.take(LEAD_LINES).take_while(|line| !line.contains("100%")).collect()
}

/// Of equally clear errors, the last is the one that ended the program. But when several ranks ran
/// out, they did so together, and the first one is taken.
fn choose(squeezed: &str, has_several_ranks: bool) -> Option<Candidate> {
    let read = |(start, source)| Candidate {
        start,
        source,
        figures: figures::read(source, squeezed, start),
    };
    let mut all: Vec<Candidate> = wordings::starts(squeezed).map(read).collect();
    if all.iter().all(|candidate| candidate.figures.requested.is_none()) {
        all.extend(wordings::fragments(squeezed).map(read));
    }
    all.retain(|candidate| !wordings::has_other_cause(candidate.source, squeezed));
    all.sort_by_key(|candidate| candidate.start);
    // A process that is killed for its RAM was still running, so it had caught any earlier error.
    let is_kill = |candidate: &Candidate| matches!(candidate.source, Source::Killed(_));
    if all.last().is_some_and(is_kill) {
        all.retain(|candidate| is_kill(candidate) || candidate.source == Source::Host);
    }
    if !has_several_ranks {
        all.reverse();
    }
    all.into_iter()
        .min_by_key(|candidate| (candidate.vagueness(), candidate.figures == Figures::default()))
}

fn ranks(log: &str) -> Vec<u32> {
    let pattern = Regex::new(r"\[rank(\d{1,6})\]:[^\[]*out of memory").expect("a fixed pattern");
    let lines = log.lines().filter(|line| line.contains("[rank") && line.contains("out of memory"));
    let found = lines.flat_map(|line| pattern.captures_iter(line));
    found.filter_map(|found| found[1].parse().ok()).collect::<BTreeSet<u32>>().into_iter().collect()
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

    fn figures(text: &str) -> Figures {
        parse(text).unwrap().figures
    }

    #[test]
    fn the_recent_wording_gives_every_number() {
        let expected = Figures {
            device: Some(0),
            requested: Some(20 * MIB),
            capacity: Some(8192 * MIB),
            allocated: Some(4096 * MIB),
            reserved: Some(4608 * MIB),
            free: Some(4 * MIB),
            this_process: Some(5632 * MIB),
            other_processes: Some(2048 * MIB),
            ..Figures::default()
        };
        assert_eq!(figures(RECENT), expected);
    }

    #[test]
    fn wrapping_quoting_and_escaping_change_nothing() {
        for (width, prefix) in [(7, "> "), (40, "&gt; &gt; "), (13, "# "), (30, "[rank1]: ")] {
            let lines = RECENT.as_bytes().chunks(width).map(String::from_utf8_lossy);
            let pasted: String = lines.map(|line| format!("{prefix}{line}\r\n")).collect();
            assert_eq!(figures(&format!("Traceback:\n{pasted}")), figures(RECENT), "{prefix}");
        }
        let changes = [
            (".", r"\."),
            (".", r"\\."),
            (".00", ",00"),
            (" ", "&nbsp;"),
            (" is ", r"\nis "),
            ("20.00", "\x1b[1;36m20.00\x1b[0m"),
        ];
        for (plain, pasted) in changes {
            assert_eq!(figures(&RECENT.replace(plain, pasted)), figures(RECENT), "{pasted}");
        }
    }

    #[test]
    fn cached_excludes_allocated_in_the_old_wording() {
        let old = "CUDA out of memory. Tried to allocate 2.00 MiB (GPU 0; 4.00 GiB total capacity; \
            3.00 GiB already allocated; 1.00 MiB free; 100.00 MiB cached)";
        assert_eq!(figures(old).reserved, Some(3172 * MIB));
    }

    #[test]
    fn other_backends_are_read() {
        let mps = "MPS backend out of memory (MPS allocated: 5.00 GB, other allocations: 1.00 GB, \
            max allowed: 6.50 GB). Tried to allocate 1024.00 MB on private pool.";
        let mps = parse(mps).unwrap();
        assert_eq!(
            (mps.source, mps.figures.requested, mps.figures.capacity),
            (Source::Mps, Some(1024 * MIB), Some(6656 * MIB))
        );
        let pool = "Allocation on device 0 would exceed allowed memory. (out of memory)\n\
            Currently allocated     : 3.00 GiB\nRequested               : 2.00 GiB\n\
            Device limit            : 4.00 GiB\nFree (according to CUDA): 0 bytes\n\
            PyTorch limit (set by user-supplied memory fraction)\n   : 17179869184.00 GiB";
        let pool = figures(pool);
        assert_eq!((pool.requested, pool.free, pool.allowed), (Some(2048 * MIB), Some(0), None));
    }

    #[test]
    fn the_last_whole_error_of_a_long_log_is_read() {
        let caught = RECENT.replace("20.00 MiB", "7.00 GiB");
        let steps = "step 1 loss 0.5\n".repeat(RECENT_BYTES / 16);
        let cut = &caught[..90];
        for log in [format!("{caught}\n{RECENT}\n{cut}"), format!("{caught}\n{RECENT}\n{steps}")] {
            assert_eq!(figures(&log), figures(RECENT));
        }
    }

    #[test]
    fn of_several_ranks_the_first_is_read() {
        let later = RECENT.replace("20.00 MiB", "7.00 GiB");
        let message = parse(&format!("[rank3]: {RECENT}\n[rank0]: {later}")).unwrap();
        assert_eq!((message.ranks, message.figures), (vec![0, 3], figures(RECENT)));
    }

    #[test]
    fn each_report_of_a_kill_is_read() {
        let gib = |count: u64| Some(count << 30);
        let cases = [
            ("failed (exitcode: -9) local_rank: 0", Killer::Unknown, None, None),
            ("['python', 'a.py'] exits with return code = -9", Killer::Unknown, None, None),
            ("Command 'a.py' died with <Signals.SIGKILL: 9>.", Killer::Unknown, None, None),
            ("trainer-1 exited with code 137", Killer::Unknown, None, None),
            ("epoch 3: 41%|####  | 41/100 [01:02<01:30]Killed\n$", Killer::Unknown, None, None),
            ("go.sh: line 4:  812 Killed    python a.py", Killer::Unknown, None, None),
            ("step 9\rKilled\r$ ", Killer::Unknown, None, None),
            ("zsh: killed     python a.py", Killer::Unknown, None, None),
            (
                "Detected 1 oom_kill event in StepId=7.0. have been OOM Killed",
                Killer::Slurm,
                None,
                None,
            ),
            (
                "Job 7 exceeded memory limit (9437184 > 8388608), being killed",
                Killer::Slurm,
                gib(9),
                gib(8),
            ),
            ("Reason: OOMKilled\nExit Code: 137", Killer::Container, None, None),
            ("\"OOMKilled\": true, \"ExitCode\": 137", Killer::Container, None, None),
            ("TERM_MEMLIMIT: job killed\nMax Memory : 4096 MB", Killer::Lsf, gib(4), None),
            (
                "PBS: job killed: mem 9437184kb exceeded limit 8388608kb",
                Killer::Pbs,
                gib(9),
                gib(8),
            ),
            (
                "Out of memory: Killed process 7 (python) anon-rss:2097152kB",
                Killer::Kernel,
                gib(2),
                None,
            ),
            (
                "the node running low on memory. It was running was 15.00GB / 16.00GB",
                Killer::Ray,
                gib(15),
                gib(16),
            ),
            ("Your session crashed after using all available RAM.", Killer::Notebook, None, None),
        ];
        for (text, killer, host_used, host_limit) in cases {
            let message = parse(text).expect(text);
            let expected = Figures { host_used, host_limit, ..Figures::default() };
            assert_eq!(
                (message.source, message.figures),
                (Source::Killed(killer), expected),
                "{text}"
            );
        }
    }

    #[test]
    fn a_schedulers_kill_for_ram_outranks_an_error_that_was_caught() {
        let log = format!("{RECENT}\nEpoch 7\nDetected 1 oom_kill event in StepId=5.0");
        assert_eq!(parse(&log).unwrap().source, Source::Killed(Killer::Slurm));
    }

    #[test]
    fn a_kill_that_follows_the_gpus_error_is_not_the_cause() {
        let log = "RuntimeError: CUDA error: out of memory\nfailed (exitcode: -9)";
        assert_eq!(parse(log).unwrap().source, Source::Gpu);
    }

    #[test]
    fn a_kill_is_laid_to_loading_only_while_its_progress_bar_runs() {
        let stage = |bars: &str| {
            let launcher = "Traceback (most recent call last):\n a\n b\n c\n d\nexit code -9";
            parse(&format!("Loading checkpoint shards: {bars}{launcher}")).unwrap().context.stage
        };
        assert_eq!(stage("50%"), Some(whyoom_semantics::Stage::Loading));
        assert_eq!(stage("50%\rLoading checkpoint shards: 100%\n"), None);
    }

    #[test]
    fn a_servers_figures_are_kept() {
        let cache = figures(
            "the models's max seq len (8192), (2.00 GiB KV cache is needed, which is larger than \
             the available KV cache memory (1.00 GiB). The estimated maximum model length is 4096.",
        );
        assert_eq!((cache.kv_needed, cache.kv_available), (Some(2048 * MIB), Some(1024 * MIB)));
        assert_eq!((cache.tokens_wanted, cache.tokens_that_fit), (Some(8192), Some(4096)));
        let start = figures(
            "Free memory on device cuda:0 (2.0/10.0 GiB) on startup is less than desired GPU \
             memory utilization (0.9, 9.0 GiB).",
        );
        let expected = [2, 10, 9].map(|gib| Some(gib << 30));
        assert_eq!([start.free, start.capacity, start.server_share], expected);
    }

    #[test]
    fn other_text_is_no_message() {
        let texts = [
            "ValueError: shapes differ",
            "Assertion `srcIndex < srcSelectDimSize` failed.\nCUBLAS_STATUS_NOT_INITIALIZED",
            "killed by signal: Segmentation fault.\nDataLoader worker (pid(s) 4) exited unexpectedly",
            "Meeting room killed it",
            "INFO GET /a status=137 ms",
            "\"OOMKilled\": false, \"ExitCode\": 1",
            "[launch.py:1:sigkill_handler] Killing subprocess 7; exits with return code = -99",
            "JOB 7 CANCELLED DUE TO TIME LIMIT\nexit code 137",
            "Unable to shutdown process 7 via SIGTERM, forcefully exiting via Signals.SIGKILL",
            "ImportError: cannot allocate memory in static TLS block",
            "We killed the job, as it was slow",
        ];
        for text in texts {
            assert_eq!(parse(text), Err(Error::NoMessage), "{text}");
        }
    }
}
