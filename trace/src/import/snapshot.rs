//! PyTorch's memory snapshots, from 1.13 on.
//!
//! A snapshot has the state at its end, and a history that may begin mid-run. Walking the history
//! backwards gives the state at its start; from there it replays like a recording.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_semantics::{Activity, Scope, is_python_file};

use super::{
    building::Import,
    pickle::{Pickle, Value},
};
use crate::{
    Device, Ending, Environment, Error, Fact, FrameId, Gpu, Journal, NewBlock, Note, Omission,
    Origin, Phase, Pool, Result, Segment, Segments, Shape, Site, SiteId, StackId, Trace, limits,
};

/// CUDA's caching allocator rounds every request up to a multiple of this.
const BLOCK_MULTIPLE: u64 = 512;

/// The allocated bytes fall at the first. The second follows at once, unless another stream waits.
const FREES: [&str; 2] = ["free_requested", "free_completed"];

pub fn import(bytes: &[u8]) -> Result<Trace> {
    let pickle = Pickle::parse(bytes)?;
    let settings = pickle.get(pickle.root, "allocator_settings");
    let mut import = Import::new(Environment {
        allocator_settings: pickle.text(settings, "PYTORCH_CUDA_ALLOC_CONF").into(),
        ..Environment::of(Origin::Snapshot)
    });
    let mut reader = SnapshotReader::new(&pickle);
    let mut history = reader.load_start(&mut import.journal)?;
    let last = history.iter().rfind(|one| !matches!(one.action, Action::Free(_)));
    let died = last.is_some_and(|one| matches!(one.action, Action::OutOfMemory { .. }));
    import.journal.forget_history();
    reader.annotate(&mut history, &mut import.journal)?;
    let start = history.first().map_or(0, |first| first.micros);
    for TimedAction { device, action, micros } in history {
        if let Action::OutOfMemory { device_free: Some(free), .. } = action {
            // A snapshot does not give the device's size. The nearest is what PyTorch could have
            // had: its own memory, and what was free.
            let usable = import.journal.segments().reserved(device).saturating_add(free);
            let capacity = usable.min(limits::SIZE);
            import.journal.fact(Fact::Gpu(Gpu { device, capacity, ..Gpu::default() }));
        }
        reader.apply(device, action, &mut import.journal);
        import.advance(micros.saturating_sub(start) / 1000);
    }
    import.finish(if died { Ending::OutOfMemory } else { Ending::Finished })
}

