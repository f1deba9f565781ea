//! Which loops are steps.

use whyoom_model::{
    builder::Program,
    digest::{Digest, Evidence},
};
use whyoom_trace::{Note, Phase};

const MIB: u64 = 1 << 20;

/// All steps, those that train, and epochs.
fn counts(program: Program) -> [u64; 3] {
    let Digest { steps, training_steps, epochs, .. } = program.finish().digest;
    [steps, training_steps, epochs]
}

fn fetch(program: &mut Program, line: u32) {
    program.line(line).inside("utils/data/dataloader.py", "__next__", 1).phase(Phase::DataLoader);
    let site = program.site("");
    program.note(Note::Fetch { site });
}

fn evaluate(program: &mut Program, line: u32) {
    let output = program.call(line, false).alloc("aten::linear", MIB);
    program.free(&[output]);
}

#[test]
fn one_step_is_one_step_however_many_layers_and_parameters_it_loops_over() {
    let mut program = Program::training(MIB);
    let mut saved = Vec::new();
    program.call(11, true);
    for layer in 0..24 {
        program.module(2 + layer).inside("nn/modules/container.py", "forward", 5 + layer % 2);
        saved.push(program.alloc("aten::linear", MIB));
    }
    program.backward(12, &saved, false);
    for part in 0..24 {
        program.line(13).inside("optim/optimizer.py", "wrapper", 1).phase(Phase::Optimizer);
        program.inside("optim/adam.py", "_init_group", 5 + part % 2).alloc("aten::zeros", MIB);
    }
    assert_eq!(counts(program), [1, 1, 1]);
}

#[test]
fn loops_that_prepare_data_and_build_a_model_are_no_steps() {
    let mut program = Program::new();
    for row in 0..100 {
        program.line(20 + row % 2).alloc("aten::empty", 512);
    }
    for layer in 0..20 {
        program.build_model(30 + layer % 2, MIB);
    }
    assert_eq!(counts(program), [0, 0, 0]);
}

#[test]
fn each_batch_of_gradient_accumulation_is_a_step() {
    let program = Program::training(MIB).steps(12, |program, step| {
        let saved = program.call(11, true).alloc("aten::linear", MIB);
        program.backward(12, &[saved], false);
        if step % 4 == 3 {
            program.optimize(14);
        }
    });
    let digest = program.finish().digest;
    assert_eq!((digest.training_steps, digest.optimizer_steps, digest.epochs), (12, 3, 1));
}

#[test]
fn validation_between_epochs_has_steps_of_its_own() {
    let mut program = Program::training(MIB);
    for _ in 0..3 {
        for _ in 0..5 {
            fetch(&mut program, 10);
            program.train(MIB);
        }
        // A loader is asked once more, and has nothing left.
        fetch(&mut program, 10);
        for _ in 0..2 {
            fetch(&mut program, 20);
            evaluate(&mut program, 21);
        }
        fetch(&mut program, 20);
    }
    assert_eq!(counts(program), [21, 15, 3]);
}

#[test]
fn a_loop_over_time_inside_each_training_step_is_part_of_it() {
    let program = Program::training(MIB).steps(6, |program, _| {
        let saved: Vec<_> =
            (0..30).map(|_| program.call(11, true).alloc("aten::lstm_cell", MIB)).collect();
        program.backward(12, &saved, false);
        program.optimize(13);
    });
    assert_eq!(counts(program), [6, 6, 1]);
}

#[test]
fn a_profilers_marks_overrule_the_loops() {
    let program = Program::training(MIB).steps(3, |program, _| {
        program.note(Note::Step).train(MIB);
        program.train(MIB);
    });
    assert_eq!(counts(program), [3, 3, 1]);
}

#[test]
fn with_nothing_else_to_go_by_steps_are_inferred_from_recurrence() {
    let program = Program::new().steps(8, |program, _| {
        let first = program.line(3).alloc("aten::ones", MIB);
        let second = program.line(4).alloc("aten::mul", MIB);
        program.free(&[first, second]);
    });
    let digest = program.finish().digest;
    assert_eq!((digest.steps, digest.steps_evidence), (8, Evidence::Inferred));
}

#[test]
fn a_loader_that_starts_inside_the_first_round_begins_one_epoch() {
    let program = Program::training(MIB).steps(8, |program, step| {
        if step == 0 {
            program.line(10).inside("utils/data/dataloader.py", "__iter__", 1).alloc("", 8);
        }
        fetch(program, 10);
        program.train(MIB);
    });
    assert_eq!(counts(program), [8, 8, 1]);
}

#[test]
fn steps_and_a_leaks_rate_are_right_across_spans_that_were_dropped() {
    let program = Program::training(MIB).steps(200, |program, step| {
        program.train(3 * MIB);
        let result = program.line(14).alloc("aten::mul", MIB);
        program.hold("kept", 14, result, false);
        if step % 20 == 19 && step < 199 {
            program.end_span(![2, 4, 5, 6].contains(&(step / 20)));
        }
    });
    let digest = program.finish().digest;
    assert_eq!((digest.steps, digest.omissions), (200, vec![whyoom_trace::Omission::Events]));
    let growth = &digest.devices[0].growths[0];
    assert!(growth.bytes_per_step.abs_diff(MIB) < MIB / 100);
    assert!(digest.devices[0].unusual.is_none());
}
