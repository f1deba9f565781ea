//! Finds the site of an event: its stack, device, phase, module and operator. For a known site,
//! that takes one walk of the Python frames and one hash lookup.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_semantics::{in_package, is_library};
use whyoom_trace::{
    Device, Dtype, Fact, FrameId, INTERNED, Journal, ModuleId, Name, Phase, Shape, ShapeId, Site,
    SiteId,
};

use super::thread::Thread;
use crate::sys::{
    frames::{self, Location, Module},
    hooks,
};

#[inline]
pub fn mix(hash: u64, value: u64) -> u64 {
    let wide = u128::from(hash ^ value) * 0x9e37_79b9_7f4a_7c15;
    wide as u64 ^ (wide >> 64) as u64
}

/// Where a thread is. It is worked out before the state's lock is taken.
pub struct Place {
    /// A hash of the frames and of the innermost module.
    stack_hash: u64,
    device: Device,
    stream: u64,
    phase: Phase,
    grad_enabled: bool,
    /// The outermost module call, unless a DataLoader or backward makes it.
    pub call: Option<u64>,
}

impl Place {
    #[inline]
    pub fn here(thread: &Thread, device: Device, stream: u64) -> Self {
        let (mut stack_hash, mut in_module, mut call) = (1, false, None);
        frames::walk(|frame| {
            stack_hash = mix(stack_hash, frame.code_identity() ^ (frame.offset as u64) << 47);
            call = frame.call_identity().or(call);
            if !in_module && let Some(module) = frame.module() {
                in_module = true;
                stack_hash =
                    mix(stack_hash, (module.address ^ module.class.rotate_left(32)) as u64);
            }
        });
        let phase = thread.phase();
        Place {
            call: call.filter(|_| matches!(phase, Phase::Forward | Phase::Optimizer)),
            stack_hash,
            device,
            stream,
            phase,
            grad_enabled: hooks::grad_enabled(),
        }
    }

    #[inline]
    pub fn is_in_backward(&self) -> bool {
        self.phase == Phase::Backward
    }

    /// A hash of all but the running node, with `stack_hash` for its own.
    #[inline]
    fn hash_with(&self, stack_hash: u64) -> u64 {
        let flags = (self.device.index() as u64) << 8
            | (self.phase as u64) << 1
            | u64::from(self.grad_enabled);
        mix(mix(stack_hash, flags), self.stream)
    }

    /// A hash of a request for so many bytes here.
    #[inline]
    pub fn request_key(&self, requested: u64) -> u64 {
        mix(self.hash_with(self.stack_hash), requested)
    }
}

#[derive(Default)]
pub struct Sites {
    sites: FxHashMap<u64, SiteId>,
    shapes: FxHashMap<u64, ShapeId>,
    /// The shapes of workspaces, which no variable holds.
    pub shapeless: FxHashSet<ShapeId>,
    /// By source range: the interpreter moves a call's offset when it specializes the call.
    frames: FxHashMap<Location, FrameId>,
    /// By code and offset, which is quicker. `None` for a frame with no line.
    calls: FxHashMap<(u64, i32), Option<Call>>,
    modules: FxHashMap<(usize, usize), ModuleId>,
    module_count: u32,
    /// What the trace last said of each of those modules.
    pub module_names: FxHashMap<(usize, usize), whyoom_trace::Module>,
    /// The user's lines whose source Python has not been asked for yet.
    pub unread_lines: FxHashSet<(String, u32)>,
    /// The installed packages that have a frame in some stack, and whether Python has been told.
    pub packages: FxHashMap<String, bool>,
    /// The stack of the last `backward()` call, for autograd's own threads.
    backward: (u64, SiteId),
    backward_frames: FxHashMap<SiteId, Vec<FrameId>>,
    is_new: bool,
}

#[derive(Clone, Copy)]
struct Call {
    frame: FrameId,
    /// Tells the user's functions apart.
    users_code: Option<u64>,
}

