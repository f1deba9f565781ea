//! Attention matrices are made where a fused kernel would make none.

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, locations},
};

pub fn find(case: Case) -> Vec<Finding> {
    let found = case.device.waste.attention.iter().filter_map(|found| {
        let bytes = found.matrices.bytes;
        Some(Finding {
            locations: locations(&found.matrices.place.frames),
            ..Finding::by_design(case, Cause::EagerAttention(found), bytes, bytes)?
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

    fn softmax_of(op: &str) -> Program {
        Program::training(10 * MIB).steps(6, |program, _| {
            let scores = program.call(11, true).alloc_dims(op, &[8, 1024, 1024]);
            let weights = program.alloc_dims("aten::softmax", &[2, 4, 1024, 1024]);
            program.free(&[scores]);
            let mixed = program.alloc_dims("aten::matmul", &[8, 1024, 16]);
            program.backward(12, &[weights, mixed], false);
            program.optimize(13);
        })
    }

    #[test]
    fn a_softmax_between_two_products_is_attention() {
        check(
            find,
            softmax_of("aten::matmul"),
            expect![[r#"
            Measured Advice EagerAttention: 64.0 MiB, saves 64.0 MiB, holder -, lines [11]
        "#]],
        );
    }

    #[test]
    fn a_softmax_of_logits_is_not() {
        check(find, softmax_of("aten::linear"), expect![""]);
    }
}
