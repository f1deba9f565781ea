//! A model's weights, or an optimizer's state, are on the device while something else sets the peak.

use whyoom_model::digest::{IdleModel, Idleness, Role};

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, holder_then_place},
};

/// A model of less than the largest idle one divided by this is not worth naming.
const SMALL_MODEL_DIVISOR: u64 = 20;

pub fn find(case: Case) -> Vec<Finding> {
    // An earlier trial's model is carry-over. Every pipeline's models take turns, and every program's
    // optimizer is idle once it has trained, so those matter only where memory is short.
    let is_usual =
        |it: &IdleModel| it.why == Idleness::TakesTurns || it.group.role != Role::Parameters;
    let all = case.device.waste.idle_models.iter();
    let all: Vec<_> =
        all.filter(|it| !it.is_replaced && (case.falls_short() || !is_usual(it))).collect();
    // Dropping a model is easier than moving it to and fro, so that comes first if it does as much.
    let finished = all.iter().copied().filter(|it| it.why == Idleness::Finished).collect();
    let finished = finding(case, finished);
    let short = case.room().map_or(u64::MAX, |room| case.demand().saturating_sub(room));
    let is_enough = |found: &Finding| case.device.oom.is_none() && found.saves >= Some(short);
    let best = match finished {
        Some(found) if is_enough(&found) => Some(found),
        found => finding(case, all).into_iter().chain(found).max_by_key(|it| it.saves),
    };
    Vec::from_iter(best)
}

fn finding<'a>(case: Case<'a>, mut models: Vec<&'a IdleModel>) -> Option<Finding<'a>> {
    let largest = *models.first()?;
    models.retain(|it| it.group.bytes >= largest.group.bytes / SMALL_MODEL_DIVISOR);
    let bytes: u64 = models.iter().map(|it| it.group.bytes).sum();
    let least_peak = models.iter().map(|it| it.peak_in_use).max()?;
    let saves = bytes.min(case.demand().saturating_sub(least_peak));
    // A program that goes on to build another model has plainly forgotten this one.
    let is_forgotten =
        largest.why == Idleness::Finished && !largest.is_part && case.digest.later_set_ups > 0;
    let judge = if is_forgotten { Finding::mistake } else { Finding::by_design };
    let holder = largest.group.holder.as_ref();
    Some(Finding {
        holder,
        locations: holder_then_place(holder, Some(&largest.group.place)),
        ..judge(case, Cause::IdleModels(models), bytes, saves)?
    })
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;

    use super::find;
    use crate::testing::*;

    /// Trains beside an `encoder` of 60 MiB, which `reads` says in which steps to read.
    fn beside_encoder(reads: fn(u64) -> bool) -> Program {
        let mut program = Program::training(10 * MIB);
        let encoder = program.build_other_model("encoder", 2, 60 * MIB);
        program.steps(8, |program, step| {
            program.line(10).read(&Vec::from_iter(reads(step).then_some(encoder)));
            program.train(if step == 0 { MIB } else { 30 * MIB });
        })
    }

    #[test]
    fn a_model_that_is_never_read_again_saves_down_to_the_peak_of_its_own_time() {
        check(
            find,
            beside_encoder(|_| false),
            expect![[r#"
                Measured Advice IdleModel: 60.0 MiB, saves 40.0 MiB, holder -, lines [2]
            "#]],
        );
        check(
            find,
            beside_encoder(|step| step == 1),
            expect![[r#"
                Measured Advice IdleModel: 60.0 MiB, saves 29.0 MiB, holder -, lines [2]
            "#]],
        );
    }

    #[test]
    fn a_running_average_that_each_step_updates_is_in_use() {
        check(find, beside_encoder(|_| true), expect![""]);
    }
}
