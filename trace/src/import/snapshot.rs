//! PyTorch's memory snapshots, from 1.13 on.
//!
//! A snapshot has the state at its end, and a history that may begin mid-run. Walking the history
//! backwards gives the state at its start; from there it replays like a recording.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{
    Import,
    pickle::{Pickle, Value},
};
use crate::{
    Device, Ending, Environment, Error, Fact, FrameId, Journal, NewBlock, Note, Origin, Phase,
    Result, Segment, Segments, Shape, Site, SiteId, StackId, Trace, limits,
};

pub fn import(bytes: &[u8]) -> Result<Trace> {
    let pickle = Pickle::parse(bytes)?;
    let settings = pickle.get(pickle.root, "allocator_settings");
    let mut import = Import::new(Environment {
        origin: Origin::Snapshot,
        allocator_settings: pickle.text(settings, "PYTORCH_CUDA_ALLOC_CONF").to_owned(),
        ..Environment::default()
    });
    let died = Feeder::new(&pickle, &mut import.journal, Some(&mut import.writer)).feed()?;
    import.finish(if died { Ending::OutOfMemory } else { Ending::Finished })
}

/// Brings a live journal up to date with a snapshot of the same process.
pub fn feed(journal: &mut Journal, bytes: &[u8]) -> Result<()> {
    Feeder::new(&Pickle::parse(bytes)?, journal, None).feed().map(drop)
}

#[derive(Clone, Copy)]
struct Allocation {
    requested: u64,
    size: u64,
    stream: u64,
    frames: Value,
}

#[derive(Default)]
struct State {
    blocks: BTreeMap<u64, Allocation>,
    segments: Segments,
}

#[derive(Clone, Copy)]
enum Action {
    Alloc(u64, Allocation),
    Free(u64),
    Reserve(Segment),
    Release(Segment, Value),
    OutOfMemory { requested: u64, device_free: Option<u64>, frames: Value },
}

struct Feeder<'a> {
    pickle: &'a Pickle<'a>,
    journal: &'a mut Journal,
    writer: Option<&'a mut crate::Writer>,
    /// By arena index, so that what the pickle shares is read once.
    frames: FxHashMap<u32, (Option<FrameId>, Phase)>,
    stacks: FxHashMap<u32, (StackId, Phase)>,
    /// Shared lists could make a small pickle stand for endless work.
    budget: usize,
}

impl<'a> Feeder<'a> {
    fn new(
        pickle: &'a Pickle<'a>,
        journal: &'a mut Journal,
        writer: Option<&'a mut crate::Writer>,
    ) -> Self {
        let (frames, stacks) = Default::default();
        Feeder { pickle, journal, writer, frames, stacks, budget: pickle.size() }
    }

