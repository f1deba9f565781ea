//! The words by which each library, kernel and scheduler says that memory ran out.

use regex_lite::Regex;

use crate::text;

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
    /// vLLM or SGLang has no room for its key-value cache.
    ServerCache,
    /// vLLM found less free memory at its start than it was told to use.
    VllmStart,
    /// A DataLoader's worker died.
    KilledWorker,
    Killed(Killer),
    SharedMemory,
}

/// Who reports that it killed the program for using too much of the host's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Killer {
    Kernel,
    /// Kubernetes or Docker.
    Container,
    Slurm,
    Lsf,
    Pbs,
    Condor,
    Ray,
    /// Colab or Kaggle.
    Notebook,
    /// The log shows only SIGKILL. Memory is its likeliest reason, but not its only one.
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
    Other,
}

/// How each wording starts, in lower case and with no white space.
const STARTS: [(Source, &[&str]); 18] = [
    (
        Source::Gpu,
        &[
            "cudaoutofmemory",
            "hipoutofmemory",
            "xpuoutofmemory",
            "npuoutofmemory",
            "preemptivelyrejected",
            "error:outofmemory",
            "error(2):outofmemory",
            "error=2:outofmemory",
            "[cuda]:outofmemory",
            "cudamallocfailed:outofmemory",
            "cudaerrormemoryallocation",
            "cuda_error_out_of_memory",
            "hiperroroutofmemory",
        ],
    ),
    (Source::Mps, &["mpsbackendoutofmemory"]),
    (Source::AsyncPool, &["allocationondevice"]),
    (
        Source::Host,
        &[
            "defaultcpuallocator",
            "posix_memalign",
            "cannotallocatememory",
            "memoryerror:unabletoallocate",
            "ibforanarray",
            "std::bad_alloc",
            "pagingfileistoosmall",
        ],
    ),
    (Source::Nccl, &["failure'outofmemory'", "failure2'outofmemory'", "failedtocudacalloc"]),
    (Source::Cublas, &["cublas_status_alloc_failed", "cublas_status_not_initialized"]),
    (
        Source::Cudnn,
        &[
            "unabletofindavalidcudnnalgorithm",
            "wasunabletofindanengine",
            "cudnn_status_alloc_failed",
            "cudnn_status_not_initialized",
            "cudnn_status_internal_error",
        ],
    ),
    (
        Source::ServerCache,
        &[
            "noavailablememoryforthecacheblocks",
            "canbestoredinkvcache",
            "largerthantheavailablekvcachememory",
            "pleasetrytoincrease--mem-fraction-static",
        ],
    ),
    (Source::VllmStart, &["onstartupislessthandesiredgpumemoryutilization"]),
    (Source::KilledWorker, &[")iskilledbysignal:killed", "dataloaderworker(pid(s)"]),
    (
        Source::SharedMemory,
        &[
            "outofsharedmemory",
            "insufficientsharedmemory",
            "iskilledbysignal:buserror",
            "unabletowritetofile</torch_",
            "unabletoallocatesharedmemory",
        ],
    ),
    (
        Source::Killed(Killer::Kernel),
        &["outofmemory:kill", "invokedoom-killer", "oom-kill:constraint", "result'oom-kill'"],
    ),
    (
        Source::Killed(Killer::Container),
        &[
            "reason:oomkilled",
            "reason\":\"oomkilled",
            "\"oomkilled\":true",
            "nodewaslowonresource:memory",
        ],
    ),
    (
        Source::Killed(Killer::Slurm),
        &[
            "oom-killevent",
            "oom_killevent",
            "exceededjobmemorylimit",
            "exceededmemorylimit(",
            "exceededstepmemorylimit",
        ],
    ),
    (Source::Killed(Killer::Lsf), &["term_memlimit"]),
    (Source::Killed(Killer::Pbs), &["jobkilled:mem", "jobkilled:vmem", "cgroupmemlimitexceeded"]),
    (Source::Killed(Killer::Condor), &["goneovermemorylimit", "goneovercgroupmemorylimit"]),
    (
        Source::Killed(Killer::Ray),
        &["noderunninglowonmemory", "killedduetomemorypressure", "rayoutofmemoryerror"],
    ),
];

/// What is left of a GPU's error when its start was not pasted. These occur inside other wordings
/// too, so they count only where none of those has figures.
const FRAGMENTS: [(Source, &[&str]); 2] = [
    (
        Source::Gpu,
        &[
            "triedtoallocate",
            "hasatotalcapac",
            "torch.outofmemoryerror:",
            "cuda.outofmemoryerror:",
            "ranoutofmemoryonyourgpu",
        ],
    ),
    (
        Source::Killed(Killer::Notebook),
        &["afterusingallavailableram", "notebooktriedtoallocatemorememory"],
    ),
];

