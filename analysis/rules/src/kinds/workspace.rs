//! cuDNN's or cuBLAS's scratch memory sets the peak.

use whyoom_model::digest::{Role, ratio};

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, Severity, locations},
};

/// cuBLAS always takes a few dozen MiB, which dominates only runs too small to matter.
const SMALLEST_WORKSPACE: u64 = 256 << 20;
/// Below this share, tensors and not workspaces are what sets the peak.
const LARGE_SHARE_OF_PEAK: f64 = 0.3;

pub fn find(case: Case) -> Vec<Finding> {
    let peak = &case.device.peak;
    let bytes = peak.breakdown[Role::Workspaces];
    let is_large =
        bytes >= SMALLEST_WORKSPACE && ratio(bytes, peak.allocated) >= LARGE_SHARE_OF_PEAK;
    let Some(largest) = peak.sites.iter().find(|group| is_large && group.role == Role::Workspaces)
    else {
        return Vec::new();
    };
    // cuDNN's trial of algorithms takes only what is free, so it does no harm unless the first step
    // ran out.
    let only_at_first = case.device.peak_without_trial.is_some();
    let is_harmless =
        only_at_first && case.device.oom.as_ref().is_none_or(|oom| oom.moment.step > Some(0));
    let severity =
        if is_harmless { Severity::Advice } else { Severity::Problem.unless_ample_room(case) };
    vec![Finding {
        locations: locations(&largest.place.frames),
        position: peak.position,
        ..Finding::new(case, Cause::Workspace { largest, only_at_first }, severity, bytes)
    }]
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::Shape;

    use super::find;
    use crate::testing::*;

    fn with_scratch(requested: u64) -> Program {
        Program::training(10 * MIB).steps(6, |program, _| {
            let scratch = program
                .call(10, true)
                .alloc_shaped("aten::conv2d", Shape { requested, ..Shape::default() });
            program.free(&[scratch]);
            program.train(30 * MIB);
        })
    }

    #[test]
    fn scratch_memory_that_is_most_of_the_peak_is_a_problem() {
        check(
            find,
            with_scratch(900 * MIB),
            expect![[r#"
            Measured Problem Workspace: 900 MiB, holder -, lines [10]
        "#]],
        );
    }

    #[test]
    fn a_trial_in_the_first_step_is_only_advice() {
        let program = Program::training(10 * MIB).steps(6, |program, step| {
            let requested = if step == 0 { 900 * MIB } else { MIB };
            let scratch = program
                .call(10, true)
                .alloc_shaped("aten::conv2d", Shape { requested, ..Shape::default() });
            program.free(&[scratch]);
            program.train(30 * MIB);
        });
        check(
            find,
            program,
            expect![[r#"
            Measured Advice Workspace: 900 MiB, holder -, lines [10]
        "#]],
        );
    }

    #[test]
    fn a_workspace_of_the_usual_size_is_none() {
        check(find, with_scratch(128 * MIB), expect![""]);
    }
}
