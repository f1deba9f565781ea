//! The whole dataset is on the GPU, and each step reads a small part.

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, locations},
};

pub fn find(case: Case) -> Vec<Finding> {
    // A dataset belongs on the CPU, so there is no finding there unless the user has given a
    // capacity, to have the CPU judged as a GPU.
    let is_gpu = !case.device.device.is_host() || case.capacity.is_some();
    let found = case.device.waste.dataset.iter().filter(|_| is_gpu).filter_map(|found| {
        let (group, holder) = (&found.group, found.group.holder.as_ref());
        let writes = holder.iter().flat_map(|holder| &holder.writes).collect::<Vec<_>>();
        let saves = (group.bytes as f64 * (1.0 - found.share)) as u64;
        Some(Finding {
            holder,
            locations: locations(group.place.innermost().into_iter().chain(writes)),
            ..Finding::by_design(case, Cause::DatasetOnDevice(found), group.bytes, saves)?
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

    fn each_step_reading(bytes: u64) -> Program {
        let mut program = Program::training(10 * MIB);
        let data = program.line(2).alloc("aten::to", 400 * MIB);
        program.hold("data", 2, data, false);
        program.steps(6, |program, _| {
            program.line(10).read_part(data, bytes / 4);
            program.train(30 * MIB);
        })
    }

    #[test]
    fn data_that_is_read_a_batch_at_a_time_can_stay_on_the_cpu() {
        check(
            find,
            each_step_reading(4 * MIB),
            expect![[r#"
            Measured Advice DatasetOnDevice: 400 MiB, saves 396 MiB, holder data, lines [2]
        "#]],
        );
    }

    #[test]
    fn a_graph_that_each_step_reads_whole_cannot() {
        check(find, each_step_reading(400 * MIB), expect![""]);
    }
}
