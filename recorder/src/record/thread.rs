//! What each thread is in the middle of: an operator, a backward node, an optimizer step.

use std::{cell::Cell, hash::BuildHasher};

use whyoom_trace::Phase;

use super::operands::Operands;
use crate::sys::observer::Storage;

/// A scope's name, copied since the scope may end on another thread.
#[derive(Clone, Copy)]
pub struct Name {
    bytes: [u8; 63],
    length: u8,
}

impl Name {
    const EMPTY: Name = Name { bytes: [0; 63], length: 0 };

    fn new(text: &[u8]) -> Self {
        let mut name = Name::EMPTY;
        let length = text.len().min(name.bytes.len());
        name.bytes[..length].copy_from_slice(&text[..length]);
        Name { length: length as u8, ..name }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes[..self.length.into()]).into()
    }
}

/// Scopes are known by their addresses, which are compared and never followed.
pub struct Thread {
    /// The outermost operator that reads its arguments, or 0.
    pub operator: Cell<usize>,
    /// The operator whose dataflow is being noted, or 0.
    pub noted_operator: Cell<usize>,
    /// A running `cross_entropy_loss`, whose parts are noted in place of it. Or 0.
    pub loss_operator: Cell<usize>,
    /// The outermost operator hands its blocks to code whose reads cannot be seen.
    pub exports: Cell<bool>,
    pub operands: Cell<Operands>,
    /// The block that it gathers its result from.
    pub gathers_from: Cell<Option<Storage>>,
    /// The outermost module call at the last allocation in one.
    pub call: Cell<Option<u64>>,
    /// The last node to start: the engine sums gradients after a node's scope has ended.
    pub node: Cell<Name>,
    pub node_hash: Cell<u64>,
    pub node_number: Cell<Option<u64>>,
    phase: Cell<Phase>,
    phase_scope: Cell<usize>,
    pub calls_backward: Cell<bool>,
    /// One of autograd's own threads, which has no Python frames.
    pub runs_backward: Cell<bool>,
    /// The thread's count of nodes at its last event.
    pub nodes_seen: Cell<Option<u64>>,
    /// It made the run's first node, or has called backward. See `Nodes`.
    pub leads: Cell<bool>,
    /// Its last failed request was for a convolution's workspace, which cuDNN can do without.
    pub lacks_workspace: Cell<bool>,
    /// This is whyoom's search thread, whose operators are not recorded.
    pub is_ours: Cell<bool>,
    /// A rehearsal is computing values on the host, which is not the program's work, and is not
    /// recorded.
    pub is_rehearsals: Cell<bool>,
}

thread_local! {
    pub static THREAD: Thread = const {
        Thread {
            operator: Cell::new(0),
            noted_operator: Cell::new(0),
            loss_operator: Cell::new(0),
            exports: Cell::new(false),
            operands: Cell::new(Operands::NONE),
            gathers_from: Cell::new(None),
            call: Cell::new(None),
            node: Cell::new(Name::EMPTY),
            node_hash: Cell::new(0),
            node_number: Cell::new(None),
            phase: Cell::new(Phase::Forward),
            phase_scope: Cell::new(0),
            calls_backward: Cell::new(false),
            runs_backward: Cell::new(false),
            nodes_seen: Cell::new(None),
            leads: Cell::new(false),
            lacks_workspace: Cell::new(false),
            is_ours: Cell::new(false),
            is_rehearsals: Cell::new(false),
        }
    };
}

impl Thread {
    #[inline]
    pub fn phase(&self) -> Phase {
        if self.calls_backward.get() || self.runs_backward.get() {
            Phase::Backward
        } else {
            self.phase.get()
        }
    }

    /// Returns false inside another optimizer step or fetch, whose phase then stays.
    pub fn enter(&self, scope: usize, phase: Phase) -> bool {
        let is_outermost = self.phase_scope.get() == 0;
        if is_outermost {
            self.phase_scope.set(scope);
            self.phase.set(phase);
        }
        is_outermost
    }

    /// Returns the phase that ends with `scope`.
    pub fn leave(&self, scope: usize) -> Option<Phase> {
        (self.phase_scope.get() == scope).then(|| {
            self.phase_scope.set(0);
            self.phase.replace(Phase::Forward)
        })
    }

    #[inline]
    pub fn forget_node(&self) {
        if self.node_hash.replace(0) != 0 {
            self.node.set(Name::EMPTY);
            self.node_number.set(None);
        }
    }

    pub fn set_node(&self, name: &[u8]) {
        self.node.set(Name::new(name));
        self.node_hash.set(rustc_hash::FxBuildHasher.hash_one(name));
    }
}