/// Keeps only the outermost and the innermost call of each of the user's functions, or else every
/// path through a tree would be a stack of its own. `main f g f g f h` becomes `main f g f h`.
fn without_recursion(calls: impl Iterator<Item = Call>) -> Vec<FrameId> {
    let mut kept: Vec<Call> = Vec::new();
    for call in calls {
        let is_same =
            |&at: &usize| call.users_code.is_some() && kept[at].users_code == call.users_code;
        let second = (0..kept.len()).filter(is_same).nth(1);
        kept.truncate(second.unwrap_or(kept.len()));
        kept.push(call);
    }
    kept.into_iter().map(|call| call.frame).collect()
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
        let key = self.key(thread, place, place.stack_hash);
        if let Some(&site) = self.sites.get(&key) {
            return site;
        }
        let site = self.new_site(journal, thread, place);
        bounded(&mut self.sites, INTERNED).insert(key, site);
        site
    }

    #[inline]
    fn key(&self, thread: &Thread, place: &Place, stack_hash: u64) -> u64 {
        let key = place.hash_with(stack_hash);
        if place.phase != Phase::Backward {
            return key;
        }
        let caller = if thread.runs_backward.get() { self.backward.0 } else { 0 };
        mix(mix(key, thread.node_hash.get()), caller)
    }

    /// Whether a site has appeared since the last call.
    #[inline]
    pub fn take_is_new(&mut self) -> bool {
        std::mem::take(&mut self.is_new)
    }

    #[cold]
    fn new_site(&mut self, journal: &mut Journal, thread: &Thread, place: &Place) -> SiteId {
        let (mut stack, module) = self.own_frames(journal);
        // In a recursive model, most new paths are a known site once they are shortened.
        let shortened =
            stack.iter().fold(mix(2, module.0.into()), |hash, frame| mix(hash, frame.0.into()));
        let key = self.key(thread, place, shortened);
        if let Some(&site) = self.sites.get(&key) {
            return site;
        }
        if thread.runs_backward.get()
            && let Some(caller) = self.backward_frames.get(&self.backward.1)
        {
            stack.splice(0..0, caller.iter().copied());
        }
        let &Place { device, stream, phase, grad_enabled, .. } = place;
        let op = match phase {
            Phase::Backward => journal.text(&thread.node.get().text()),
            _ => journal.text(&hooks::running_operator().unwrap_or_default()),
        };
        let (stack, known) = (journal.stack(&stack), journal.site_count());
        let site = journal.site(Site { stack, device, stream, phase, grad_enabled, module, op });
        self.is_new |= site.0 > known;
        bounded(&mut self.sites, INTERNED).insert(key, site);
        site
    }

    /// The calling thread's frames, outermost first, and its innermost module.
    fn own_frames(&mut self, journal: &mut Journal) -> (Vec<FrameId>, ModuleId) {
        let (mut stack, mut module) = (Vec::new(), None);
        frames::walk(|frame| {
            module = module.or_else(|| Some(self.module(journal, frame.module()?)));
            stack.extend(self.call(journal, &frame));
        });
        (without_recursion(stack.into_iter().rev()), module.unwrap_or_default())
    }

    fn call(&mut self, journal: &mut Journal, frame: &frames::Frame) -> Option<Call> {
        let key = (frame.code_identity(), frame.offset);
        *bounded(&mut self.calls, INTERNED).entry(key).or_insert_with(|| {
            let location = frame.location()?;
            let users_code = (!is_library(&location.file)).then_some(key.0);
            let id =
                bounded(&mut self.frames, INTERNED / 4).entry(location).or_insert_with_key(|at| {
                    if users_code.is_some() && self.unread_lines.len() < INTERNED / 4 {
                        self.unread_lines.insert((at.file.clone(), at.line));
                    }
                    let inside = in_package(&at.file.replace('\\', "/")).map(String::from);
                    if let Some(package) =
                        inside.as_deref().and_then(|it| it.split(['/', '.']).next())
                    {
                        bounded(&mut self.packages, INTERNED / 100)
                            .entry(package.into())
                            .or_default();
                    }
                    journal.frame(&at.file, &at.function, at.line, frame.offset.max(0) as u32)
                });
            Some(Call { frame: *id, users_code })
        })
    }

    fn module(&mut self, journal: &mut Journal, module: Module) -> ModuleId {
        let key = (module.address, module.class);
        *bounded(&mut self.modules, INTERNED).entry(key).or_insert_with(|| {
            self.module_count += 1;
            let (id, class) = (ModuleId(self.module_count), module.class_name());
            let module = whyoom_trace::Module { id, class: Name(class), name: Name::default() };
            bounded(&mut self.module_names, INTERNED).insert(key, module.clone());
            journal.fact(Fact::Module(module));
            id
        })
    }

    /// `None` for a module that has allocated nothing.
    pub fn module_id(&self, address_and_class: (usize, usize)) -> Option<ModuleId> {
        self.modules.get(&address_and_class).copied()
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
        // An entry here is far smaller than a shape that is forgotten and then written again.
        match bounded(&mut self.shapes, 4 * INTERNED).entry(key) {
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
