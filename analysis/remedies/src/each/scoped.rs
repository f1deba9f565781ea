use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "scoped",
    label: "the step in a function",
    summary: "End each step's variables with it, as a function would",
    conditions: &[OWN_LOOP],
    words: |_, _| "Move the body of the loop into a function.".into(),
    estimate: by_blocks(0.02, |workload, draft, _, _| {
        draft
            .blocks
            .iter_mut()
            .filter(|it| is_local(it))
            .for_each(|it| it.died = it.died.min(workload.step_end(it)));
        Ok(())
    }),
    ..Remedy::DEFAULT
};

/// Whether it is a step's input or result, which no container collects.
pub fn is_local(block: &Block) -> bool {
    let Origin { step, phase, .. } = block.origin;
    step.is_some()
        && block.role.is_per_step()
        && matches!(phase, Phase::Forward | Phase::DataLoader)
        && !block.is(Trait::Grows)
}
