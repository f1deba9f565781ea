//! Detached tensors build up.

use whyoom_model::digest::{Evidence, Growth, Usage};
use whyoom_trace::Capability;

use super::growth;
use crate::{
    case::Case,
    cause::Accumulation,
    finding::{Finding, Severity},
};

pub fn find(case: Case) -> Vec<Finding> {
    let found = case.device.growths.iter().filter_map(|one| {
        let (how, severity) =
            if case.device.leaks(one) { leak(case, one) } else { advice(case, one) }?;
        Some(growth::finding(case, one, how, severity))
    });
    found.collect()
}

fn accumulation(case: Case, growth: &Growth) -> Accumulation {
    if growth.holder.is_none() && !case.digest.environment.has(Capability::Autograd) {
        Accumulation::Unattributed
    } else if growth.pins_storage() {
        Accumulation::PinningViews
    } else if growth.concatenates {
        Accumulation::Concatenation
    } else {
        Accumulation::Tensors
    }
}

/// `None` for graphs and garbage, which have rules of their own. Some growth has an end, and is
/// only advice where there is ample room: results that are collected and then used, such as a test
/// set's predictions, and whatever is released again and again.
fn leak(case: Case, growth: &Growth) -> Option<(Accumulation, Severity)> {
    let has_end = (growth.usage == Usage::AtTheEnd || growth.resets > 0) && !growth.pins_storage();
    let severity =
        if has_end { Severity::Problem.unless_ample_room(case) } else { Severity::Problem };
    (!growth.has_graph && !growth.is_garbage && !growth.is_hook_cycle())
        .then_some((accumulation(case, growth), severity))
}

/// Growth that is not known to be a leak, but may go further than the user expects.
fn advice(case: Case, growth: &Growth) -> Option<(Accumulation, Severity)> {
    Severity::of_saving(case, growth.bytes).filter(|_| !growth.levelled_off)?;
    // A cache is meant to grow, and does-not-fit speaks of one that has filled the device.
    let is_tight = case.room().is_some() && !case.has_ample_room() && !case.falls_short();
    let how = match growth.max_length {
        Some(length) if growth::forecast(case, growth).is_some() => {
            return Some((Accumulation::Bounded(length), Severity::Problem));
        }
        Some(length) => Accumulation::Bounded(length),
        None if growth.evidence != Evidence::Measured => accumulation(case, growth),
        None if growth.usage == Usage::Repeated
            && growth.lasts()
            && (!growth.is_cache || is_tight) =>
        {
            Accumulation::InUse
        }
        None => return None,
    };
    Some((how, Severity::Advice))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;

    use super::find;
    use crate::testing::*;

    /// Like [`keeping`], and `reads` says in which steps all that was kept is read.
    fn reading(reads: impl Fn(u64) -> bool) -> Program {
        let mut kept = Vec::new();
        Program::training(10 * MIB).steps(10, |program, step| {
            program.read(if reads(step) { &kept } else { &[] });
            program.train(30 * MIB);
            kept.push(program.line(14).alloc("aten::mul", 4 * MIB));
            program.hold("kept", 14, kept[step as usize], false);
        })
    }

    #[test]
    fn results_that_nothing_reads_are_a_leak_on_any_gpu() {
        check(
            find,
            keeping(4 * MIB, false).on_gpu_of(8000 * MIB),
            expect![[r#"
            Measured Problem TensorsAccumulated: 36.0 MiB, saves 36.0 MiB, holder kept, lines [14], full at step 1989
        "#]],
        );
    }

    #[test]
    fn a_buffer_that_every_step_reads_is_advice() {
        check(
            find,
            reading(|_| true),
            expect![[r#"
                Measured Advice TensorsAccumulated: 36.0 MiB, saves 36.0 MiB, holder kept, lines [14]
            "#]],
        );
    }

    #[test]
    fn results_that_are_used_at_the_end_are_a_problem_only_without_ample_room() {
        check(
            find,
            reading(|step| step == 9).on_gpu_of(100 * MIB),
            expect![[r#"
            Measured Problem TensorsAccumulated: 36.0 MiB, saves 36.0 MiB, holder kept, lines [14], full at step 14
        "#]],
        );
        check(
            find,
            reading(|step| step == 9).on_gpu_of(8000 * MIB),
            expect![[r#"
            Measured Advice TensorsAccumulated: 36.0 MiB, saves 36.0 MiB, holder kept, lines [14], full at step 1989
        "#]],
        );
    }

    #[test]
    fn a_list_of_scalars_is_not_worth_a_word() {
        check(find, keeping(512, false), expect![""]);
    }
}
