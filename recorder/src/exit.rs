//! Work that has to wait for the process's exit status, which Python does not tell its exit
//! handlers.

use std::{
    fs,
    path::PathBuf,
    sync::{Mutex, Once, PoisonError},
};

use whyoom_cli::RunReport;

use crate::sys::{interrupts, process};

struct Waiting {
    /// A trace whose ending says `Finished`. That has to be corrected if the status is not 0.
    trace: Option<PathBuf>,
    /// The report to print, and the reminder to remove afterwards. See [`report`].
    report: Option<(RunReport, PathBuf)>,
}

static WAITING: Mutex<Waiting> = Mutex::new(Waiting { trace: None, report: None });

pub fn correct_ending_of(trace: PathBuf) {
    wait(|waiting| waiting.trace = Some(trace));
}

/// Prints the report once the exit status is known, and then removes `reminder`, a file or a
/// folder. If the process aborts before that, the watcher of `whyoom run` finds the reminder, and
/// prints the report itself.
pub fn report(report: RunReport, reminder: PathBuf) {
    wait(|waiting| waiting.report = Some((report, reminder)));
}

fn wait(add: impl FnOnce(&mut Waiting)) {
    static REGISTERED: Once = Once::new();
    add(&mut WAITING.lock().unwrap_or_else(PoisonError::into_inner));
    match process::KNOWS_EXIT_STATUS {
        true => REGISTERED.call_once(|| process::at_exit(finish)),
        false => finish(0),
    }
}

fn finish(status: i32) {
    let mut waiting = WAITING.lock().unwrap_or_else(PoisonError::into_inner);
    let failed = waiting.trace.take().filter(|_| status != 0);
    failed
        .iter()
        .for_each(|trace| whyoom_cli::note_exit_status(trace, status, interrupts::has_seen_one()));
    if let Some((mut report, reminder)) = waiting.report.take() {
        if failed.is_some() {
            report.read_again();
        }
        report.print();
        let _ = fs::remove_file(&reminder).or_else(|_| fs::remove_dir_all(&reminder));
    }
}
