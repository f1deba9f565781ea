//! What is said about a run while it goes on.

use whyoom_model::{builder::Program, run::Run};
use whyoom_report::live::{Changes, Status, warning};

const MIB: u64 = 1 << 20;

/// On a card of 1,000 MiB, it keeps 4 MiB in each step until `keeps_until`.
fn running(steps: u64, keeps_until: u64) -> Run {
    let program = Program::training(MIB).on_gpu_of(1000 * MIB).steps(steps, |program, step| {
        program.train(8 * MIB);
        if step < keeps_until {
            let kept = program.line(14).alloc("aten::clone", 4 * MIB);
            program.hold("history", 14, kept, false);
        }
    });
    let mut run = program.finish();
    (run.digest.ending, run.digest.is_running, run.digest.millis_per_step) =
        (None, true, Some(3000.0));
    run
}

#[test]
fn the_warning_comes_once_a_tenth_of_the_free_memory_is_gone() {
    assert_eq!(warning(&running(20, 99).digest, None), None);
    assert_eq!(
        warning(&running(30, 99).digest, None).unwrap(),
        "memory keeps growing. `history` keeps 4.00 MiB more in each step, at `train.py:14`. If it goes on \
         like this, cuda:0 is full in about 11 minutes, at step 249. Unless the loop or the growth ends by then, save your work."
    );
}

#[test]
fn growth_that_has_stopped_or_has_room_or_has_ended_gets_no_warning() {
    assert_eq!(warning(&running(60, 40).digest, None), None);
    assert_eq!(warning(&running(30, 99).digest, Some(80_000 * MIB)), None);
    let mut ended = running(30, 99);
    ended.digest.is_running = false;
    assert_eq!(warning(&ended.digest, None), None);
}

#[test]
fn a_log_has_lines_only_for_news() {
    let mut changes = Changes::default();
    let mut lines = |steps| changes.since_last(&Status::new(&running(steps, 40), None).unwrap());
    let first = lines(30);
    assert!(
        first[0].starts_with("30 steps in 0 seconds: running, peak 126 MiB of 1000 MiB"),
        "{first:?}"
    );
    assert!(
        first[1].contains("(tensors-accumulated), held by `history`")
            && first[2].contains("full in")
    );
    assert_eq!(lines(31), [""; 0]);
    assert!(lines(60).iter().any(|line| line.contains("No longer found")));
}

#[test]
fn a_finding_that_is_briefly_gone_is_not_told_again() {
    let (mut changes, leaking) = (Changes::default(), running(30, 99));
    let mut lines = |run| changes.since_last(&Status::new(run, None).unwrap()).concat();
    let healthy = running(33, 0);
    assert!(lines(&leaking).contains("Problem"));
    assert!(!lines(&healthy).contains("Problem") && !lines(&leaking).contains("Problem"));
}
