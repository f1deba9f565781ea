//! Turns "here and now" into a site's id. The usual case is one walk and one hash lookup.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_trace::{
    Device, Dtype, Fact, FrameId, INTERNED, Journal, ModuleId, Phase, Shape, ShapeId, Site, SiteId,
    is_library,
};

use super::scopes::Thread;
use crate::sys::{
    frames::{self, Location, Module},
    hooks,
};

#[inline]
fn mix(hash: u64, value: u64) -> u64 {
    let wide = u128::from(hash ^ value) * 0x9e37_79b9_7f4a_7c15;
    wide as u64 ^ (wide >> 64) as u64
}

/// Where a thread is. It is worked out before the state's lock is taken.
pub struct Place {
    /// Of the frames and the innermost module.
    stack_hash: u64,
    device: Device,
    stream: u64,
    phase: Phase,
    grad_enabled: bool,
}

impl Place {
    #[inline]
    pub fn here(thread: &Thread, device: Device, stream: u64) -> Self {
        let (mut stack_hash, mut in_module) = (1, false);
        frames::walk(|frame| {
            stack_hash = mix(stack_hash, frame.code_identity() ^ (frame.offset as u64) << 47);
            if !in_module && let Some(module) = frame.module() {
                in_module = true;
                stack_hash =
                    mix(stack_hash, (module.address ^ module.class.rotate_left(32)) as u64);
            }
        });
        Place {
            stack_hash,
            device,
            stream,
            phase: thread.phase(),
            grad_enabled: hooks::grad_enabled(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Op {
    /// The site has not run while operator callbacks were on.
    Unseen,
    /// It has, but outside any operator.
    Outside,
    Known,
}

#[derive(Default)]
pub struct Sites {
    sites: FxHashMap<u64, (SiteId, Op)>,
    shapes: FxHashMap<u64, ShapeId>,
    /// The shapes of workspaces, which no variable holds.
    pub shapeless: FxHashSet<ShapeId>,
    /// By source range: the interpreter moves a call's offset when it specializes the call.
    frames: FxHashMap<Location, FrameId>,
    modules: FxHashMap<(usize, usize), ModuleId>,
    module_count: u32,
    /// Class names by address and class, until a search finds what the program calls them.
    pub unnamed_modules: FxHashMap<(usize, usize), (ModuleId, String)>,
    /// The user's lines whose source Python has not been asked for yet.
    pub unread_lines: FxHashSet<(String, u32)>,
    /// The stack of the last `backward()` call, for autograd's own threads.
    backward: (u64, SiteId),
    backward_frames: FxHashMap<SiteId, Vec<FrameId>>,
    pub watching_ops: bool,
    /// Allocations since one came from a site whose operator was unknown.
    pub since_unseen_op: u64,
}

/// Caches start again when full, which bounds the recorder's memory.
fn bounded<K, V>(map: &mut FxHashMap<K, V>, limit: usize) -> &mut FxHashMap<K, V> {
    if map.len() >= limit {
        map.clear();
    }
    map
}

impl Sites {
    #[inline]
    pub fn site(&mut self, journal: &mut Journal, thread: &Thread, place: &Place) -> SiteId {
        let flags = (place.device.index() as u64) << 8
            | (place.phase as u64) << 1
            | u64::from(place.grad_enabled);
        let mut key = mix(mix(place.stack_hash, flags), place.stream);
        if place.phase == Phase::Backward {
            let caller = if thread.runs_backward.get() { self.backward.0 } else { 0 };
            key = mix(mix(key, thread.node_hash.get()), caller);
        }
        self.since_unseen_op += 1;
        match self.sites.get(&key) {
            Some(&(site, Op::Known)) => site,
            Some(&(site, Op::Outside)) if thread.op_scope.get() == 0 => site,
            known => self.learn(journal, thread, place, key, known.map(|known| known.0)),
        }
    }

    #[cold]
    fn learn(
        &mut self,
        journal: &mut Journal,
        thread: &Thread,
        place: &Place,
        key: u64,
        known: Option<SiteId>,
    ) -> SiteId {
        let site = known.unwrap_or_else(|| self.new_site(journal, thread, place));
        let op = if place.phase == Phase::Backward {
            Op::Known
        } else if thread.op_scope.get() != 0 {
            let op = journal.text(&thread.op.get().text());
            journal.fact(Fact::SiteOp { site, op });
            Op::Known
        } else if self.watching_ops {
            Op::Outside
        } else {
            Op::Unseen
        };
        self.since_unseen_op = 0;
        bounded(&mut self.sites, INTERNED).insert(key, (site, op));
        site
    }

    fn new_site(&mut self, journal: &mut Journal, thread: &Thread, place: &Place) -> SiteId {
        let (mut stack, module) = self.own_frames(journal);
        if thread.runs_backward.get()
            && let Some(caller) = self.backward_frames.get(&self.backward.1)
        {
            stack.splice(0..0, caller.iter().copied());
        }
        let &Place { device, stream, phase, grad_enabled, .. } = place;
        let node = if phase == Phase::Backward { thread.node.get().text() } else { String::new() };
        let (stack, op) = (journal.stack(&stack), journal.text(&node));
        journal.site(Site { stack, device, stream, phase, grad_enabled, module, op })
    }

    /// The calling thread's frames, outermost first, and its innermost module.
    fn own_frames(&mut self, journal: &mut Journal) -> (Vec<FrameId>, ModuleId) {
        let (mut stack, mut module) = (Vec::new(), None);
        frames::walk(|frame| {
            module = module.or_else(|| Some(self.module(journal, frame.module()?)));
            stack.extend(
                frame.location().map(|location| self.frame(journal, location, frame.offset)),
            );
        });
        stack.reverse();
        (stack, module.unwrap_or_default())
    }

    fn frame(&mut self, journal: &mut Journal, location: Location, offset: i32) -> FrameId {
        *bounded(&mut self.frames, INTERNED / 4).entry(location).or_insert_with_key(|at| {
            if !is_library(&at.file) && self.unread_lines.len() < INTERNED / 4 {
                self.unread_lines.insert((at.file.clone(), at.line));
            }
            journal.frame(&at.file, &at.function, at.line, offset.max(0) as u32)
        })
    }

    fn module(&mut self, journal: &mut Journal, module: Module) -> ModuleId {
        let key = (module.address, module.class);
        *bounded(&mut self.modules, INTERNED).entry(key).or_insert_with(|| {
            self.module_count += 1;
            let (id, class) = (ModuleId(self.module_count), module.class_name());
            bounded(&mut self.unnamed_modules, INTERNED).insert(key, (id, class.clone()));
            journal.fact(Fact::Module { id, class, name: String::new() });
            id
        })
    }

    pub fn module_count(&self) -> u32 {
        self.module_count
    }

    /// Makes `site` the caller of what autograd's threads do next. Returns whether it is new.
    pub fn enter_backward(&mut self, journal: &mut Journal, place: &Place, site: SiteId) -> bool {
        self.backward = (place.stack_hash, site);
        let is_new = !self.backward_frames.contains_key(&site);
        if is_new {
            let (frames, _) = self.own_frames(journal);
            bounded(&mut self.backward_frames, INTERNED / 100).insert(site, frames);
        }
        is_new
    }

    #[inline]
    pub fn shape(
        &mut self,
        journal: &mut Journal,
        requested: u64,
        layout: Option<(&[u64], Dtype)>,
    ) -> ShapeId {
        let key = layout.map_or(mix(1, requested), |(dims, dtype)| {
            dims.iter()
                .fold(mix(mix(2, requested << 8), dtype.0.into()), |hash, &dim| mix(hash, dim))
        });
        match bounded(&mut self.shapes, INTERNED).entry(key) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let (dims, dtype) = layout.map(|(dims, dtype)| (dims.to_vec(), dtype)).unzip();
                let shape =
                    journal.shape(Shape { requested, dims, dtype: dtype.unwrap_or_default() });
                if layout.is_none() && self.shapeless.len() < INTERNED {
                    self.shapeless.insert(shape);
                }
                *new.insert(shape)
            }
        }
    }
}
