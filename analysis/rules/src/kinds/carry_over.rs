//! Memory is alive at the peak, though nothing needs it any more.

use whyoom_model::digest::{Dead, Evidence, Group, Holder, Role};
use whyoom_trace::Link;

use super::unused_output;
use crate::{
    case::Case,
    cause::{Cause, Leftover},
    finding::{Finding, Severity, holder_then_place, locations},
};

/// A loaded checkpoint counts this many times its size when its severity is judged. Under Adam it
/// is only a sixth of the peak, and yet it is never needed.
const CHECKPOINT_WEIGHT: u64 = 2;

pub fn find(case: Case) -> Vec<Finding> {
    [
        traceback(case),
        checkpoint(case),
        previous_step(case),
        gradients(case),
        finished(case),
        this_step(case),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Like [`dead`], for blocks from before the peak's step.
fn old_dead<'a>(case: Case<'a>, chosen: impl Fn(&Group) -> bool) -> Vec<&'a Group> {
    dead(case, |dead| dead.is_old && chosen(&dead.group))
}

/// The `chosen` groups that were dead at the peak. Those that grow or that a traceback holds are
/// left out, as they have findings of their own.
fn dead<'a>(case: Case<'a>, chosen: impl Fn(&Dead) -> bool) -> Vec<&'a Group> {
    let is_abandoned =
        |group: &Group| group.holder.as_ref().is_some_and(|holder| holder.path.has(Link::Raised));
    let grows = |group: &Group| {
        let mut growths = case.device.growths.iter().filter(|growth| {
            case.device.leaks(growth) || growth.is_large(case.device.usual_peak())
        });
        growths.any(|growth| growth.sites.iter().any(|site| site.place == group.place))
    };
    let all = case.device.needed.iter().flat_map(|needed| &needed.dead);
    all.filter(|dead| chosen(dead) && !grows(&dead.group) && !is_abandoned(&dead.group))
        .map(|dead| &dead.group)
        .collect()
}

/// The saving is at most `most_saved`: with the groups gone, another moment becomes the peak.
fn finding<'a>(
    case: Case<'a>,
    what: Leftover<'a>,
    groups: Vec<&'a Group>,
    most_saved: u64,
) -> Option<Finding<'a>> {
    let (largest, bytes) = (*groups.first()?, groups.iter().map(|group| group.bytes).sum::<u64>());
    let needed = case.device.needed.as_ref();
    // The peak cannot fall below the needed peak. After an OOM that is not known, since the run was
    // cut short.
    let least_peak = needed.filter(|_| case.device.oom.is_none()).map_or(0, |needed| needed.bytes);
    let saves = bytes.min(most_saved).min(case.device.peak_allocated.saturating_sub(least_peak));
    let weight = if matches!(what, Leftover::Checkpoint) { CHECKPOINT_WEIGHT } else { 1 };
    let severity = Severity::of_saving(case, weight * saves)?.unless_ample_room(case);
    Some(Finding {
        evidence: needed.map_or(Evidence::Inferred, |needed| needed.evidence),
        holder: largest.holder.as_ref(),
        locations: holder_then_place(largest.holder.as_ref(), Some(&largest.place)),
        saves: Some(saves),
        position: case.device.peak.position,
        ..Finding::new(case, Cause::CarryOver(what, groups), severity, bytes)
    })
}

fn traceback(case: Case) -> Option<Finding> {
    let found =
        finding(case, Leftover::Traceback, case.device.waste.abandoned.iter().collect(), u64::MAX)?;
    Some(Finding { evidence: Evidence::Measured, position: case.device.worst().position, ..found })
}

fn checkpoint(case: Case) -> Option<Finding> {
    let found = finding(case, Leftover::Checkpoint, vec![case.device.loaded.first()?], u64::MAX)?;
    Some(Finding { evidence: Evidence::Measured, ..found })
}

