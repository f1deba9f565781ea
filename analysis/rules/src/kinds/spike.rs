//! A rare step needs far more than the usual one.

use whyoom_model::digest::{Role, StepKind, ratio};
use whyoom_trace::Phase;

use crate::{
    case::Case,
    cause::Cause,
    finding::{ADVICE_BYTES, Finding, PROBLEM_SHARE, Severity, locations},
};

/// A step is a spike if its peak is this many times what it would have been as a usual step.
const SPIKE_RATIO: f64 = 1.5;
/// The same for a step that ran out of memory. It is lower, since that step's true peak is unknown.
const FATAL_SPIKE_RATIO: f64 = 1.2;
/// If more than this share of the steps are as high, they are the run's normal state.
const RARE_SHARE: f64 = 0.34;
/// The extra memory must be this share of the run's peak, or the spike is not what fills the
/// device.
const LEAST_SHARE_OF_PEAK: f64 = PROBLEM_SHARE / 2.0;

pub fn find(case: Case) -> Vec<Finding> {
    let device = case.device;
    let (Some(usual), Some(high)) = (&device.usual, &device.unusual) else { return Vec::new() };
    let expected = usual.expected_peak(&high.step);
    let extra = high.step.peak.saturating_sub(expected);
    let died = device.oom.as_ref().is_some_and(|oom| oom.moment.step == Some(high.step.index));
    let least_ratio = if died { FATAL_SPIKE_RATIO } else { SPIKE_RATIO };
    let is_spike = ratio(high.step.peak, expected) >= least_ratio
        && extra >= ADVICE_BYTES
        && ratio(extra, device.peak_allocated) >= LEAST_SHARE_OF_PEAK
        && ratio(high.like_it, case.digest.steps) <= RARE_SHARE;
    // Some steps are high by design: one in which the optimizer runs, which is rare under gradient
    // accumulation, any step of generation, a pipeline's next model, and a first step with the usual
    // inputs.
    let is_routine = high.step.peak_phase == Phase::Optimizer
        || high.step.kind == StepKind::Prefill
        || (device.cache.is_some() && case.digest.training_steps == 0)
        || high.changes.first().is_some_and(|change| change.now.role == Role::KvCache)
        || (high.is_other_model && case.digest.training_steps == 0)
        || (high.step.index == 0 && high.inputs == usual.inputs);
    // Concatenating a growing tensor needs a second copy of it, and that growth is the finding.
    let joins_a_growth =
        device.growths.iter().any(|growth| growth.concatenates && growth.bytes >= extra / 2);
    // Nothing was larger than usual but the request that failed.
    let is_one_request = died && high.changes.is_empty();
    if !is_spike || is_routine || joins_a_growth || is_one_request {
        return Vec::new();
    }
    let place = high.changes.first().map(|change| &change.now.place);
    let largest = high
        .moment
        .holders
        .iter()
        .find(|group| group.role.is_per_step() && group.bytes >= extra / 2);
    vec![Finding {
        holder: largest.and_then(|group| group.holder.as_ref()).filter(|holder| holder.is_users()),
        locations: locations(
            place
                .into_iter()
                .flat_map(|place| place.innermost().into_iter().chain(place.outside_model())),
        ),
        saves: Some(extra),
        position: high.step.peak_at,
        ..Finding::new(
            case,
            Cause::Spike { usual, high, died },
            Severity::Problem.unless_ample_room(case),
            extra,
        )
    }]
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::{Fact, Module, ModuleId};

    use super::find;
    use crate::testing::*;

    fn large_in(is_large: fn(u64) -> bool) -> Program {
        Program::training(10 * MIB).steps(20, |program, step| {
            program.train(if is_large(step) { 280 * MIB } else { 30 * MIB })
        })
    }

    #[test]
    fn one_large_step_is_a_problem_where_the_capacity_is_unknown_or_near() {
        check(
            find,
            large_in(|step| step == 12),
            expect![[r#"
            Measured Problem Spike: 250 MiB, saves 250 MiB, holder -, lines [11]
        "#]],
        );
        check(
            find,
            large_in(|step| step == 12).on_gpu_of(400 * MIB),
            expect![[r#"
            Measured Problem Spike: 250 MiB, saves 250 MiB, holder -, lines [11]
        "#]],
        );
    }

    #[test]
    fn with_ample_room_it_is_advice() {
        check(
            find,
            large_in(|step| step == 12).on_gpu_of(15000 * MIB),
            expect![[r#"
            Measured Advice Spike: 250 MiB, saves 250 MiB, holder -, lines [11]
        "#]],
        );
    }

    #[test]
    fn a_pipelines_next_model_is_no_rare_step() {
        let pipeline = |last_model: u32| {
            let mut program = Program::training(10 * MIB);
            for (id, name) in [(1, "denoiser"), (2, "decoder")] {
                let (id, name) = (ModuleId(id), name.into());
                program.fact(Fact::Module(Module { id, name, ..Module::default() }));
            }
            program.steps(20, |program, step| {
                let (model, bytes) =
                    if step == 19 { (last_model, 280 * MIB) } else { (1, 30 * MIB) };
                let input = program.line(10).alloc("aten::randn", MIB);
                let result = program.call(11, false).module(model).alloc("aten::conv2d", bytes);
                program.free(&[input, result]);
            })
        };
        check(
            find,
            pipeline(1),
            expect![[r#"
            Measured Problem Spike: 250 MiB, saves 250 MiB, holder -, lines [11]
        "#]],
        );
        check(find, pipeline(2), expect![""]);
    }

    #[test]
    fn every_second_step_is_not_rare() {
        check(find, large_in(|step| step % 2 == 1), expect![""]);
    }
}
