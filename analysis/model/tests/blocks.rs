//! What blocks are for, who holds them, and whether they are needed.

use whyoom_model::{
    builder::Program,
    digest::{DeviceDigest, Role},
};
use whyoom_trace::{Environment, Origin};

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
