//! Takes what the hooks report.

use whyoom_semantics::{Access, Scope, is_leaf_node};
use whyoom_trace::{Device, Dtype, Note, Phase, Segment};

use super::{
    events,
    nodes::TALLY,
    state::{is_recording, with_state},
    thread::THREAD,
};
use crate::sys::{
    frames,
    observer::{Observer, Request, Storage},
};

pub struct Listener;

impl Observer for Listener {
    #[inline]
    fn alloc(address: u64, request: Request, layout: Option<(&[u64], Dtype)>) {
        events::alloc(address, request, layout);
    }

    #[inline]
    fn free(device: Device, address: u64) {
        events::free(device, address);
    }

    fn reserve(segment: Segment) {
        with_state(|state| state.journal.note(Note::Reserve(segment)));
    }

    fn release(segment: Segment) {
        events::note_here(segment.device, |site| Note::Release { segment, site });
    }

    fn out_of_memory(device: Device, requested: u64, device_free: Option<u64>) {
        events::out_of_memory(device, requested, device_free);
    }

    fn node_starts(name: &[u8], candidates: [i64; 2]) {
        if !is_recording() {
            return;
        }
        THREAD.with(|thread| {
            thread.set_node(name);
            // A thread of Python's may reach the engine some other way, and must not be taken for its.
            if !thread.calls_backward.get() && !thread.runs_backward.get() {
                let mut has_frames = false;
                frames::walk(|_| has_frames = true);
                thread.runs_backward.set(!has_frames);
            }
        });
        if !is_leaf_node(name) {
            TALLY.count(candidates);
        }
    }

    fn scope_starts(scope: usize, name: &[u8]) {
        let phase = match str::from_utf8(name).ok().and_then(Scope::named) {
            Some(Scope::OptimizerStep(_)) => Phase::Optimizer,
            Some(Scope::Fetch) => Phase::DataLoader,
            _ => return,
        };
        if !THREAD.with(|thread| thread.enter(scope, phase)) {
            return;
        }
        if phase == Phase::Optimizer {
            events::note_here(Device::Cpu, |site| Note::OptimizerStart { site });
        } else {
            events::note_here(Device::Cpu, |site| Note::Fetch { site });
            with_state(|state| state.schedule.batch_is_loading());
        }
    }

    fn scope_ends(scope: usize) {
        if THREAD.with(|thread| thread.leave(scope)) == Some(Phase::Optimizer) {
            with_state(|state| state.journal.note(Note::OptimizerEnd));
        }
    }

    /// An operator's arguments and results are in use until the outermost one around it returns.
    #[inline]
    fn op_starts(scope: usize, name: &[u8], arguments: impl Iterator<Item = Storage>) {
        THREAD.with(|thread| {
            let (access, outer) = (Access::of(name), thread.operator.get());
            if outer == 0 && !matches!(access, Access::Blind | Access::Encloses) {
                thread.operator.set(scope);
                thread.exports.set(access == Access::Exports);
            }
            thread.exports.set(thread.exports.get() || access == Access::Wraps);
            with_state(|state| {
                state.reads.count_operator();
                match (access, thread.operator.get()) {
                    (Access::Blind, _) => {}
                    (_, 0) => arguments.for_each(|at| state.journal.read(at.device, at.address)),
                    (_, operator) => state.reads.use_until(operator, arguments),
                }
            });
        });
    }

    #[inline]
    fn op_ends(scope: usize) {
        THREAD.with(|thread| {
            if thread.operator.get() == scope {
                thread.operator.set(0);
                let exports = thread.exports.take();
                with_state(|state| state.reads.operator_ends(scope, exports, &mut state.journal));
            }
        });
    }
}
