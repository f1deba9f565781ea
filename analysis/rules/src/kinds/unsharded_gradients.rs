//! FSDP keeps whole gradients on each rank, as when accumulation skips their reduction.

use whyoom_model::digest::{Role, ratio};

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, locations},
};

/// Sharded gradients are as large as the rank's weights, and whole ones at least twice that.
const WHOLE_FROM_RATIO: f64 = 1.5;

pub fn find(case: Case) -> Vec<Finding> {
    let shards = case.device.worst().breakdown[Role::Parameters];
    let all = case.device.waste.fsdp_gradients.iter();
    let whole =
        all.filter(|found| shards > 0 && ratio(found.group.bytes, shards) >= WHOLE_FROM_RATIO);
    let found = whole.filter_map(|found| {
        let bytes = found.group.bytes;
        Some(Finding {
            locations: locations(found.switches.iter().chain(&found.group.place.frames)),
            ..Finding::by_design(case, Cause::UnshardedGradients, bytes, bytes - shards)?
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

    /// A rank with 10 MiB of weights, whose backward call leaves `more` than their gradients.
    fn leaving(more: u64) -> Program {
        Program::training(10 * MIB).steps(6, |program, _| {
            let model = program.call(11, true).inside("distributed/fsdp/_state.py", "hook", 1);
            let (saved, mut whole) = (model.alloc("aten::linear", MIB), Vec::new());
            program
                .backward_with(12, &[saved], false, |it| whole.push(it.alloc("MmBackward0", more)));
            program.optimize(13);
            program.free(&whole);
        })
    }

    #[test]
    fn gradients_of_eight_times_the_shards_are_whole() {
        check(
            find,
            leaving(70 * MIB),
            expect![[r#"
            Measured Advice UnshardedGradients: 80.0 MiB, saves 70.0 MiB, holder -, lines [12]
        "#]],
        );
    }

    #[test]
    fn gradients_of_about_the_shards_size_are_sharded() {
        check(find, leaving(MIB), expect![""]);
    }
}
