//! Checkpointing was asked for, and does not happen.

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, locations},
};

pub fn find(case: Case) -> Vec<Finding> {
    let found = case.device.waste.checkpointing.iter().filter_map(|found| {
        // With checkpointing, each layer's input would stay, and so would all that one layer saves
        // while it is recomputed.
        let stays = found
            .layers
            .saturating_mul(found.input_bytes)
            .saturating_add(found.saved.bytes / found.layers.max(1));
        let (cause, saves) =
            (Cause::CheckpointingInactive(found), found.saved.bytes.saturating_sub(stays));
        Some(Finding {
            locations: locations(found.lines.iter().chain(&found.saved.place.frames)),
            ..Finding::mistake(case, cause, found.saved.bytes, saves)?
        })
    });
    found.collect()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::{Checkpointing, Fact, ModuleId};

    use super::find;
    use crate::testing::*;

    /// Four layers, which save five blocks each.
    fn called_from(file: &str) -> Program {
        let mut program = Program::training(10 * MIB).steps(6, |program, _| {
            program.call(11, true).inside(file, "run", 1);
            let saved: Vec<_> = (0..20).map(|_| program.alloc("aten::linear", 2 * MIB)).collect();
            program.backward(12, &saved, false);
            program.optimize(13);
        });
        let asked = Checkpointing { layers: 4, modules: vec![ModuleId(1)], ..Default::default() };
        program.fact(Fact::Checkpointing(asked));
        program
    }

    #[test]
    fn layers_that_never_ran_under_checkpoint_keep_all_but_their_inputs_for_nothing() {
        check(
            find,
            called_from("nn/functional.py"),
            expect![[r#"
            Measured Problem CheckpointingInactive: 40.0 MiB, saves 22.0 MiB, holder -, lines [11]
        "#]],
        );
    }

    #[test]
    fn layers_that_did_are_fine() {
        check(find, called_from("utils/checkpoint.py"), expect![""]);
    }
}
