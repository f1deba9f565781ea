//! What the hooks report, turned into the journal's events.

use whyoom_semantics::Operator;
use whyoom_trace::{
    BackwardOptions, Device, Dtype, Fact, FailedRequest, NewBlock, Note, Occasion, Phase, Remark,
    Route, ShapeId, SiteId,
};

use super::{
    nodes::TALLY,
    operands::Output,
    sites::Place,
    state::{Collection, State, is_listening, on_event, stop_listening},
    step_limit::StepAction,
    thread::{THREAD, Thread},
};
use crate::sys::{
    hooks,
    observer::{Layout, Request, Storage},
};

/// Runs `work` with the site that the calling thread is at. `request` is the bytes that it asks for
/// there, if it asks for any.
#[inline]
fn at_site<T>(
    thread: &Thread,
    device: Device,
    stream: u64,
    request: Option<u64>,
    work: impl FnOnce(&mut State, SiteId, &Place) -> T,
) -> Option<T> {
    if !is_listening() {
        return None;
    }
    let place = Place::here(thread, device, stream);
    on_event(|state| {
        let site = match place.is_in_backward() {
            true => site_in_backward(state, thread, &place, request),
            false => state.sites.site(&mut state.journal, thread, &place),
        };
        work(state, site, &place)
    })
}

/// Such a site is named after its node, which is not watched in a call that only repeats.
#[inline]
fn site_in_backward(
    state: &mut State,
    thread: &Thread,
    place: &Place,
    request: Option<u64>,
) -> SiteId {
    let key = request.map(|requested| place.request_key(requested));
    if state.repeats.are_nodes_unwatched() {
        thread.forget_node();
        if let Some(site) = key.and_then(|key| state.repeats.expected_site(key)) {
            return site;
        }
    }
    let site = state.sites.site(&mut state.journal, thread, place);
    key.into_iter().for_each(|key| state.repeats.saw(key, site));
    site
}

/// The thread's count of nodes, and how many of them are new since its last event.
#[inline]
fn count_nodes(thread: &Thread) -> (u64, u32) {
    let made = hooks::nodes_made();
    (made, made.saturating_sub(thread.nodes_seen.replace(Some(made)).unwrap_or(made)) as u32)
}

#[inline]
pub fn alloc(address: u64, request: Request, layout: Layout) {
    let Request { device, stream, requested, size } = request;
    THREAD.with(|thread| {
        if thread.is_rehearsals.get() && device.is_host() {
            return None;
        }
        at_site(thread, device, stream, Some(requested), |state, site, place| {
            let is_new_site = state.sites.take_is_new();
            if place.call.is_some() && thread.call.replace(place.call) != place.call {
                if is_one_too_many(
                    state,
                    StepAction::Call { grad_enabled: hooks::grad_enabled() },
                    site,
                ) {
                    return;
                }
                model_is_called(state, is_new_site);
            }
            let (made, nodes) = count_nodes(thread);
            if thread.runs_backward.get() {
                state.nodes.autograd_has_made(made);
            } else if nodes > 0 {
                if !place.is_in_backward() {
                    state.repeats.nodes_are_made(site, nodes, requested);
                }
                thread.leads.set(thread.leads.get() || state.nodes.is_empty());
                match thread.leads.get() {
                    true => state.nodes.made_at(made, site),
                    false => state.nodes.helper_made_at(made, site),
                }
            }
            let shape = state.sites.shape(&mut state.journal, requested, layout);
            if !device.is_host() && state.routes.of(device) != Route::UsualAllocator {
                state.journal.reserve_at_least(device, state.journal.allocated(device) + size);
            }
            let block = state.journal.alloc(device, address, NewBlock { site, shape, size, nodes });
            if is_new_site {
                state.reads.dataflow.new_site_appears();
            }
            if let Some(call) = state.reads.dataflow.running(thread.noted_operator.get()) {
                call.made.push(block);
            }
            if let Some(settling) = state.step_limit.settling.as_mut().filter(|_| !device.is_host())
            {
                settling.allocated(requested, state.journal.allocated(device));
            }
            if thread.operator.get() != 0 {
                state.reads.use_until(thread.operator.get(), Storage { device, address });
                note_output(state, thread, site, shape, layout);
            }
            if state.schedule.allocated(device, state.journal.allocated(device)) || is_new_site {
                state.reads.want_window();
                state.schedule.note_change();
            }
            state.reads.allocated(&mut state.journal);
        })
    });
}

