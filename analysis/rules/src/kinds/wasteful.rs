//! Advice: float64, inputs that require grad, and `empty_cache()` in every step.

use whyoom_model::digest::Group;
use whyoom_semantics::Framework;

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, PROBLEM_BYTES, Severity, locations},
};

/// Python's numbers become float64 scalars, so a little is normal.
const NOTABLE_FLOAT64_SHARE: f64 = 0.01;
/// `empty_cache()` is a habit if it runs in half of the training steps, taking a shorter run to
/// have this many.
const FEWEST_STEPS_JUDGED: u64 = 4;

pub fn find(case: Case) -> Vec<Finding> {
    [float64(case), input_requires_grad(case), empty_cache(case)].into_iter().flatten().collect()
}

fn advice<'a>(
    case: Case<'a>,
    cause: Cause<'a>,
    group: &'a Group,
    saves: u64,
) -> Option<Finding<'a>> {
    (group.bytes >= PROBLEM_BYTES).then(|| Finding {
        holder: group.holder.as_ref(),
        locations: locations(group.place.innermost()),
        saves: Some(saves),
        ..Finding::new(case, cause, Severity::Advice, group.bytes)
    })
}

fn float64(case: Case) -> Option<Finding> {
    let found =
        case.device.float64.as_ref().filter(|found| found.share >= NOTABLE_FLOAT64_SHARE)?;
    advice(case, Cause::Float64(found), &found.largest, found.largest.bytes / 2)
}

fn input_requires_grad(case: Case) -> Option<Finding> {
    let autograd = &case.digest.autograd;
    // A gradient penalty or an attack does want the input's gradient.
    let on_purpose = autograd.calls.iter().any(|call| call.create_graph || !call.accumulates);
    let is_main = case.device.device == case.digest.devices.first()?.device;
    // PEFT and checkpointing set it, so that gradients reach the trained weights.
    let is_needed =
        on_purpose || case.digest.uses(Framework::Peft) || case.digest.program.checkpoints;
    let input = autograd.inputs_requiring_grad.as_ref().filter(|_| is_main && !is_needed)?;
    advice(case, Cause::InputRequiresGrad, input, input.bytes)
}

fn empty_cache(case: Case) -> Option<Finding> {
    let calls = case.device.empty_cache.as_ref().filter(|calls| {
        !calls.place.is_librarys
            && 2 * calls.steps >= case.digest.training_steps.max(FEWEST_STEPS_JUDGED)
    })?;
    Some(Finding {
        locations: locations(calls.place.innermost()),
        ..Finding::new(case, Cause::EmptyCache(calls), Severity::Advice, 0)
    })
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::{Dtype, Shape};

    use super::find;
    use crate::testing::*;

    fn with_float64(requested: u64) -> Program {
        Program::training(10 * MIB).steps(6, |program, _| {
            let shape = Shape { requested, dims: Some(vec![requested / 8]), dtype: Dtype::FLOAT64 };
            let input = program.line(10).alloc_shaped("aten::to", shape);
            program.train(30 * MIB);
            program.free(&[input]);
        })
    }

    #[test]
    fn a_large_float64_tensor_is_advice() {
        check(
            find,
            with_float64(8 * MIB),
            expect![[r#"
            Measured Advice Wasteful: 8.00 MiB, saves 4.00 MiB, holder -, lines [10]
        "#]],
        );
    }

    #[test]
    fn a_float64_scalar_is_not() {
        check(find, with_float64(8), expect![""]);
    }
}
