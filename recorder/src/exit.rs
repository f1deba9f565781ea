//! What waits for the process's exit status, which Python does not tell its own exit handlers.

use std::{
    fs,
    path::PathBuf,
    sync::{Mutex, Once, PoisonError},
};

use whyoom_cli::RunReport;

use crate::sys::{interrupts, process};

struct Waiting {
    /// A trace that ends as `Finished`, which holds only if the status is 0.
    trace: Option<PathBuf>,
    report: Option<(RunReport, PathBuf)>,
}

static WAITING: Mutex<Waiting> = Mutex::new(Waiting { trace: None, report: None });

pub fn correct_ending_of(trace: PathBuf) {
    wait(|waiting| waiting.trace = Some(trace));
}

/// `reminder` is a file or folder, which is removed once the report is out. If the process aborts
/// before that, the launch's watcher finds it, and prints the report.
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
