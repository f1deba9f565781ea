//! Prints the report of `whyoom run`, whose own process has been replaced by the command.
//!
//! The outermost Python prints it as it exits, which is before the shell's prompt returns. If that
//! Python dies suddenly, or its standard error is redirected, a watcher process prints it instead.

use std::{
    collections::VecDeque,
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use super::request::{Request, stderr_identity};
use crate::{follow::warning::Lookout, host::Host, rank, run_report::RunReport, trace_names};

/// How often the watcher checks whether the command is still running.
pub(super) const POLL_EVERY: Duration = Duration::from_millis(20);
/// A process that the kernel kills for its memory is gone within this time.
const SECONDS_TO_DIE: usize = 10;

/// For an outermost Python that is exiting. If it is the one to report, this returns the report and
/// a file or folder to remove once that is printed. For as long as that exists, the watcher takes
/// the report for unprinted.
pub fn report_at_exit(host: &dyn Host, request: &Request) -> Option<(RunReport, PathBuf)> {
    let command = request.command.as_ref().filter(|it| it.stderr == stderr_identity())?;
    let folder = request.folder();
    if command.id == std::process::id() {
        let Some(traces) = traces_to_report(request) else {
            request.clean_up();
            return None;
        };
        request.remove_unused_trace();
        return Some((RunReport::new(host, traces, false), folder.0.into()));
    }
    // Under mpirun or a shell script, several Pythons are outermost. The last one reports on all.
    if folder.traces().iter().any(|trace| trace_names::is_being_written(trace)) {
        return None;
    }
    let traces = folder.take_traces();
    (!traces.is_empty()).then(|| (RunReport::new(host, traces, false), folder.taken_list()))
}

/// At the command's end. The list is empty if nothing was recorded, and `None` if other processes
/// have reported on everything.
fn traces_to_report(request: &Request) -> Option<Vec<PathBuf>> {
    let (folder, mut traces) = (request.folder(), request.folder().unreported_traces());
    let nothing_was_recorded = folder.take_nothing_was_recorded();
    if nothing_was_recorded && rank::of_this_process().is_none() {
        // The ranks may have run on other machines, which share the disk but not the folder.
        traces = trace_names::of_job(request.output()).into_iter().map(|(path, _)| path).collect();
    }
    (nothing_was_recorded || !traces.is_empty()).then_some(traces)
}

/// The watcher's whole life: it warns of a leak while the command runs, and at its end reports, if
/// nobody else has.
pub(super) fn watch(host: &dyn Host, request: &Request) {
    // One count for each of the last seconds. A kill before those was not the command's.
    let mut kill_counts = VecDeque::from([kills_for_memory()]);
    let mut counted_at = Instant::now();
    let mut lookout = Lookout::new(request.recording.capacity);
    while request.command.as_ref().is_some_and(|command| is_running(command.id)) {
        lookout.look(|| request.folder().traces());
        std::thread::sleep(POLL_EVERY);
        if counted_at.elapsed() > Duration::from_secs(1) {
            if kill_counts.len() == SECONDS_TO_DIE {
                kill_counts.pop_front();
            }
            kill_counts.push_back(kills_for_memory());
            counted_at = Instant::now();
        }
    }
    drop(lookout);
    if request.folder().0.is_dir() {
        let traces = traces_to_report(request);
        request.clean_up();
        if let Some(traces) = traces {
            RunReport::new(host, traces, kills_for_memory() > kill_counts[0]).print();
        }
    }
}

/// A zombie, whose parent has yet to collect its status, does not count as running.
fn is_running(process: u32) -> bool {
    // The state follows the process's name, which is in brackets and may itself contain some.
    let stat = fs::read(format!("/proc/{process}/stat")).unwrap_or_default();
    let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    !matches!(after_name.trim_ascii_start().first(), None | Some(b'Z' | b'X'))
}

/// How many processes Linux's OOM killer has ended since the machine started.
pub fn kills_for_memory() -> u64 {
    let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
