//! What each thread is in the middle of: an operator, a backward node, an optimizer step.

use std::{
    cell::Cell,
    hash::BuildHasher,
    sync::atomic::{AtomicI64, AtomicU32, AtomicUsize, Ordering::Relaxed},
};

use whyoom_trace::{Note, Phase};

use super::{events, is_recording, with_state};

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
    pub op: Cell<Name>,
    pub op_scope: Cell<usize>,
    /// The last node to start: the engine sums gradients after a node's scope has ended.
    pub node: Cell<Name>,
    pub node_hash: Cell<u64>,
    phase: Cell<Phase>,
    phase_scope: Cell<usize>,
    pub calls_backward: Cell<bool>,
    /// One of autograd's own threads, which has no Python frames.
    pub runs_backward: Cell<bool>,
    /// The thread's count of nodes at its last event.
    pub nodes_seen: Cell<Option<u64>>,
}

thread_local! {
    pub static THREAD: Thread = const {
        Thread {
            op: Cell::new(Name::EMPTY),
            op_scope: Cell::new(0),
            node: Cell::new(Name::EMPTY),
            node_hash: Cell::new(0),
            phase: Cell::new(Phase::Forward),
            phase_scope: Cell::new(0),
            calls_backward: Cell::new(false),
            runs_backward: Cell::new(false),
            nodes_seen: Cell::new(None),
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

    pub fn set_node(&self, name: &[u8]) {
        self.node.set(Name::new(name));
        self.node_hash.set(rustc_hash::FxBuildHasher.hash_one(name));
    }
}

pub fn op_starts<'a>(scope: usize, name: impl FnOnce() -> &'a [u8]) {
    THREAD.with(|thread| {
        if thread.op_scope.get() == 0 && thread.phase() != Phase::Backward {
            let name = name();
            if name.starts_with(b"aten::") {
                thread.op.set(Name::new(name));
                thread.op_scope.set(scope);
            }
        }
    });
}

pub fn op_ends(scope: usize) {
    THREAD.with(|thread| {
        if thread.op_scope.get() == scope {
            thread.op_scope.set(0);
        }
    });
}

pub fn scope_starts(scope: usize, name: &[u8]) {
    let phase = match name {
        _ if name.starts_with(b"Optimizer.step#") => Phase::Optimizer,
        _ if name.starts_with(b"enumerate(DataLoader)#") => Phase::DataLoader,
        _ => return,
    };
    THREAD.with(|thread| {
        if thread.phase_scope.get() != 0 {
            return;
        }
        thread.phase_scope.set(scope);
        thread.phase.set(phase);
        match phase {
            Phase::Optimizer => events::optimizer_starts(thread),
            _ => drop(with_state(|state| state.schedule.batch_is_loading())),
        }
    });
}

pub fn scope_ends(scope: usize) {
    THREAD.with(|thread| {
        if thread.phase_scope.get() == scope {
            thread.phase_scope.set(0);
            if thread.phase.replace(Phase::Forward) == Phase::Optimizer {
                with_state(|state| state.journal.note(Note::OptimizerEnd));
            }
        }
    });
}

/// The nodes that the current backward call has run. Any of autograd's threads may add to it.
pub struct Tally {
    count: AtomicU32,
    newest: AtomicI64,
    oldest: AtomicI64,
    /// Which candidate field is the sequence number: learnt by finding the root's in it.
    field: AtomicUsize,
    root: AtomicI64,
}

const UNKNOWN: usize = usize::MAX;

pub static TALLY: Tally = Tally {
    count: AtomicU32::new(0),
    newest: AtomicI64::new(-1),
    oldest: AtomicI64::new(i64::MAX),
    field: AtomicUsize::new(UNKNOWN),
    root: AtomicI64::new(-1),
};

impl Tally {
    pub fn needs_root(&self) -> bool {
        self.field.load(Relaxed) == UNKNOWN
    }

    pub fn reset(&self, root: Option<i64>) {
        self.count.store(0, Relaxed);
        self.newest.store(-1, Relaxed);
        self.oldest.store(i64::MAX, Relaxed);
        self.root.store(root.unwrap_or(-1), Relaxed);
    }

    /// The count, and the sequence numbers of the newest and the oldest.
    pub fn read(&self) -> (u32, Option<(u64, u64)>) {
        let newest = u64::try_from(self.newest.load(Relaxed)).ok();
        (self.count.load(Relaxed), newest.map(|newest| (newest, self.oldest.load(Relaxed) as u64)))
    }
}

pub fn node_starts(name: &[u8], candidates: [i64; 2]) {
    if !is_recording() {
        return;
    }
    THREAD.with(|thread| {
        thread.set_node(name);
        // A thread of Python's may reach the engine some other way, and must not be taken for its.
        if !thread.calls_backward.get() && !thread.runs_backward.get() {
            let mut has_frames = false;
            crate::sys::frames::walk(|_| has_frames = true);
            thread.runs_backward.set(!has_frames);
        }
    });
    if name.ends_with(b"AccumulateGrad") {
        return;
    }
    // The first node to run is the root.
    let root = TALLY.root.load(Relaxed);
    if root > 0
        && TALLY.count.load(Relaxed) == 0
        && let Some(field) = candidates.iter().position(|&number| number == root)
    {
        TALLY.field.store(field, Relaxed);
    }
    // Plain loads and stores: a race between two devices' threads only blurs a count.
    TALLY.count.store(TALLY.count.load(Relaxed).saturating_add(1), Relaxed);
    if let Some(number @ 0..) = candidates.get(TALLY.field.load(Relaxed)).copied() {
        TALLY.newest.store(TALLY.newest.load(Relaxed).max(number), Relaxed);
        TALLY.oldest.store(TALLY.oldest.load(Relaxed).min(number), Relaxed);
    }
}
