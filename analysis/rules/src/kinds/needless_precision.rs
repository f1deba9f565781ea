//! Large tensors were widened from a narrower type, and gain nothing by it.

use whyoom_model::digest::{AMPERE, Widened, WidenedKind};
use whyoom_trace::Dtype;

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, locations},
};

pub fn find(case: Case) -> Vec<Finding> {
    let lacks_bfloat16 = case.device.generation.is_some_and(|major| major < AMPERE);
    let can_stay = |found: &&Widened| !(found.from == Dtype::BFLOAT16 && lacks_bfloat16);
    // Weights are widened by a call that the user can leave out. A library's other casts are its own.
    let is_users =
        |found: &&Widened| found.kind == WidenedKind::Weights || !found.group.place.is_librarys;
    let found =
        case.device.waste.widened.iter().filter(can_stay).filter(is_users).filter_map(|found| {
            let group = &found.group;
            let narrow =
                group.bytes.checked_div(group.shape.dtype.bytes()?)? * found.from.bytes()?;
            let saves = group.bytes.saturating_sub(if found.kind == WidenedKind::Counted {
                0
            } else {
                narrow
            });
            Some(Finding {
                holder: group.holder.as_ref().filter(|holder| holder.is_users()),
                locations: locations(&group.place.frames),
                ..Finding::by_design(case, Cause::NeedlessPrecision(found), group.bytes, saves)?
            })
        });
    found.collect()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::{Dtype, Shape};

    use super::find;
    use crate::testing::*;

    const DIMS: [u64; 2] = [1024, 8192];

    /// Each step widens bfloat16 logits on line 12, and gives them to `reader`.
    fn widening_for(reader: &str) -> Program {
        Program::training(MIB).steps(6, |program, _| {
            let shape =
                Shape { requested: 16 * MIB, dims: Some(DIMS.into()), dtype: Dtype::BFLOAT16 };
            let logits = program.call(11, false).alloc_shaped("aten::linear", shape);
            let (wide, _) =
                program.line(12).compute("aten::to", &[(logits, DIMS.into())], &DIMS, None);
            let (result, _) = program.compute(reader, &[(wide, DIMS.into())], &DIMS[..1], None);
            program.free(&[logits, wide, result]);
        })
    }

    #[test]
    fn picking_the_largest_needs_no_more_digits() {
        check(
            find,
            widening_for("aten::argmax"),
            expect![[r#"
            Measured Advice NeedlessPrecision: 32.0 MiB, saves 16.0 MiB, holder -, lines [12]
        "#]],
        );
    }

    #[test]
    fn a_sum_does() {
        check(find, widening_for("aten::logsumexp"), expect![""]);
    }
}
