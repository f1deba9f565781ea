//! What blocks are for, who holds them, and whether they are needed.

use whyoom_model::{
    builder::Program,
    digest::{DeviceDigest, Role},
};
use whyoom_trace::{Environment, Link, Occasion, Origin, Path};

const MIB: u64 = 1 << 20;

fn device(program: Program) -> DeviceDigest {
    program.finish().digest.devices.swap_remove(0)
}

#[test]
fn one_site_in_backward_makes_a_gradient_and_a_temporary() {
    let program = Program::training(10 * MIB).steps(4, |program, _| {
        let saved = program.call(11, true).alloc("aten::linear", 30 * MIB);
        program.backward_with(12, &[saved], false, |program| {
            let passing = program.alloc("MmBackward0", 7 * MIB);
            program.free(&[passing]);
        });
        program.optimize(13);
    });
    let parts = device(program).peak.breakdown;
    let roles = [Role::Parameters, Role::Activations, Role::Gradients, Role::Temporaries];
    assert_eq!(roles.map(|role| parts[role] / MIB), [10, 30, 10, 7]);
}

#[test]
fn what_a_search_did_not_see_has_no_holder() {
    let mut program = Program::training(MIB);
    let named = program.line(2).alloc("aten::ones", 5 * MIB);
    program.line(3).alloc("aten::ones", 9 * MIB);
    program.hold("table", 2, named, false);
    let peak = device(program.steps(4, |program, _| program.train(MIB))).peak;
    let holders = peak.sites.iter().take(2).map(|site| {
        (site.bytes / MIB, site.holder.as_ref().and_then(|holder| holder.path.variable()))
    });
    assert_eq!(holders.collect::<Vec<_>>(), [(9, None), (5, Some("table"))]);
}

/// Each of 20 steps leaves a tensor behind. Searches see them under `early` for five steps, and
/// then stop. The search at the end sees them under the global variable `history`.
///
/// Returns the holder of the growth, and the largest holder at the peak.
fn holders_after_searches_stop(early: Path) -> [String; 2] {
    let mut program = Program::training(MIB);
    for step in 0..20 {
        program.train(MIB);
        let result = program.line(14).alloc("aten::mul", 4 * MIB);
        let holder = program.hold("history", 14, result, false);
        if step < 5 {
            (holder.path, holder.writes[0].line) = (early.clone(), 14);
            program.search();
        } else {
            (holder.path, holder.writes[0].line) = (Path::new([(Link::Root, "history")]), 15);
        }
    }
    program.search_on(Occasion::End);
    let device = device(program);
    [&device.growths[0].holder, &device.peak.sites[0].holder]
        .map(|holder| holder.as_ref().and_then(|one| one.path.variable()).unwrap_or("-").to_owned())
}

#[test]
fn a_global_variable_that_has_passed_its_tensors_on_is_not_their_holder() {
    let early = Path::new([(Link::Root, "total")]);
    assert_eq!(holders_after_searches_stop(early), ["history", "history"]);
}

#[test]
fn a_function_that_returns_its_list_is_still_the_one_that_grew_it() {
    let early = Path::new([(Link::Call, "evaluate"), (Link::Local, "outputs")]);
    assert_eq!(holders_after_searches_stop(early)[0], "outputs");
}

fn with_table(mut program: Program, last_read: u64) -> DeviceDigest {
    program.build_model(1, 10 * MIB);
    let table = program.line(2).alloc("aten::ones", 50 * MIB);
    program.hold("table", 2, table, false);
    device(program.steps(8, |program, step| {
        program.train(if step == 5 { 80 * MIB } else { 10 * MIB });
        if step <= last_read {
            program.read(&[table]);
        }
    }))
}

#[test]
fn a_block_is_dead_from_its_last_read_and_the_needed_peak_leaves_it_out() {
    let needed = with_table(Program::new(), 2).needed.unwrap();
    assert_eq!((needed.bytes / MIB, needed.dead_bytes / MIB), (100, 50));
    let holder = needed.dead[0].group.holder.as_ref().unwrap();
    assert_eq!((holder.path.variable(), needed.dead[0].since), (Some("table"), Some(2)));
}

#[test]
fn a_block_that_is_read_after_the_peak_is_needed() {
    let needed = with_table(Program::new(), 7).needed.unwrap();
    assert_eq!((needed.bytes / MIB, needed.dead_bytes), (150, 0));
}

#[test]
fn where_reads_were_not_watched_the_needed_peak_is_unknown() {
    assert_eq!(with_table(Program::from(Environment::of(Origin::Hooks)), 2).needed, None);
}

#[test]
fn results_of_cat_in_a_list_are_not_one_tensor_that_is_joined_anew() {
    let concatenates = |replaces: bool| {
        let mut last = None;
        let program = Program::training(MIB).steps(20, |program, step| {
            program.train(MIB);
            let joined =
                program.line(14).alloc("aten::cat", if replaces { step + 1 } else { 1 } * MIB);
            program.hold("kept", 14, joined, false);
            program.free(&Vec::from_iter(last.replace(joined).filter(|_| replaces)));
        });
        device(program).growths[0].concatenates
    };
    assert_eq!([true, false].map(concatenates), [true, false]);
}