/// Records what the size of an operator's output shows: how much of its source a gather reads, and
/// whether the operator broadcasts its operands.
#[inline]
fn note_output(state: &mut State, thread: &Thread, site: SiteId, shape: ShapeId, layout: Layout) {
    let Some((dims, _)) = layout else { return };
    let elements = dims.iter().fold(1u64, |all, &dim| all.saturating_mul(dim));
    if let Some(Storage { device, address }) = thread.gathers_from.get() {
        state.journal.span(device, address, elements, thread.phase());
    }
    let output = Output { site, shape, elements };
    state.broadcasts.note(&mut state.journal, thread.operands.get(), output);
}

fn model_is_called(state: &mut State, is_new_site: bool) {
    if !state.schedule.has_seen_model() {
        state.journal.restart_coverage();
    }
    state.journal.note(Note::ModelCall);
    state.schedule.model_is_called(is_new_site);
    state.reads.dataflow.pass_begins(&mut state.journal);
    if !state.schedule.has_seen_backward() {
        count_step(state);
    }
}

fn count_step(state: &mut State) {
    state.schedule.count_alive(state.journal.live_blocks(), state.journal.live_bytes());
    state.reads.count_step(state.schedule.changes());
}

#[inline]
pub fn note_free(state: &mut State, device: Device, address: u64) {
    if let Collection::Running(generation) = state.collection {
        state.collection = Collection::Freeing;
        state.journal.note(Note::CollectionStart { generation });
    }
    // A node reads what it saved and then frees it, whatever kernel it runs.
    let is_in_use =
        |thread: &Thread| thread.operator.get() != 0 || thread.phase() == Phase::Backward;
    if state.reads.is_watching && THREAD.with(is_in_use) {
        state.journal.read(device, address);
        state.journal.span(device, address, u64::MAX, Phase::Backward);
    }
    state.journal.free(device, address);
}

/// A device has reserved this much in all.
pub fn note_reserved(device: Device, bytes: u64) {
    let change = on_event(|state| state.journal.segments().change_to(device, bytes));
    match change.flatten() {
        Some(Note::Release { segment, .. }) => {
            note_here(device, |site| Note::Release { segment, site })
        }
        Some(note) => _ = on_event(|state| state.journal.note(note)),
        None => {}
    }
}

/// Notes something that happens at the calling thread's site.
pub fn note_here(device: Device, note: impl FnOnce(SiteId) -> Note) {
    THREAD.with(|thread| {
        at_site(thread, device, 0, None, |state, site, _| state.journal.note(note(site)))
    });
}

/// Notes the start of a fetch or an optimizer step.
pub fn note_action(action: StepAction, note: impl FnOnce(SiteId) -> Note) {
    THREAD.with(|thread| {
        at_site(thread, Device::Cpu, 0, None, |state, site, _| {
            if !is_one_too_many(state, action, site) {
                state.journal.note(note(site));
            }
        })
    });
}

/// Whether this action belongs to a step beyond `--steps`. If so, the trace ends before it, and the
/// program at its next safe point.
pub fn is_one_too_many(state: &mut State, action: StepAction, site: SiteId) -> bool {
    let is_passed = state.step_limit.is_passed_by(action, site);
    if is_passed {
        let verdict = state.step_limit.verdict();
        verdict.into_iter().for_each(|kind| {
            state.journal.fact(Fact::Remark(Remark { kind, ..Remark::default() }))
        });
        stop_listening();
        state.schedule.request(Occasion::End);
    }
    is_passed
}