    fn spend(&mut self, items: &'a [Value]) -> Result<&'a [Value]> {
        let repeated = Error::Damaged("the snapshot repeats its own lists");
        self.budget = self.budget.checked_sub(items.len()).ok_or(repeated)?;
        Ok(items)
    }

    /// Returns whether the history ends in an OOM.
    fn feed(mut self) -> Result<bool> {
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
        }
        let histories = pickle.list(root, "device_traces");
        for ordinal in 0..histories.len().min(256) {
            states.entry(ordinal as u8).or_default();
        }
        let (mut died, mut all) = (false, Vec::new());
        for (ordinal, mut state) in states {
            let device = Device::Cuda(ordinal);
            let history = histories.get(ordinal as usize).map_or(&[][..], |&all| pickle.items(all));
            let history = self.spend(history)?;
            let actions = self.rewind(history, device, &mut state)?;
            self.match_state(device, &state);

            let last = actions.iter().rev().find(|(action, _)| !matches!(action, Action::Free(_)));
            died |= matches!(last, Some((Action::OutOfMemory { .. }, _)));
            // Each device's own order is kept, whatever its clock does.
            let mut latest = 0;
            all.extend(actions.into_iter().map(|(action, micros)| {
                latest = micros.max(latest);
                (device, action, latest)
            }));
        }
        all.sort_by_key(|&(.., micros)| micros);
        self.replay(&all);
        Ok(died)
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
        for &block in self.spend(pickle.list(value, "blocks"))? {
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

    /// Takes `state` back to the start of `history`, and returns the actions with their times.
    fn rewind(
        &self,
        history: &[Value],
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
            // A history has requested sizes. Only a block alive at the end shows its real one.
            let allocation = || {
                let requested = self.size(entry, "size")?;
                Ok::<_, Error>(Allocation {
                    requested,
                    size: requested.next_multiple_of(512),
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
                "free_requested" => {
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
    fn match_state(&mut self, device: Device, state: &State) {
        for address in self.journal.addresses(device) {
            if !state.blocks.contains_key(&address) {
                self.journal.free(device, address);
            }
        }
        let mut surplus = self.journal.segments().clone();
        for &segment in state.segments.iter() {
            if surplus.release(segment) < segment.size {
                self.journal.note(Note::Reserve(segment));
            }
        }
        for &segment in surplus.iter().filter(|segment| segment.device == device) {
            self.journal.note(Note::Release { segment, site: SiteId::NONE });
        }
        for (&address, allocation) in &state.blocks {
            if self.journal.block_at(device, address).is_none() {
                self.alloc(device, address, allocation, Some(Phase::Earlier));
            }
        }
    }

    fn replay(&mut self, actions: &[(Device, Action, u64)]) {
        let start = actions.first().map_or(0, |&(.., micros)| micros);
        let mut millis = 0;
        for &(device, action, micros) in actions {
            match action {
                Action::Alloc(address, allocation) => {
                    self.alloc(device, address, &allocation, None)
                }
                Action::Free(address) => self.journal.free(device, address),
                Action::Reserve(segment) => self.journal.note(Note::Reserve(segment)),
                Action::Release(segment, frames) => {
                    let site = self.site(device, segment.stream, frames, None);
                    self.journal.note(Note::Release { segment, site });
                }
                Action::OutOfMemory { requested, device_free, frames } => {
                    let site = self.site(device, 0, frames, None);
                    if let Some(free) = device_free.filter(|_| self.writer.is_some()) {
                        // The only hint of the device's size: what PyTorch could have had.
                        let usable = self.journal.segments().reserved(device).saturating_add(free);
                        let capacity = usable.min(limits::SIZE);
                        self.journal.fact(Fact::Gpu { device, name: String::new(), capacity });
                    }
                    self.journal.note(Note::OutOfMemory { site, requested, device_free });
                }
            }
            if let Some(writer) = &mut self.writer {
                super::advance(
                    self.journal,
                    writer,
                    &mut millis,
                    micros.saturating_sub(start) / 1000,
                );
            }
        }
    }

    fn alloc(&mut self, device: Device, address: u64, new: &Allocation, phase: Option<Phase>) {
        let site = self.site(device, new.stream, new.frames, phase);
        let shape = self.journal.shape(Shape { requested: new.requested, ..Shape::default() });
        self.journal.alloc(device, address, NewBlock { site, shape, size: new.size, nodes: 0 });
    }

    fn site(&mut self, device: Device, stream: u64, frames: Value, phase: Option<Phase>) -> SiteId {
        let (stack, guessed) = self.stack(frames);
        let phase = phase.unwrap_or(guessed);
        self.journal.site(Site { stack, device, stream, phase, ..Site::default() })
    }

    fn stack(&mut self, list: Value) -> (StackId, Phase) {
        let Value::List(index) = list else { return Default::default() };
        if let Some(&known) = self.stacks.get(&index) {
            return known;
        }
        let (mut python, mut phase) = (Vec::new(), Phase::Forward);
        for &frame in self.pickle.items(list).iter().rev() {
            let (id, hint) = self.frame(frame);
            python.extend(id);
            if phase == Phase::Forward {
                phase = hint;
            }
        }
        if python.is_empty() {
            // Backward runs on a thread of its own, which has no Python frames.
            phase = Phase::Backward;
        }
        let stack = (self.journal.stack(&python), phase);
        self.stacks.insert(index, stack);
        stack
    }

    /// The frame, unless it is a C++ one, and the phase that it points to.
    fn frame(&mut self, frame: Value) -> (Option<FrameId>, Phase) {
        let Value::Dict(index) = frame else { return Default::default() };
        let (pickle, journal) = (self.pickle, &mut *self.journal);
        *self.frames.entry(index).or_insert_with(|| {
            let (file, name) = (pickle.text(frame, "filename"), pickle.text(frame, "name"));
            let line = pickle.number(frame, "line").unwrap_or(0) as u32;
            let inside = |part: &str| file.replace('\\', "/").contains(part);
            let phase = match name {
                "wrapper" | "step" if inside("torch/optim/") => Phase::Optimizer,
                "backward" if inside("torch/autograd/") => Phase::Backward,
                "__next__" if inside("torch/utils/data/") => Phase::DataLoader,
                _ => Phase::Forward,
            };
            let python = file.ends_with(".py") || (file.starts_with('<') && line > 0);
            (python.then(|| journal.frame(file, name, line, line)), phase)
        })
    }
}
