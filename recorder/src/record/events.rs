//! What the hooks report, turned into the journal's events.

use std::collections::VecDeque;

use whyoom_trace::{BackwardOptions, Device, Dtype, NewBlock, Note, Occasion, Segment, SiteId};

use super::{
    State, is_recording,
    scopes::{TALLY, THREAD, Thread},
    sites::Place,
    with_state,
};
use crate::sys::hooks;

#[derive(Clone, Copy)]
pub struct Request {
    pub device: Device,
    pub stream: u64,
    pub requested: u64,
    pub size: u64,
}

/// Recent history in terms of autograd's sequence numbers, which is all that a node knows.
#[derive(Default)]
pub struct Nodes {
    /// The first allocation after each run of new nodes, with the count of nodes by then.
    sites: VecDeque<(u64, SiteId)>,
    backwards: VecDeque<u64>,
}

impl Nodes {
    const SITES: usize = 1 << 16;
    const BACKWARDS: usize = 1 << 10;

    /// The forward site that made a node.
    pub fn site_of(&self, number: u64) -> SiteId {
        match self.sites.partition_point(|&(made, _)| made <= number) {
            0 if self.sites.len() == Self::SITES => SiteId::NONE,
            at => self.sites.get(at).map_or(SiteId::NONE, |&(_, site)| site),
        }
    }

    pub fn backwards_since(&self, number: u64) -> u32 {
        self.backwards.iter().filter(|&&made| made > number).count() as u32
    }
}

#[inline]
fn push_bounded<T>(queue: &mut VecDeque<T>, limit: usize, item: T) {
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(item);
}

#[derive(Default)]
pub enum Collection {
    #[default]
    Idle,
    /// Running, and noted only once it frees a block.
    Running(u8),
    Freeing,
}

/// Runs `work` with the site that the calling thread is at.
#[inline]
fn at_site<T>(
    thread: &Thread,
    device: Device,
    stream: u64,
    work: impl FnOnce(&mut State, SiteId, &Place) -> T,
) -> Option<T> {
    if !is_recording() {
        return None;
    }
    let place = Place::here(thread, device, stream);
    with_state(|state| {
        let site = state.sites.site(&mut state.journal, thread, &place);
        work(state, site, &place)
    })
}

/// The thread's count of nodes, and how many of them are new since its last event.
#[inline]
fn count_nodes(thread: &Thread) -> (u64, u32) {
    let made = hooks::nodes_made();
    (made, made.saturating_sub(thread.nodes_seen.replace(Some(made)).unwrap_or(made)) as u32)
}

#[inline]
pub fn alloc(address: u64, request: Request, layout: Option<(&[u64], Dtype)>) {
    let Request { device, stream, requested, size } = request;
    THREAD.with(|thread| {
        at_site(thread, device, stream, |state, site, _| {
            let (made, nodes) = count_nodes(thread);
            if nodes > 0 && !thread.runs_backward.get() {
                push_bounded(&mut state.nodes.sites, Nodes::SITES, (made, site));
            }
            let shape = state.sites.shape(&mut state.journal, requested, layout);
            state.journal.alloc(device, address, NewBlock { site, shape, size, nodes });
            state.schedule.allocated(
                device,
                state.journal.allocated(device),
                state.sites.module_count(),
            );
        })
    });
}

#[inline]
pub fn free(device: Device, address: u64) {
    with_state(|state| {
        if let Collection::Running(generation) = state.collection {
            state.collection = Collection::Freeing;
            state.journal.note(Note::CollectionStart { generation });
        }
        state.journal.free(device, address);
    });
}

pub fn reserve(segment: Segment) {
    with_state(|state| state.journal.note(Note::Reserve(segment)));
}

pub fn release(segment: Segment) {
    THREAD.with(|thread| {
        at_site(thread, segment.device, 0, |state, site, _| {
            state.journal.note(Note::Release { segment, site })
        })
    });
}

pub fn out_of_memory(device: Device, requested: u64, device_free: Option<u64>) {
    THREAD.with(|thread| {
        at_site(thread, device, 0, |state, site, _| {
            state.journal.note(Note::OutOfMemory { site, requested, device_free });
            // On CUDA, torch calls an observer while the frames still live. The CPU has none.
            if device == Device::Cpu {
                state.schedule.request(Occasion::OutOfMemory);
            }
        })
    });
}

pub fn optimizer_starts(thread: &Thread) {
    at_site(thread, Device::Cpu, 0, |state, site, _| {
        state.journal.note(Note::OptimizerStart { site })
    });
}

/// Returns whether the collection's garbage is worth a look first.
pub fn collection_starts(generation: u8) -> bool {
    let start = |state: &mut State| {
        state.collection = Collection::Running(generation);
        state.schedule.wants_garbage()
    };
    with_state(start).unwrap_or(false)
}

pub fn collection_ends() {
    with_state(|state| {
        if let Collection::Freeing = std::mem::take(&mut state.collection) {
            state.journal.note(Note::CollectionEnd);
            state.schedule.collection_freed();
        }
    });
}

/// A call of the autograd engine. Dropping it ends the call.
pub struct Backward {
    nodes_made: u64,
    pub sampled: bool,
}

impl Backward {
    /// `None` for a call made from inside another, as checkpointing does.
    pub fn start(options: BackwardOptions, root: Option<i64>) -> Option<Self> {
        THREAD.with(|thread| {
            if thread.calls_backward.get() || thread.runs_backward.get() {
                return None;
            }
            let backward = at_site(thread, Device::Cpu, 0, |state, site, place| {
                let (nodes_made, nodes) = count_nodes(thread);
                push_bounded(&mut state.nodes.backwards, Nodes::BACKWARDS, nodes_made);
                state.journal.note(Note::BackwardStart { site, nodes, options });
                let new_site = state.sites.enter_backward(&mut state.journal, place, site);
                Backward { nodes_made, sampled: state.schedule.wants_graph(new_site) }
            })?;
            TALLY.reset(root);
            thread.set_node(b"");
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
        let ages = numbers.map(|(newest, oldest)| (age(newest), age(oldest)));
        with_state(|state| state.journal.note(Note::BackwardEnd { nodes_run, ages }));
    }
}