/// After a wording, these show that it is about something else.
const DENIALS: [&str; 3] = ["\":false", ":false", "instatictlsblock"];
/// How many errors of each wording are read, from the end of a log that repeats them.
const MOST_REPEATS: usize = 16;

/// Lines too short to be told apart once their white space is gone, and what each means.
const LAST_WORDS: [(Source, &str); 4] = [
    (Source::Killed(Killer::Container), r#"\bOOMKilled(?:[^"]|$)"#),
    (Source::Host, r"(?:^|[\s.])MemoryError\b"),
    (Source::Killed(Killer::Slurm), r"task \d+: Out Of Memory|\bOUT_OF_ME(?:MORY\b|\+)"),
    (
        Source::Killed(Killer::Unknown),
        concat!(
            r"(?i:(?:(?:exit|return|error|with)[ _-]?(?:code|status)|exited)\W{0,4}(?:-9|137)\b|signal\W{1,3}(?:9|SIGKILL|Killed)\b|oom.killer)",
            r"|(?:with|by) <?(?:Signals\.)?SIGKILL|Killed[ \t]*(?:[\r\n]|$)|\d Killed\s|Killed: 9|zsh: killed",
        ),
    ),
];
/// Schedulers kill for these reasons too, with the same signal.
const OTHER_REASONS: [&str; 5] =
    ["DUE TO TIME LIMIT", "DUE TO PREEMPTION", "TERM_RUNLIMIT", "TERM_OWNER", "killed: walltime"];
/// A program's last words are followed by no more than a launcher's summary of its ranks.
const LAST_WORDS_BYTES: usize = 64 << 10;

fn find<'a>(
    table: &'static [(Source, &[&str])],
    squeezed: &'a str,
) -> impl Iterator<Item = (usize, Source)> + 'a {
    let is_meant = move |&(start, words): &(usize, &str)| {
        !DENIALS.iter().any(|denial| squeezed[start + words.len()..].starts_with(denial))
    };
    table.iter().flat_map(move |&(source, wordings)| {
        // `contains` is much the faster, and most wordings are absent.
        let present = wordings.iter().filter(move |words| squeezed.contains(**words));
        present
            .flat_map(move |words| {
                squeezed.rmatch_indices(words).filter(is_meant).take(MOST_REPEATS)
            })
            .map(move |(start, _)| (start, source))
    })
}

/// Where errors start in lower-case text with no white space, and whose they are.
pub fn starts(squeezed: &str) -> impl Iterator<Item = (usize, Source)> {
    find(&STARTS, squeezed)
}

pub fn fragments(squeezed: &str) -> impl Iterator<Item = (usize, Source)> {
    find(&FRAGMENTS, squeezed)
}

/// Whether the log shows that an error with several causes had another than memory.
pub fn has_other_cause(source: Source, squeezed: &str) -> bool {
    let signs: &[&str] = match source {
        Source::Cublas | Source::Cudnn => {
            &["device-sideassert", "assertionsrcindex", "assertiont>=0", "indexoutofbounds"]
        }
        Source::KilledWorker => {
            &["signal:segmentationfault", "signal:aborted", "signal:floatingpoint"]
        }
        _ => &[],
    };
    signs.iter().any(|sign| squeezed.contains(sign))
}

/// For a log with no other error: what its end says, and where those words end.
pub fn last_words(log: &str) -> Option<(Source, usize)> {
    let end = text::last(log, LAST_WORDS_BYTES);
    let (source, found) = LAST_WORDS.iter().find_map(|&(source, pattern)| {
        Some((source, Regex::new(pattern).expect("a fixed pattern").find(end)?))
    })?;
    let has_other_reason = source == Source::Killed(Killer::Unknown)
        && OTHER_REASONS.iter().any(|reason| end.contains(reason));
    (!has_other_reason).then_some((source, log.len() - end.len() + found.end()))
}

pub fn vendor(squeezed: &str) -> Vendor {
    let has_any = |wordings: [&str; 2]| wordings.iter().any(|words| squeezed.contains(words));
    if has_any(["hipoutofmemory", "hiperror"]) {
        Vendor::Amd
    } else if has_any(["xpuoutofmemory", "npuoutofmemory"]) {
        Vendor::Other
    } else {
        Vendor::Nvidia
    }
}
