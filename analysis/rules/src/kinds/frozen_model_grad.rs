//! Activations and gradients for weights that no optimizer updates.

use whyoom_model::digest::Role;

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, locations},
};

pub fn find(case: Case) -> Vec<Finding> {
    let found = case.device.waste.unoptimized.iter().filter_map(|found| {
        let worst = case.device.worst().breakdown;
        let saves = found.gradient_bytes.min(worst[Role::Gradients])
            + found.saved_bytes.min(worst[Role::Activations]);
        let bytes = found.gradient_bytes + found.saved_bytes;
        Some(Finding {
            holder: Some(&found.holder),
            locations: locations(&found.holder.writes),
            ..Finding::mistake(case, Cause::FrozenModelGrad(found), bytes, saves)?
        })
    });
    found.collect()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::{Fact, Link, Path, Unoptimized};

    use super::find;
    use crate::testing::*;

    fn seen_before_step(index: u64) -> Program {
        Program::training(10 * MIB).steps(6, |program, step| {
            if step == index {
                let (position, path) = (program.position(), Path::new([(Link::Root, "teacher")]));
                let (parameter_bytes, saved_bytes, writes) = (5 * MIB, 15 * MIB, Vec::new());
                program.fact(Fact::Unoptimized(Unoptimized {
                    position,
                    path,
                    writes,
                    parameter_bytes,
                    saved_bytes,
                }));
            }
            program.train(30 * MIB);
        })
    }

    #[test]
    fn weights_that_an_optimizer_step_has_left_alone_need_no_graph() {
        check(
            find,
            seen_before_step(2),
            expect![[r#"
            Measured Problem FrozenModelGrad: 20.0 MiB, saves 20.0 MiB, holder teacher, lines []
        "#]],
        );
    }

    #[test]
    fn before_the_first_step_something_may_yet_update_them() {
        check(find, seen_before_step(0), expect![""]);
    }
}
