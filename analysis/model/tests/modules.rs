//! The tree of modules, and which module each block belongs to.

use whyoom_model::{
    builder::Program,
    digest::Role,
    live_set::LiveSet,
    modules::{Part, Tree},
    run::Run,
    timeline::{self, Grouping},
};
use whyoom_trace::{Device, Fact, Module, ModuleId, Position};

const MIB: u64 = 1 << 20;
const GPU: Device = Device::Cuda(0);

/// Names modules in the order in which they are first called. Each is a name and a class.
fn with_modules(modules: &[(&str, &str)]) -> Program {
    let mut program = Program::new();
    for (id, &(name, class)) in (1..).zip(modules) {
        program.fact(Fact::Module(Module {
            id: ModuleId(id),
            class: class.into(),
            name: name.into(),
        }));
    }
    program
}

fn paths(mut program: Program) -> Vec<String> {
    program.line(1).alloc("aten::empty", MIB);
    let run = program.finish();
    let nodes = run.stages.modules.tree.nodes.iter().skip(1);
    nodes.map(|node| format!("{} {}", node.path, node.copies)).collect()
}

fn mib(run: &Run, position: Position, key: &str, role: Role) -> u64 {
    let part = Part::with_key(&run.stages.modules.tree, key).expect(key);
    LiveSet::at(&run.stages, GPU, position).unwrap().by_module().of(part)[role] / MIB
}

#[test]
fn only_neighbours_that_are_alike_are_folded() {
    let classes = ["Plain", "Crossed", "Crossed", "Plain"];
    let names = ["net.down.0", "net.down.1", "net.down.2", "net.down.3"];
    let mut modules: Vec<_> = names.into_iter().zip(classes).collect();
    modules.extend([
        ("net.down.1.parts.0", "Part"),
        ("net.down.1.parts.1", "Part"),
        ("net.down.2.parts.0", "Part"),
    ]);
    assert_eq!(
        paths(with_modules(&modules)),
        [
            "net 1",
            "net.down 1",
            "net.down.0 1",
            "net.down.1-2 2",
            "net.down.1-2.parts.* 3",
            "net.down.3 1"
        ]
    );
}

#[test]
fn layers_that_the_run_never_reached_are_folded_with_those_that_it_did() {
    let mut program = with_modules(&[("net.blocks.0", "Block"), ("net.blocks.0.relu", "ReLU")]);
    for layer in 0..12 {
        program.add_weight(&[&format!("net.blocks.{layer}.fc.weight")], MIB);
    }
    assert_eq!(
        paths(program),
        ["net 1", "net.blocks.* 12", "net.blocks.*.fc 12", "net.blocks.*.relu 1"]
    );
}

#[test]
fn a_weight_goes_by_the_name_that_its_model_was_called_under() {
    let mut program = with_modules(&[("ddp.module.fc", "Linear")]);
    program.add_weight(&["Net.fc.weight", "ddp.module.fc.weight", "ddp.fc.weight"], 3 * MIB);
    let run = program.finish();
    assert_eq!(mib(&run, 1, "ddp.module.fc", Role::Parameters), 3);
    assert_eq!(run.stages.modules.tree.find("Net"), None);
}

/// Two layers of one size and a larger one. Returns the position after the first gradient too.
fn three_layers() -> (Run, Position) {
    let mut program = with_modules(&[("net.first", "A"), ("net.wide", "B"), ("net.last", "C")]);
    for (name, bytes) in [("net.last.weight", 2), ("net.first.weight", 2), ("net.wide.weight", 5)] {
        program.add_weight(&[name], bytes * MIB);
    }
    let mut after_first_gradient = 0;
    let program = program.steps(4, |program, _| {
        let saved = [1, 2, 3]
            .map(|id| program.call(11, true).module(id).alloc("aten::linear", u64::from(id) * MIB));
        program.backward_with(12, &saved, false, |program| {
            after_first_gradient = program.position() - 2
        });
        program.optimize(13);
    });
    (program.finish(), after_first_gradient)
}

#[test]
fn gradients_go_to_the_layers_that_backward_has_reached() {
    let (run, position) = three_layers();
    let at = |position, role| {
        ["net.first", "net.wide", "net.last"].map(|key| mib(&run, position, key, role))
    };
    assert_eq!(at(position, Role::Gradients), [0, 0, 2]);
    assert_eq!(at(position + 2, Role::Gradients), [2, 5, 2]);
    assert_eq!(at(position + 2, Role::Activations), [1, 2, 3]);
}

#[test]
fn the_timeline_by_module_agrees_with_each_moment_and_sums_to_it() {
    let (run, _) = three_layers();
    let (stages, end) = (&run.stages, run.digest.end);
    let drawn =
        timeline::draw(stages, GPU, 0..end, Grouping::Module(Tree::ROOT), end as usize).unwrap();
    assert_eq!(drawn.series.len(), 4);
    // While gradients are freed one by one, a moment alone does not show whose are left.
    let rising = drawn.columns.windows(2).filter(|pair| pair[1].total() > pair[0].total());
    for column in rising.map(|pair| &pair[1]) {
        let live = LiveSet::at(stages, GPU, column.peak_at).unwrap();
        assert_eq!(column.total(), live.allocated());
        for (key, &bytes) in drawn.series[..3].iter().zip(&column.bytes) {
            let part = Part::with_key(&stages.modules.tree, key).unwrap();
            assert_eq!(bytes, live.by_module().of(part).total(), "{key} at {}", column.peak_at);
        }
    }
}

#[test]
fn a_name_of_a_thousand_parts_counts_for_an_ancestor() {
    let name = vec!["a"; 1000].join(".");
    let mut program = with_modules(&[(&name, "Deep")]);
    program.call(11, false).alloc("aten::linear", MIB);
    let run = program.finish();
    assert_eq!(run.digest.devices[0].modules[0].breakdown.total(), MIB);
    assert!(run.stages.modules.tree.nodes.len() < 20);
}
