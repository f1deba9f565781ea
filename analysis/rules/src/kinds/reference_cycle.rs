//! Memory is freed only when the garbage collector runs, or never if the cycle passes through a hook.

use super::growth;
use crate::{
    case::Case,
    cause::Accumulation,
    finding::{Finding, Severity},
};

pub fn find(case: Case) -> Vec<Finding> {
    let cycles = growth::leaks(case).filter(|one| one.is_garbage || one.is_hook_cycle());
    let found = cycles.map(|one| {
        let how = if one.is_garbage { Accumulation::Garbage } else { Accumulation::HookCycle };
        growth::finding(case, one, how, Severity::Problem)
    });
    found.collect()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::Note;

    use super::find;
    use crate::testing::*;

    fn collected_after(steps: u64) -> Program {
        let mut garbage = Vec::new();
        Program::training(10 * MIB).steps(20, |program, step| {
            program.train(30 * MIB);
            garbage.push(program.line(14).alloc("aten::mul", 4 * MIB));
            if (step + 1) % steps == 0 {
                program
                    .note(Note::CollectionStart { generation: 0 })
                    .free(&std::mem::take(&mut garbage));
                program.note(Note::CollectionEnd);
            }
        })
    }

    #[test]
    fn tensors_that_wait_for_a_collection_build_up() {
        check(
            find,
            collected_after(8),
            expect![[r#"
            Measured Problem ReferenceCycle: 28.0 MiB, saves 28.0 MiB, holder -, lines [14]
        "#]],
        );
    }

    #[test]
    fn a_collection_in_every_step_lets_nothing_build_up() {
        check(find, collected_after(1), expect![""]);
    }
}
