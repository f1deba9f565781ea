//! An elementwise operator makes N×N from two tensors of N.

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, Severity, locations},
};

/// The broadcast makes the program's result wrong, so it stays a problem even with ample room.
pub fn find(case: Case) -> Vec<Finding> {
    let found = case.device.waste.broadcast.iter().filter_map(|found| {
        let bytes = found.results.bytes;
        Some(Finding {
            locations: locations(&found.results.place.frames),
            saves: Some(bytes),
            ..Finding::new(
                case,
                Cause::AccidentalBroadcast(found),
                Severity::of_saving(case, bytes)?,
                bytes,
            )
        })
    });
    found.collect()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;

    use super::find;
    use crate::testing::*;

    fn subtracting(prediction: &[u64]) -> Program {
        Program::training(10 * MIB).steps(6, |program, _| {
            let error =
                program.line(10).broadcast("aten::sub", [prediction, &[4096]], &[4096, 4096]);
            program.train(MIB);
            program.free(&[error]);
        })
    }

    #[test]
    fn a_column_of_predictions_less_a_row_of_targets_is_a_slip() {
        check(
            find,
            subtracting(&[4096, 1]),
            expect![[r#"
            Measured Problem AccidentalBroadcast: 64.0 MiB, saves 64.0 MiB, holder -, lines [10]
        "#]],
        );
    }

    #[test]
    fn a_view_with_a_new_axis_is_meant() {
        check(find, subtracting(&[4096]), expect![""]);
    }
}
