//! Notes a broadcast that may be a mistake: two operands with equally many elements, such as of
//! shapes `[n]` and `[n, 1]`, give a result many times their size.

use rustc_hash::FxHashSet;
use whyoom_trace::{Broadcast, Fact, Journal, Operand, ShapeId, SiteId};

use crate::sys::observer::Argument;

/// Below this factor, a broadcast costs too little to ask whether it was meant.
const SMALLEST_FACTOR: u64 = 4;

/// The first two tensors of the operator that is running.
#[derive(Clone, Copy)]
pub struct Operands {
    count: usize,
    elements: [u64; 2],
    operands: [Operand; 2],
    /// They are from `broadcast_tensors`, and stand for the next operator's expanded views.
    pub are_expanded: bool,
}

impl Operands {
    pub const NONE: Self = Operands {
        count: 0,
        elements: [0; 2],
        operands: [Operand { dimensions: 0, block: ShapeId::NONE }; 2],
        are_expanded: false,
    };

    #[inline]
    pub fn add(&mut self, argument: Argument, block: ShapeId) {
        if self.count < 2 && !self.are_expanded {
            self.elements[self.count] = argument.elements;
            self.operands[self.count] = Operand { dimensions: argument.dims.len(), block };
            self.count += 1;
        }
    }
}

/// The sites whose broadcast has been recorded. Each is recorded once.
#[derive(Default)]
pub struct Broadcasts(FxHashSet<SiteId>);

/// A tensor that an operator has asked for.
pub struct Output {
    pub site: SiteId,
    pub shape: ShapeId,
    pub elements: u64,
}

impl Broadcasts {
    #[inline]
    pub fn note(&mut self, journal: &mut Journal, operands: Operands, output: Output) {
        let [elements, other] = operands.elements;
        if elements == other
            && elements > 1
            && output.elements / SMALLEST_FACTOR >= elements
            && self.0.insert(output.site)
        {
            let (site, result, operands) = (output.site, output.shape, operands.operands.into());
            journal.fact(Fact::Broadcast(Broadcast { site, elements, operands, result }));
        }
    }
}
