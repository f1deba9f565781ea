//! The host's memory grows outside tensors, or in a DataLoader's worker, or has run out.

use std::cmp::Reverse;

use whyoom_model::digest::{Climb, Host, HostGrowth};
use whyoom_trace::Ending;

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, Forecast, Severity, locations},
};

/// From this size on, a container that goes on growing will matter in a long run.
const PROBLEM_GROWTH: u64 = 64 << 20;

pub fn find(case: Case) -> Vec<Finding> {
    let ending = case
        .digest
        .ending
        .as_ref()
        .map(|end| end.ending)
        .filter(|ending| ending.is_host_out_of_memory());
    // A full /dev/shm has a limit of its own, which a leak elsewhere does not explain.
    let ran_out = ending.is_some_and(|ending| ending != Ending::SharedMemoryFull);
    let mut found =
        case.digest.host.as_ref().map_or(Vec::new(), |host| growing(case, host, ran_out));
    if let Some(ending) = ending.filter(|_| !ran_out || found.is_empty()) {
        let used = case.digest.host.as_ref().map_or(0, |host| host.peak.used);
        found.push(Finding::new(case, Cause::HostFull(ending), Severity::Problem, used));
    }
    found
}

fn growing<'a>(case: Case<'a>, host: &'a Host, ran_out: bool) -> Vec<Finding<'a>> {
    let finding = |growth, climb: Climb, is_problem: bool| Finding {
        saves: Some(climb.bytes),
        forecast: forecast(case, host, climb).filter(|_| !ran_out),
        ..Finding::new(
            case,
            Cause::HostLeak(growth, climb),
            if is_problem { Severity::Problem } else { Severity::Advice },
            climb.bytes,
        )
    };
    let named = host.growths.iter().map(|growth| {
        // In a run that does not train, a growing list is probably predictions, which end with the
        // test set.
        let has_no_end =
            growth.max_length.is_none() && (case.digest.training_steps > 0 || growth.workers > 0);
        let found = finding(
            Some(growth),
            growth.climb,
            ran_out || (has_no_end && growth.climb.bytes >= PROBLEM_GROWTH),
        );
        Finding {
            holder: Some(&growth.holder),
            locations: locations(&growth.holder.writes),
            forecast: found.forecast.filter(|_| growth.max_length.is_none()),
            ..found
        }
    });
    let mut found: Vec<Finding> = named.collect();
    found.extend(
        host.copied.iter().map(|it| bounded(case, Cause::CopiedByWorkers(it), it, ran_out)),
    );
    found.extend(host.garbage.iter().map(|it| bounded(case, Cause::HostGarbage(it), it, ran_out)));
    let unnamed = host.climb.filter(|_| found.is_empty());
    found.extend(unnamed.map(|climb| finding(None, climb, ran_out)));
    found.sort_by_key(|one| Reverse(one.bytes));
    found
}

/// A finding about memory that the end of an epoch or a collection frees, so that it has no forecast.
fn bounded<'a>(
    case: Case<'a>,
    cause: Cause<'a>,
    growth: &'a HostGrowth,
    ran_out: bool,
) -> Finding<'a> {
    let bytes = growth.climb.bytes;
    let severity =
        if ran_out || bytes >= PROBLEM_GROWTH { Severity::Problem } else { Severity::Advice };
    Finding {
        holder: Some(&growth.holder),
        locations: locations(&growth.holder.writes),
        saves: Some(bytes),
        ..Finding::new(case, cause, severity, bytes)
    }
}

fn forecast(case: Case, host: &Host, climb: Climb) -> Option<Forecast> {
    let spare = host.peak.limit?.saturating_sub(host.peak.used);
    Some(Forecast::at(case.digest, case.digest.steps + spare.checked_div(climb.bytes_per_step())?))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::{Ending, Fact, HostHolder, HostReading, HostSearch, Link, Path};

    use super::find;
    use crate::testing::*;

    /// The process has `extra` MiB more in each step, and if it is `named`, a list has them.
    fn growing(extra: fn(u64) -> u64, named: bool) -> Program {
        Program::training(10 * MIB).steps(20, |program, step| {
            program.train(30 * MIB);
            let (position, bytes) = (program.position(), extra(step) * MIB);
            let (used, limit) = (500 * MIB + bytes, Some(2000 * MIB));
            program.fact(Fact::Host(HostReading {
                position,
                used,
                limit,
                ..HostReading::default()
            }));
            let (path, length) = (Path::new([(Link::Root, "seen")]), Some(extra(step)));
            let holders = Vec::from_iter(named.then(|| HostHolder {
                path,
                bytes,
                length,
                ..HostHolder::default()
            }));
            program.fact(Fact::HostSearch(HostSearch {
                position: Some(position),
                holders,
                ..HostSearch::default()
            }));
        })
    }

    #[test]
    fn a_list_that_grows_in_training_fills_the_host() {
        check(
            find,
            growing(|step| 10 * step, true),
            expect![[r#"
            Measured Problem HostLeak: 190 MiB, saves 190 MiB, holder seen, lines [], full at step 151
        "#]],
        );
    }

    #[test]
    fn a_climb_with_no_name_is_a_problem_only_once_the_process_is_killed() {
        check(
            find,
            growing(|step| 10 * step, false),
            expect![[r#"
            Measured Advice HostLeak: 150 MiB, saves 150 MiB, holder -, lines [], full at step 151
        "#]],
        );
        check(
            find,
            growing(|step| 10 * step, false).ending(Ending::Killed),
            expect![[r#"
            Measured Problem HostLeak: 150 MiB, saves 150 MiB, holder -, lines []
        "#]],
        );
    }

    #[test]
    fn a_cache_that_has_filled_is_none() {
        check(find, growing(|step| 30 * step.min(9), true), expect![""]);
    }

    #[test]
    fn a_bus_error_is_an_oom_with_no_leak() {
        check(
            find,
            growing(|_| 0, false).ending(Ending::SharedMemoryFull),
            expect![[r#"
            Measured Problem DoesNotFit: 500 MiB, holder -, lines []
        "#]],
        );
    }
}
