//! A jump back to an earlier instruction within one call of a function. It spans a loop's body.

use whyoom_trace::{StackId, Tables};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Debug)]
pub struct Jump {
    pub to: StackId,
    pub from: StackId,
}

impl Jump {
    /// The jump back between two successive stacks, if there is one.
    pub fn between(tables: &Tables, earlier: StackId, later: StackId) -> Option<Jump> {
        let outermost_first = |stack| tables.ancestry(stack).collect::<Vec<_>>().into_iter().rev();
        let (from, to) =
            outermost_first(earlier).zip(outermost_first(later)).find(|(a, b)| a != b)?;
        let (source, target) = (tables.frame(from), tables.frame(to));
        let same_function = (source.file, source.function) == (target.file, target.function);
        (same_function && target.order < source.order).then_some(Jump { to, from })
    }

    /// Whether a stack is in the loop's body.
    pub fn spans(&self, tables: &Tables, stack: StackId) -> bool {
        let (first, last) = (tables.frame(self.to), tables.frame(self.from));
        let level = tables.ancestry(stack).find(|&at| tables.caller(at) == tables.caller(self.to));
        level.map(|at| tables.frame(at)).is_some_and(|frame| {
            (frame.file, frame.function) == (first.file, first.function)
                && (first.order..=last.order).contains(&frame.order)
        })
    }
}
