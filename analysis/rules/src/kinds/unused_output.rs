//! A model or an operator returns or keeps far more than is read.

use whyoom_model::digest::{Dead, Role};
use whyoom_trace::Link;

use crate::{
    case::Case,
    cause::{Cause, Unused},
    finding::{Finding, locations},
};

/// Fewer blocks than this are not taken to be one from each layer.
const FEWEST_LAYERS: u64 = 3;

pub fn find(case: Case) -> Vec<Finding> {
    let partly = case.device.waste.partly_read.iter().map(|found| {
        let bytes = found.group.bytes;
        (
            Unused::Part(found.share),
            &found.group,
            bytes,
            (bytes as f64 * (1.0 - found.share)) as u64,
        )
    });
    // Groups are summed, since keys and values have a holder each but one cause.
    let collected = [Unused::Cache, Unused::Layers].into_iter().filter_map(|what| {
        let dead = case.device.needed.iter().flat_map(|needed| &needed.dead);
        let mut all =
            dead.filter(|dead| collection(case, dead) == Some(what)).map(|dead| &dead.group);
        let bytes = all.clone().map(|group| group.bytes).sum();
        Some((what, all.next()?, bytes, bytes))
    });
    let found = partly.chain(collected).filter_map(|(what, group, bytes, saves)| {
        Some(Finding {
            holder: group.holder.as_ref(),
            locations: locations(&group.place.frames),
            ..Finding::by_design(case, Cause::UnusedOutput(what, group), bytes, saves)?
        })
    });
    found.collect()
}

/// Whether a dead group is something that a model collected from its layers in this step, and what.
pub fn collection(case: Case, Dead { group, is_old, .. }: &Dead) -> Option<Unused> {
    let is_collected = group
        .holder
        .as_ref()
        .is_some_and(|holder| holder.path.has(Link::Items) && !holder.through_graph);
    match group.role {
        _ if *is_old || group.blocks < FEWEST_LAYERS || group.place.module.is_empty() => None,
        Role::KvCache if case.device.cache.as_ref().is_some_and(|cache| !cache.is_extended) => {
            Some(Unused::Cache)
        }
        Role::Temporaries if is_collected => Some(Unused::Layers),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;

    use super::find;
    use crate::testing::*;

    fn reading(bytes: u64) -> Program {
        Program::training(10 * MIB).steps(6, |program, _| {
            let logits = program.call(11, false).alloc("aten::linear", 100 * MIB);
            program.line(12).read_part(logits, bytes / 4);
            program.free(&[logits]);
        })
    }

    #[test]
    fn logits_of_which_one_position_is_read_are_waste() {
        check(
            find,
            reading(MIB),
            expect![[r#"
            Measured Advice UnusedOutput: 100 MiB, saves 99.0 MiB, holder -, lines [11]
        "#]],
        );
    }

    #[test]
    fn logits_are_waste_when_the_peak_comes_before_their_hardly_read_copy() {
        let program = Program::training(10 * MIB).steps(6, |program, _| {
            let logits = program.call(11, false).alloc("aten::linear", 100 * MIB);
            let scratch = program.alloc("aten::linear", 101 * MIB);
            program.read(&[scratch]);
            program.free(&[scratch]);
            let copy = program.line(12).alloc("aten::to", 100 * MIB);
            program.read(&[logits]);
            program.read_part(copy, MIB / 4);
            program.free(&[logits, copy]);
        });
        check(
            find,
            program,
            expect![[r#"
            Measured Advice UnusedOutput: 201 MiB, saves 199 MiB, holder -, lines [11]
        "#]],
        );
    }

    #[test]
    fn half_is_not_little() {
        check(find, reading(50 * MIB), expect![""]);
    }
}
