//! Takes what the hooks report.

use whyoom_semantics::{Access, Scope, is_leaf_node};
use whyoom_trace::{Awaiting, Device, Note, Phase, Segment};

use super::{
    events,
    nodes::TALLY,
    operands::Operands,
    state::{is_listening, on_event},
    step_limit::StepAction,
    thread::THREAD,
};
use crate::sys::{
    frames,
    observer::{Argument, Layout, Observer, Request},
};

pub struct Listener;

impl Observer for Listener {
    #[inline]
    fn alloc(address: u64, request: Request, layout: Layout) {
        events::alloc(address, request, layout);
    }

    #[inline]
    fn free(device: Device, address: u64) {
        events::free(device, address);
    }

    fn awaits(ordinal: u8, address: u64, size: u64, is_done: bool) {
        on_event(|state| state.journal.note(Awaiting::note(ordinal, address, size, is_done)));
    }

    fn reserve(segment: Segment) {
        on_event(|state| state.journal.note(Note::Reserve(segment)));
    }

    fn release(segment: Segment) {
        events::note_here(segment.device, |site| Note::Release { segment, site });
    }

    fn out_of_memory(device: Device, requested: u64, device_free: Option<u64>, layout: Layout) {
        events::out_of_memory(device, requested, device_free, layout);
    }

    fn node_starts(name: &[u8], candidates: [i64; 2]) {
        if !is_listening() {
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
            events::note_action(StepAction::Optimize, |site| Note::OptimizerStart { site });
        } else {
            events::note_action(StepAction::Fetch, |site| Note::Fetch { site });
            on_event(|state| state.schedule.batch_is_loading());
        }
    }

    fn scope_ends(scope: usize) {
        if THREAD.with(|thread| thread.leave(scope)) == Some(Phase::Optimizer) {
            on_event(|state| state.journal.note(Note::OptimizerEnd));
        }
    }

    /// An operator's arguments and results are in use until the outermost one around it returns.
    #[inline]
    fn op_starts(scope: usize, name: &[u8], arguments: impl Iterator<Item = Argument>) {
        THREAD.with(|thread| {
            if thread.is_ours.get() || thread.is_rehearsals.get() {
                return;
            }
            let (access, is_outermost) = (Access::of(name), thread.operator.get() == 0);
            let reads = !matches!(access, Access::Blind | Access::Expands);
            if is_outermost && reads && access != Access::Encloses {
                thread.operator.set(scope);
                thread.exports.set(access == Access::Exports);
            }
            thread.exports.set(thread.exports.get() || access == Access::Wraps);
            on_event(|state| {
                state.reads.count_operator();
                if access == Access::Blind {
                    return;
                }
                let mut operands = Some(thread.operands.get())
                    .filter(|it| it.are_expanded)
                    .unwrap_or(Operands::NONE);
                for (index, argument) in arguments.enumerate() {
                    let Argument { storage, elements, .. } = argument;
                    match thread.operator.get() {
                        _ if !reads => {}
                        0 => state.journal.read(storage.device, storage.address),
                        operator => state.reads.use_until(operator, storage),
                    }
                    if is_outermost {
                        let is_source = access == Access::Gathers && index == 0;
                        if is_source {
                            thread.gathers_from.set(Some(storage));
                        }
                        let spanned = if reads && !is_source { elements } else { 0 };
                        let shape = state.journal.span(
                            storage.device,
                            storage.address,
                            spanned,
                            thread.phase(),
                        );
                        operands.add(argument, shape);
                    }
                }
                if is_outermost {
                    operands.are_expanded = access == Access::Expands;
                    thread.operands.set(operands);
                }
            });
        });
    }

    #[inline]
    fn op_ends(scope: usize) {
        THREAD.with(|thread| {
            if thread.operator.get() == scope {
                thread.operator.set(0);
                thread.gathers_from.set(None);
                let exports = thread.exports.take();
                on_event(|state| state.reads.operator_ends(scope, exports, &mut state.journal));
            }
        });
    }
}