fn previous_step(case: Case) -> Option<Finding> {
    let device = case.device;
    let through_graph =
        |group: &Group| group.holder.as_ref().is_some_and(|holder| holder.through_graph);
    // An attribute or a container may be state that the next step reads. A plain variable seldom is.
    let is_variable = |group: &Group| {
        group.holder.as_ref().is_some_and(|holder| holder.path.variable().is_some())
    };
    let carried = device.carried.iter().filter(|group| through_graph(group) || is_variable(group));
    let mut groups = match device.needed {
        Some(_) => old_dead(case, |group| group.role.is_per_step()),
        None => carried.clone().collect(),
    };
    // A run that died shows no later reads. But a variable's old value was finished with if the
    // statement that died was about to assign it. So was a graph that `retain_graph` kept.
    let was_being_replaced = |group: &&Group| {
        let writes = group.holder.iter().flat_map(|holder| &holder.writes);
        let mut running = device.oom.iter().flat_map(|oom| &oom.place.frames);
        running.any(|frame| writes.clone().any(|write| write.is_same_line(frame)))
            || (device.oom.is_some()
                && through_graph(group)
                && case.digest.autograd.retaining_call().is_some())
    };
    let replaced: Vec<&Group> = carried.filter(was_being_replaced).collect();
    if replaced.first().map(|group| group.bytes) > groups.first().map(|group| group.bytes) {
        groups = replaced;
    }
    let is_graph = through_graph(groups.first()?);
    let retaining = case.digest.autograd.retaining_call().filter(|_| is_graph);
    let what = retaining.map_or(Leftover::PreviousStep, Leftover::RetainedGraph);
    let least_peak = if device.oom.is_some() { 0 } else { device.peak_without_carried };
    let found = finding(case, what, groups, device.peak_allocated.saturating_sub(least_peak))?;
    Some(Finding {
        evidence: if is_graph { Evidence::Measured } else { found.evidence },
        locations: locations(
            retaining.and_then(|call| call.place.innermost()).into_iter().chain(&found.locations),
        ),
        ..found
    })
}

/// PyTorch's own tutorials clear gradients after the forward pass, so this is never more than advice.
fn gradients(case: Case) -> Option<Finding> {
    let found = finding(
        case,
        Leftover::Gradients,
        old_dead(case, |group| group.role == Role::Gradients),
        u64::MAX,
    )?;
    Some(Finding { severity: Severity::Advice, ..found })
}

/// Data or a model that is never read again. A short recording leaves most of a dataset unread, so
/// this is only advice, unless it is an earlier trial's model in a sweep.
fn finished(case: Case) -> Option<Finding> {
    let is_checkpoint =
        |group: &Group| case.device.loaded.iter().any(|loaded| loaded.place == group.place);
    let groups = old_dead(case, |group| {
        (group.role == Role::SetUp || group.role.is_state()) && !is_checkpoint(group)
    });
    let is_sweep = case.digest.later_set_ups > 0 && groups.first()?.role.is_state();
    let found = finding(case, Leftover::Finished, groups, u64::MAX)?;
    Some(Finding { severity: if is_sweep { found.severity } else { Severity::Advice }, ..found })
}

/// Variables of the peak's own step, after their last use. Nearly every function has some, so they
/// are reported only where memory is short.
fn this_step(case: Case) -> Option<Finding> {
    let groups = dead(case, |dead| {
        !dead.is_old
            && dead.group.role.is_per_step()
            && dead
                .group
                .holder
                .as_ref()
                .is_some_and(|holder| Holder::is_users(holder) && !holder.through_graph)
            && unused_output::collection(case, dead).is_none()
    });
    let found =
        finding(case, Leftover::ThisStep, groups, u64::MAX).filter(|_| case.falls_short())?;
    Some(Finding { severity: Severity::Advice, ..found })
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;

    use super::find;
    use crate::testing::*;

    #[test]
    fn an_output_that_lasts_into_the_next_steps_peak_is_a_problem() {
        check(
            find,
            lingering(30 * MIB, 40 * MIB, false),
            expect![[r#"
                Measured Problem CarryOver: 40.0 MiB, saves 40.0 MiB, holder output, lines [11]
            "#]],
        );
    }

    #[test]
    fn with_ample_room_it_is_advice() {
        check(
            find,
            lingering(30 * MIB, 40 * MIB, false).on_gpu_of(15000 * MIB),
            expect![[r#"
                Measured Advice CarryOver: 40.0 MiB, saves 40.0 MiB, holder output, lines [11]
            "#]],
        );
    }

    #[test]
    fn state_that_the_next_step_reads_is_needed() {
        check(find, lingering(30 * MIB, 40 * MIB, true), expect![""]);
    }

    #[test]
    fn a_loaded_checkpoint_is_a_second_copy_of_the_weights() {
        let mut program = Program::training(10 * MIB);
        let copy =
            program.line(2).inside("serialization.py", "_load", 1).alloc("aten::empty", 10 * MIB);
        program.hold("checkpoint", 2, copy, false);
        check(
            find,
            program.steps(6, |program, _| program.train(30 * MIB)),
            expect![[r#"
            Measured Problem CarryOver: 10.0 MiB, saves 10.0 MiB, holder checkpoint, lines [2]
        "#]],
        );
    }
}