pub fn out_of_memory(device: Device, requested: u64, device_free: Option<u64>, layout: Layout) {
    THREAD.with(|thread| {
        let convolves =
            hooks::running_operator().is_some_and(|name| Operator::named(&name).convolves);
        thread
            .lacks_workspace
            .set(convolves && layout.is_none_or(|(_, dtype)| dtype == Dtype::UINT8));
        at_site(thread, device, 0, Some(requested), |state, site, _| {
            state.journal.note(Note::OutOfMemory { site, requested, device_free });
            if layout.is_none() || requested > whyoom_trace::limits::SIZE {
                return;
            }
            let shape = state.sites.shape(&mut state.journal, requested, layout);
            let position = state.journal.position();
            state.journal.fact(Fact::FailedRequest(FailedRequest { position, shape }));
            if thread.operator.get() != 0 {
                note_output(state, thread, site, shape, layout);
            }
        })
    });
    // For CUDA, torch calls an observer while the program's frames are intact, and the search runs
    // there. The CPU has no observer, so the search is requested here.
    if device == Device::Cpu {
        on_event(|state| state.schedule.request(Occasion::OutOfMemory));
    }
}

/// Returns whether to search the garbage before the collector frees it.
pub fn collection_starts(generation: u8) -> bool {
    let start = |state: &mut State| {
        state.collection = Collection::Running(generation);
        state.schedule.wants_garbage()
    };
    on_event(start).unwrap_or(false)
}

pub fn collection_ends() {
    on_event(|state| {
        if let Collection::Freeing = std::mem::take(&mut state.collection) {
            state.journal.note(Note::CollectionEnd);
            state.schedule.collection_freed();
        }
    });
}

/// A call of the autograd engine. Dropping it ends the call.
pub struct Backward {
    nodes_made: u64,
    /// Other threads have made some of the nodes, so that their numbers do not tell their ages.
    has_helpers_nodes: bool,
    pub sampled: bool,
}

impl Backward {
    /// `None` for a call made from inside another, as checkpointing does.
    pub fn start(options: BackwardOptions, root: Option<i64>) -> Option<Self> {
        THREAD.with(|thread| {
            if thread.calls_backward.get() || thread.runs_backward.get() {
                return None;
            }
            let backward = at_site(thread, Device::Cpu, 0, None, |state, site, place| {
                if is_one_too_many(state, StepAction::Backward, site) {
                    return None;
                }
                let (nodes_made, nodes) = count_nodes(thread);
                thread.leads.set(true);
                let has_helpers_nodes = state.nodes.backward_starts(nodes_made);
                count_step(state);
                state.reads.dataflow.pass_begins(&mut state.journal);
                state.journal.note(Note::BackwardStart { site, nodes, options });
                let new_site = state.sites.enter_backward(&mut state.journal, place, site);
                let sampled = state.schedule.wants_graph(new_site);
                let is_wanted = sampled || has_helpers_nodes || state.reads.is_watching;
                state.repeats.call_starts(site, nodes, is_wanted);
                Some(Backward { nodes_made, has_helpers_nodes, sampled })
            })??;
            TALLY.reset(root);
            thread.forget_node();
            thread.calls_backward.set(true);
            Some(backward)
        })
    }
}

impl Drop for Backward {
    fn drop(&mut self) {
        THREAD.with(|thread| thread.calls_backward.set(false));
        let (nodes_run, numbers) = TALLY.read();
        let age = |number: u64| self.nodes_made.saturating_sub(number + 1);
        let ages = numbers
            .filter(|_| !self.has_helpers_nodes)
            .map(|(newest, oldest)| (age(newest), age(oldest)));
        on_event(|state| {
            let (nodes_run, ages) = state.repeats.call_ends((nodes_run, ages));
            state.journal.note(Note::BackwardEnd { nodes_run, ages })
        });
    }
}