/// Brings a live journal up to date with a snapshot of the same process.
pub fn feed(journal: &mut Journal, bytes: &[u8]) -> Result<()> {
    let pickle = Pickle::parse(bytes)?;
    let mut reader = SnapshotReader::new(&pickle);
    for TimedAction { device, action, .. } in reader.load_start(journal)? {
        reader.apply(device, action, journal);
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Allocation {
    requested: u64,
    size: u64,
    stream: u64,
    frames: Value,
}

/// One device's live blocks, by address, and its segments.
#[derive(Default)]
struct State {
    blocks: BTreeMap<u64, Allocation>,
    segments: Segments,
}

/// One entry of the history. A `u64` is an address, and a [`Value`] is a list of frames.
#[derive(Clone, Copy)]
enum Action {
    Alloc(u64, Allocation),
    Free(u64),
    Reserve(Segment),
    Release(Segment, Value),
    OutOfMemory { requested: u64, device_free: Option<u64>, frames: Value },
    Annotation(Note),
}

struct TimedAction {
    device: Device,
    action: Action,
    micros: u64,
}

struct SnapshotReader<'a> {
    pickle: &'a Pickle<'a>,
    /// Caches, by index in the pickle, so that a frame or a stack that the pickle shares is read
    /// once.
    frames: FxHashMap<u32, (Option<FrameId>, Phase)>,
    stacks: FxHashMap<u32, (StackId, Phase)>,
    /// How many more list items may be read. Without this bound, a small pickle that shares one
    /// list many times could cause endless work.
    budget: usize,
}

impl<'a> SnapshotReader<'a> {
    fn new(pickle: &'a Pickle<'a>) -> Self {
        let (frames, stacks) = Default::default();
        SnapshotReader { pickle, frames, stacks, budget: pickle.size() }
    }

    fn within_budget(&mut self, items: &'a [Value]) -> Result<&'a [Value]> {
        let repeated = Error::Damaged("the snapshot repeats its own lists");
        self.budget = self.budget.checked_sub(items.len()).ok_or(repeated)?;
        Ok(items)
    }

    /// Gives the journal the state at the history's start, and returns the history.
    fn load_start(&mut self, journal: &mut Journal) -> Result<Vec<TimedAction>> {
        let (pickle, root) = (self.pickle, self.pickle.root);
        let segments = match (root, pickle.get(root, "segments")) {
            (Value::List(_), _) => pickle.items(root),
            (_, segments @ Value::List(_)) => pickle.items(segments),
            _ => return Err(Error::Foreign),
        };
        let mut states: BTreeMap<u8, State> = BTreeMap::new();
        for &segment in segments {
            let ordinal = pickle.number(segment, "device").unwrap_or(0) as u8;
            self.read_segment(segment, Device::Cuda(ordinal), states.entry(ordinal).or_default())?;
            if let Some(pool) = self.private_pool(segment) {
                let (position, device) = (journal.position(), Device::Cuda(ordinal));
                let address = pickle.number(segment, "address").unwrap_or(0);
                journal.fact(Fact::Pool(Pool { position, device, address, pool }));
            }
        }
        let histories = pickle.list(root, "device_traces");
        for ordinal in 0..histories.len().min(256) {
            states.entry(ordinal as u8).or_default();
        }
        let mut all = Vec::new();
        for (ordinal, mut state) in states {
            let device = Device::Cuda(ordinal);
            let history = histories.get(ordinal as usize).map_or(&[][..], |&all| pickle.items(all));
            let history = self.within_budget(history)?;
            let actions = match self.free_action(history) {
                Some(free) => self.rewind(history, free, device, &mut state)?,
                None => {
                    journal.fact(Fact::Omitted(Omission::History));
                    Vec::new()
                }
            };
            self.bring_journal_to(device, &state, journal);
            // The devices' histories are merged by time. Times are made to rise within each, so
            // that its order is kept even if its clock jumps back.
            let mut latest = 0;
            all.extend(actions.into_iter().map(|(action, micros)| {
                latest = micros.max(latest);
                TimedAction { device, action, micros: latest }
            }));
        }
        all.sort_by_key(|one| one.micros);
        Ok(all)
    }

    /// The id of the segment's pool, unless that is the main pool. The snapshot has it as a pair.
    fn private_pool(&self, segment: Value) -> Option<u64> {
        let parts = self.pickle.list(segment, "segment_pool_id").iter().take(2);
        let id = parts.fold(0, |id, &part| id << 32 ^ self.pickle.integer(part).unwrap_or(0));
        (id != 0).then_some(id)
    }

    /// Adds the optimizer's and a profiler's steps that fall within the history.
    fn annotate(&mut self, history: &mut Vec<TimedAction>, journal: &mut Journal) -> Result<()> {
        let pickle = self.pickle;
        let Some(start) = history.first().map(|first| first.micros).filter(|&start| start > 0)
        else {
            return Ok(());
        };
        let mut optimizer = None;
        for &annotation in self.within_budget(pickle.list(pickle.root, "external_annotations"))? {
            let starts = pickle.text(annotation, "stage") == "START";
            let note = match Scope::named(pickle.text(annotation, "name")) {
                Some(Scope::OptimizerStep(class)) if starts => {
                    optimizer = Some(class);
                    Note::OptimizerStart { site: SiteId::NONE }
                }
                Some(Scope::OptimizerStep(_)) => Note::OptimizerEnd,
                Some(Scope::ProfilerStep) if starts => Note::Step,
                _ => continue,
            };
            if let Some(micros) = pickle.number(annotation, "time_us").filter(|&at| at >= start) {
                history.push(TimedAction {
                    device: Device::Cpu,
                    action: Action::Annotation(note),
                    micros,
                });
            }
        }
        optimizer.into_iter().for_each(|class| journal.fact(Fact::Optimizer(class.into())));
        history.sort_by_key(|one| one.micros);
        Ok(())
    }

    fn size(&self, dict: Value, key: &str) -> Result<u64> {
        let size = self.pickle.number(dict, key).ok_or(Error::Foreign)?;
        if size > limits::SIZE { Err(Error::Damaged("a size is out of range")) } else { Ok(size) }
    }

    fn read_segment(&mut self, value: Value, device: Device, state: &mut State) -> Result<()> {
        let pickle = self.pickle;
        let mut next = pickle.number(value, "address").ok_or(Error::Foreign)?;
        let stream = pickle.number(value, "stream").unwrap_or(0);
        let expandable = pickle.get(value, "is_expandable") == Value::Bool(true);
        let size = self.size(value, "total_size")?;
        state.segments.reserve(Segment { device, address: next, size, stream, expandable });
        for &block in self.within_budget(pickle.list(value, "blocks"))? {
            let (address, size) =
                (pickle.number(block, "address").unwrap_or(next), self.size(block, "size")?);
            next = address.wrapping_add(size);
            if pickle.text(block, "state") == "active_allocated" {
                // Up to torch 2.0, frames and the requested size are in the block's `history`.
                let old = pickle.list(block, "history").first().copied().unwrap_or(block);
                let requested =
                    pickle.number(block, "requested_size").or(pickle.number(old, "real_size"));
                let requested = requested.unwrap_or(size).min(size);
                let frames = pickle.get(old, "frames");
                state.blocks.insert(address, Allocation { requested, size, stream, frames });
            }
        }
        Ok(())
    }

    /// The action that marks a free. `skip_actions` may have taken either out of the history, and
    /// then the other stands for it. `None` if there are allocations whose frees are all missing, or
    /// the reverse, so that only the end state can be trusted.
    fn free_action(&self, history: &[Value]) -> Option<&'static str> {
        let of = |action: &'static str| {
            let entries =
                history.iter().filter(move |&&it| self.pickle.text(it, "action") == action);
            entries.map(|&entry| self.pickle.number(entry, "addr"))
        };
        let free = FREES.into_iter().find(|&action| of(action).next().is_some());
        // An address that comes twice has been both freed and allocated between the two.
        let repeats = |action| {
            let mut seen = FxHashSet::default();
            !of(action).all(|address| seen.insert(address))
        };
        match free {
            Some(free) => (of("alloc").next().is_some() || !repeats(free)).then_some(free),
            None => (!repeats("alloc")).then_some(FREES[0]),
        }
    }

    /// Takes `state` back to the start of `history`, and returns the actions with their times.
    fn rewind(
        &self,
        history: &[Value],
        free: &str,
        device: Device,
        state: &mut State,
    ) -> Result<Vec<(Action, u64)>> {
        let pickle = self.pickle;
        let mut actions = Vec::with_capacity(history.len());
        for &entry in history.iter().rev() {
            let name = pickle.text(entry, "action");
            let address = pickle.number(entry, "addr").unwrap_or(0);
            let stream = pickle.number(entry, "stream").unwrap_or(0);
            let frames = pickle.get(entry, "frames");
            // The history has only requested sizes. A block's real size is known only if it is
            // alive at the end.
            let allocation = || {
                let requested = self.size(entry, "size")?;
                Ok::<_, Error>(Allocation {
                    requested,
                    size: requested.next_multiple_of(BLOCK_MULTIPLE),
                    stream,
                    frames,
                })
            };
            let segment = || {
                let (size, expandable) = (self.size(entry, "size")?, name.ends_with("map"));
                Ok::<_, Error>(Segment { device, address, size, stream, expandable })
            };
            let action = match name {
                "alloc" => {
                    let new = allocation()?;
                    let size = state.blocks.remove(&address).map_or(new.size, |later| later.size);
                    Action::Alloc(address, Allocation { size: size.max(new.requested), ..new })
                }
                _ if name == free => {
                    state
                        .blocks
                        .insert(address, Allocation { frames: Value::None, ..allocation()? });
                    Action::Free(address)
                }
                "segment_alloc" | "segment_map" => {
                    state.segments.release(segment()?);
                    Action::Reserve(segment()?)
                }
                "segment_free" | "segment_unmap" => {
                    state.segments.reserve(segment()?);
                    Action::Release(segment()?, frames)
                }
                "oom" => {
                    let requested = pickle.number(entry, "size").unwrap_or(0);
                    let device_free = pickle.number(entry, "device_free");
                    Action::OutOfMemory { requested, device_free, frames }
                }
                _ => continue,
            };
            actions.push((action, pickle.number(entry, "time_us").unwrap_or(0)));
        }
        actions.reverse();
        Ok(actions)
    }

    /// Adds and removes whatever the journal needs to agree with `state`.
    fn bring_journal_to(&mut self, device: Device, state: &State, journal: &mut Journal) {
        for address in journal.addresses(device) {
            if !state.blocks.contains_key(&address) {
                journal.free(device, address);
            }
        }
        let mut surplus = journal.segments().clone();
        for &segment in state.segments.iter() {
            if surplus.release(segment) < segment.size {
                journal.note(Note::Reserve(segment));
            }
        }
        for &segment in surplus.iter().filter(|segment| segment.device == device) {
            journal.note(Note::Release { segment, site: SiteId::NONE });
        }
        for (&address, allocation) in &state.blocks {
            if journal.block_at(device, address).is_none() {
                self.alloc(device, address, allocation, Some(Phase::Earlier), journal);
            }
        }
    }

    fn apply(&mut self, device: Device, action: Action, journal: &mut Journal) {
        let note = match action {
            Action::Alloc(address, new) => return self.alloc(device, address, &new, None, journal),
            Action::Free(address) => return journal.free(device, address),
            Action::Reserve(segment) => Note::Reserve(segment),
            Action::Release(segment, frames) => {
                let site = self.site(device, segment.stream, frames, None, journal);
                Note::Release { segment, site }
            }
            Action::OutOfMemory { requested, device_free, frames } => {
                let site = self.site(device, 0, frames, None, journal);
                Note::OutOfMemory { site, requested, device_free }
            }
            Action::Annotation(note) => note,
        };
        journal.note(note);
    }

    fn alloc(
        &mut self,
        device: Device,
        address: u64,
        new: &Allocation,
        phase: Option<Phase>,
        journal: &mut Journal,
    ) {
        let site = self.site(device, new.stream, new.frames, phase, journal);
        let shape = journal.shape(Shape { requested: new.requested, ..Shape::default() });
        journal.alloc(device, address, NewBlock { site, shape, size: new.size, nodes: 0 });
    }

    fn site(
        &mut self,
        device: Device,
        stream: u64,
        frames: Value,
        phase: Option<Phase>,
        journal: &mut Journal,
    ) -> SiteId {
        let (stack, guessed) = self.stack(frames, journal);
        journal.site(Site {
            stack,
            device,
            stream,
            phase: phase.unwrap_or(guessed),
            ..Site::default()
        })
    }

    fn stack(&mut self, list: Value, journal: &mut Journal) -> (StackId, Phase) {
        let Value::List(index) = list else { return Default::default() };
        if let Some(&known) = self.stacks.get(&index) {
            return known;
        }
        let (mut python, mut phase) = (Vec::new(), Phase::Forward);
        for &frame in self.pickle.items(list).iter().rev() {
            let (id, hint) = self.frame(frame, journal);
            python.extend(id);
            if hint != Phase::Forward {
                phase = hint;
            }
        }
        if python.is_empty() {
            // Backward runs on a thread of its own, which has no Python frames.
            phase = Phase::Backward;
        }
        let stack = (journal.stack(&python), phase);
        self.stacks.insert(index, stack);
        stack
    }

    /// The frame's id, or `None` for a C++ frame, and the phase that the frame suggests.
    fn frame(&mut self, frame: Value, journal: &mut Journal) -> (Option<FrameId>, Phase) {
        let Value::Dict(index) = frame else { return Default::default() };
        let pickle = self.pickle;
        *self.frames.entry(index).or_insert_with(|| {
            let (file, name) = (pickle.text(frame, "filename"), pickle.text(frame, "name"));
            let line = pickle.number(frame, "line").unwrap_or(0) as u32;
            let phase = match Activity::of_frame(file, name) {
                Activity::Optimizes => Phase::Optimizer,
                Activity::Backward | Activity::Grad => Phase::Backward,
                Activity::Fetches => Phase::DataLoader,
                _ => Phase::Forward,
            };
            (is_python_file(file, line).then(|| journal.frame(file, name, line, line)), phase)
        })
    }
}
