//! Does-not-fit: what remains of a shortfall once the other findings' savings are taken from it.

use std::cmp::Reverse;

use whyoom_model::digest::{Breakdown, Evidence, Role, ratio};
use whyoom_trace::Phase;

use crate::{
    case::Case,
    cause::{Cause, Kind, Leftover, Shortfall},
    finding::{Finding, PROBLEM_SHARE, Severity, locations},
};

/// For a run that does not fit. If the findings' fixes would make it fit, those that are needed
/// become problems. If not, a does-not-fit finding is added.
///
/// A peak of 3.2 GiB on a card of 1 GiB is 2.2 GiB short, and still 1.4 GiB short after a fix that
/// saves 0.8. A run that died is short by an unknown amount, so only a large saving is taken to
/// explain it.
pub fn account<'a>(case: Case<'a>, found: &mut Vec<Finding<'a>>) {
    if !case.falls_short() {
        return;
    }
    let fixes_save = found.iter().map(saving).sum::<u64>().min(case.demand() + case.outside());
    let floor = case.floor().filter(|&floor| case.room().is_some_and(|room| floor > room));
    let fits_after_fixes = floor.is_none()
        && case.room().is_none_or(|room| case.demand().saturating_sub(fixes_save) <= room);
    let explains = |one: &Finding| match one.kind() {
        _ if case.device.oom.is_none() => saving(one) > 0,
        Kind::Fragmentation
        | Kind::PrivatePools
        | Kind::OutsidePytorch
        | Kind::Spike
        | Kind::Workspace => one.is_problem(),
        Kind::CarryOver if fitted_without(one) => true,
        _ => ratio(saving(one), case.demand()) >= PROBLEM_SHARE,
    };
    if !fits_after_fixes || !found.iter().any(explains) {
        let has_leak = found.iter().any(|one| one.is_leak());
        let large_fixes =
            found.iter_mut().filter(|one| ratio(saving(one), case.demand()) >= PROBLEM_SHARE);
        large_fixes.for_each(|fix| fix.severity = Severity::Problem);
        return found.push(does_not_fit(case, fixes_save, has_leak, floor));
    }
    let mut still_short = case.demand().saturating_sub(case.room().unwrap_or(0)).max(1);
    let mut fixes: Vec<&mut Finding> = found.iter_mut().filter(|one| explains(one)).collect();
    fixes.sort_by_key(|one| (one.severity, !fitted_without(one), Reverse(saving(one))));
    for fix in fixes {
        if still_short > 0 {
            fix.severity = Severity::Problem;
        }
        still_short = still_short.saturating_sub(saving(fix));
    }
}

/// Whether the finding is what the step before has left, and the first step, which had no such
/// leftover, would fit even beside the state that came after it. The leftover is then the cause of
/// an OOM, however small it is.
fn fitted_without(finding: &Finding) -> bool {
    let Case { device, .. } = finding.case;
    let is_leftover = matches!(
        finding.cause,
        Cause::CarryOver(Leftover::PreviousStep | Leftover::RetainedGraph(_), _)
    );
    let fits = |first: &Breakdown| {
        let state = device.worst().breakdown[Role::OptimizerState]
            .saturating_sub(first[Role::OptimizerState]);
        finding.case.room().is_some_and(|room| first.total() + state <= room)
    };
    let is_like_the_first = !finding.case.digest.axes.length_varies
        && device
            .steps
            .iter()
            .all(|step| step.trains() == (finding.case.digest.training_steps > 0));
    is_leftover
        && saving(finding) > 0
        && is_like_the_first
        && device.first_step_peak.as_ref().is_some_and(fits)
}

/// Only a measured saving is counted on.
fn saving(finding: &Finding) -> u64 {
    finding.saves.filter(|_| finding.evidence == Evidence::Measured).unwrap_or(0)
}

fn does_not_fit(case: Case, fixes_save: u64, has_leak: bool, floor: Option<u64>) -> Finding {
    let (moment, oom) = (case.device.worst(), case.device.oom.as_ref());
    let lone_request = oom.filter(|oom| oom.requested > moment.allocated && floor.is_none());
    let was_caught = oom.is_some_and(|oom| !oom.ended_the_work()) && case.digest.is_complete();
    // Backward's temporaries count as activations, and its sites come last. It has no line worth
    // changing, since its sizes are chosen in the forward pass.
    let main_role = match moment.breakdown.parts().into_iter().rev().max_by_key(|&(_, bytes)| bytes)
    {
        _ if floor.is_some() => Role::Parameters,
        Some((Role::Temporaries, _)) if moment.phase == Phase::Backward => Role::Activations,
        largest => largest.map_or(Role::Unknown, |(role, _)| role),
    };
    // Activations may be spread over so many sites that only their modules are among the largest.
    let mut sites: Vec<_> = moment.sites.iter().chain(&moment.modules).collect();
    sites.sort_by_key(|group| {
        (group.place.phase == Phase::Backward, group.place.has_no_own_line, group.role != main_role)
    });
    let places = lone_request
        .map(|oom| &oom.place)
        .into_iter()
        .chain(sites.into_iter().map(|group| &group.place));
    let shortfall = Shortfall {
        fixes_save,
        has_leak,
        was_caught,
        is_one_request: lone_request.is_some(),
        floor,
        main_role,
    };
    let largest =
        moment.holders.iter().find(|group| group.role == main_role && lone_request.is_none());
    Finding {
        holder: largest.and_then(|group| group.holder.as_ref()).filter(|holder| holder.is_users()),
        locations: locations(
            places
                .take(2)
                .flat_map(|place| place.innermost().into_iter().chain(place.outside_model())),
        ),
        ..Finding::new(
            case,
            Cause::DoesNotFit(shortfall),
            if was_caught { Severity::Advice } else { Severity::Problem },
            case.demand().max(floor.unwrap_or(0)),
        )
    }
}
