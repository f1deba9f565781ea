//! Collects a run as it happens: interns names, and turns addresses into blocks.
//!
//! The recorder, the importers and the tests all write through it.

use std::mem;

use enumset::EnumSet;
use rustc_hash::FxHashMap;

use crate::{
    Batch, Block, BlockCoverage, BlockId, Checkpoint, Device, Ending, Event, Fact, Frame, FrameId,
    Note, Omission, Phase, Position, Reads, Result, Segments, Shape, ShapeId, Site, SiteId, Stack,
    StackId, Tables, TextId, Tick, Time, Trace, Writer, coverage,
    interner::{INTERNED, Interner},
    limits,
};

/// The usual length of a span. It is short enough to decode while the user zooms, and long enough
/// that the checkpoint at each span's start costs little.
const SPAN_EVENTS: u64 = 1 << 20;
/// With very many live blocks, spans stretch so that checkpoints stay a small share of the file.
const SPAN_EVENTS_PER_LIVE_BLOCK: u64 = 8;
/// No span stretches further than this, so that a reader can unpack it: see [`limits::SPAN_BYTES`].
const LONGEST_SPAN: u64 = 1 << 23;
/// The most blocks in one [`Reads`]. A long run has about a hundred of those, which must together
/// stay within a reader's limits.
const MOST_LISTED: usize = 50_000;
/// A new peak is notable if it passes the last notable one by that peak divided by this: about 2%.
const NOTABLE_RISE_DIVISOR: u64 = 64;

/// A [`Block`] without its address, which is its key.
#[derive(Clone, Copy)]
struct Live {
    id: BlockId,
    site: SiteId,
    shape: ShapeId,
    size: u64,
    /// The next block's id when it was last read, or [`EXPORTED`].
    last_read: u64,
    /// How many of its elements operators were given, summed over all of them.
    elements_read: u64,
    /// The phases that those operators ran in.
    phases: EnumSet<Phase>,
}

/// The `last_read` of a block that was handed to code whose reads cannot be seen, such as NumPy. It
/// may be read at any time.
const EXPORTED: u64 = u64::MAX;

#[derive(Default)]
struct DeviceBlocks {
    /// By address.
    blocks: FxHashMap<u64, Live>,
    allocated: u64,
    /// A total above this is a notable peak.
    next_notable: u64,
}

#[derive(Default)]
pub struct Journal {
    texts: Interner<String>,
    frames: Interner<Frame>,
    stacks: Interner<Stack>,
    sites: Interner<Site>,
    shapes: Interner<Shape>,
    /// The table entries that are in no batch yet.
    unwritten: Tables,
    batch: Batch,
    /// By [`Device::index`].
    memories: Vec<DeviceBlocks>,
    segments: Segments,
    position: Position,
    next_block: u64,
    span_start: Position,
    /// The first span has its checkpoint.
    started: bool,
    has_full_table: bool,
    /// The start of the window in which every read is reported. `None` between windows.
    watched_from: Option<Time>,
    /// The number of elements in each shape, starting with shape 1.
    elements: Vec<u64>,
    coverage: coverage::Tally,
}

impl Journal {
    pub fn text(&mut self, text: &str) -> TextId {
        let mut end = text.len().min(limits::TEXT_BYTES);
        while !text.is_char_boundary(end) {
            end -= 1;
        }
        let texts = &mut self.unwritten.texts;
        TextId(self.texts.intern(text[..end].into(), end + 8, |_| String::new(), texts))
    }

    pub fn frame(&mut self, file: &str, function: &str, line: u32, order: u32) -> FrameId {
        let frame = Frame { file: self.text(file), function: self.text(function), line, order };
        FrameId(self.frames.intern(frame, 16, |_| Frame::default(), &mut self.unwritten.frames))
    }

    /// The stack of `frames`, which come outermost first. If there are too many, those in the
    /// middle are left out.
    pub fn stack(&mut self, frames: &[FrameId]) -> StackId {
        let (outer, inner) = frames.split_at(frames.len().min(limits::STACK_DEPTH / 2));
        let inner = &inner[inner.len().saturating_sub(limits::STACK_DEPTH / 2)..];
        outer.iter().chain(inner).fold(StackId::NONE, |caller, &frame| {
            let (stack, stacks) = (Stack { caller, frame }, &mut self.unwritten.stacks);
            // A full table gives id 0 for a new stack. The caller's stack then stands in for it.
            StackId(self.stacks.intern(stack, 8, |_| Stack::default(), stacks).max(caller.0))
        })
    }

    pub fn site(&mut self, site: Site) -> SiteId {
        let coarse = |Site { device, phase, .. }| Site { device, phase, ..Site::default() };
        SiteId(self.sites.intern(site, 24, coarse, &mut self.unwritten.sites))
    }

    pub fn shape(&mut self, shape: Shape) -> ShapeId {
        // Shapes are the largest entries, and the recorder has a smaller cache in front of them.
        self.shapes.forget_past(INTERNED / 4);
        let varint = |&dim: &u64| dim.max(1).ilog2() as usize / 7 + 1;
        let bytes = 10 + shape.dims.iter().flatten().map(varint).sum::<usize>();
        let id = self.shapes.intern(shape, bytes, Shape::rounded_down, &mut self.unwritten.shapes);
        let elements = self.unwritten.shapes.last().map_or(0, Shape::elements);
        self.elements.resize(self.shapes.count as usize, elements);
        ShapeId(id)
    }

    pub fn site_count(&self) -> u32 {
        self.sites.count
    }

    /// Whether the number of live blocks is about to pass what readers accept.
    pub fn is_full(&self) -> bool {
        self.live_blocks() > limits::LIVE_BLOCKS - INTERNED
    }

    pub fn live_blocks(&self) -> usize {
        self.memories.iter().map(|memory| memory.blocks.len()).sum()
    }

    pub fn live_bytes(&self) -> u64 {
        self.memories.iter().map(|memory| memory.allocated).sum()
    }

    pub fn fact(&mut self, fact: Fact) {
        self.batch.facts.push(fact);
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn next_block(&self) -> BlockId {
        BlockId(self.next_block)
    }

    pub fn segments(&self) -> &Segments {
        &self.segments
    }

    pub fn unwritten_events(&self) -> usize {
        self.batch.events.len()
    }

    pub fn tick(&mut self, millis: u64) {
        self.batch.ticks.push(Tick { position: self.position, millis });
    }

    #[inline]
    fn push(&mut self, event: Event) {
        self.batch.events.push(event);
        self.position += 1;
    }

    /// `size` is at least what `shape` requests. A block still at `address` is freed first.
    #[inline]
    pub fn alloc(&mut self, device: Device, address: u64, block: NewBlock) -> BlockId {
        let NewBlock { site, shape, size, nodes } = block;
        if self.memories.len() <= device.index() {
            self.memories.resize_with(device.index() + 1, DeviceBlocks::default);
        }
        let live = Live {
            id: BlockId(self.next_block),
            site,
            shape,
            size,
            last_read: self.next_block + 1,
            elements_read: 0,
            phases: EnumSet::empty(),
        };
        let memory = &mut self.memories[device.index()];
        memory.allocated = memory.allocated.wrapping_add(size);
        if memory.allocated > memory.next_notable {
            memory.next_notable =
                memory.allocated.saturating_add(memory.allocated / NOTABLE_RISE_DIVISOR);
            self.batch.is_notable = true;
        }
        if let Some(stale) = memory.blocks.insert(address, live) {
            memory.allocated = memory.allocated.wrapping_sub(stale.size);
            self.push(Event::Free { block: stale.id, idle: 0 });
        }
        self.next_block += 1;
        self.push(Event::Alloc { block: live.at(device.index(), address), nodes });
        live.id
    }

    /// Does nothing for an address that it does not know.
    #[inline]
    pub fn free(&mut self, device: Device, address: u64) {
        let Some(memory) = self.memories.get_mut(device.index()) else { return };
        if let Some(live) = memory.blocks.remove(&address) {
            memory.allocated = memory.allocated.wrapping_sub(live.size);
            self.push(Event::Free { block: live.id, idle: self.idle(&live) });
            let was_watched = |from: Time| live.id >= from.next_block;
            if live.size >= coverage::SMALLEST && self.watched_from.is_some_and(was_watched) {
                self.coverage.freed(live.site, self.coverage_of(&live));
            }
        }
    }

    /// The block at `address` is in use now.
    #[inline]
    pub fn read(&mut self, device: Device, address: u64) {
        self.read_until(device, address, self.next_block)
    }

    /// Counts that an operator was given this many elements of the block at `address`. Returns the
    /// block's shape.
    #[inline]
    pub fn span(&mut self, device: Device, address: u64, elements: u64, phase: Phase) -> ShapeId {
        let memory = self.memories.get_mut(device.index());
        memory.and_then(|memory| memory.blocks.get_mut(&address)).map_or(ShapeId::NONE, |live| {
            live.elements_read = live.elements_read.saturating_add(elements);
            live.phases |= phase;
            live.shape
        })
    }

    /// Whether an operator was seen to be given the block in this phase.
    pub fn was_used_in(&self, device: Device, address: u64, phase: Phase) -> bool {
        let live = self.memories.get(device.index()).and_then(|memory| memory.blocks.get(&address));
        live.is_some_and(|live| live.phases.contains(phase))
    }

    fn coverage_of(&self, live: &Live) -> BlockCoverage {
        let elements = live.shape.index().checked_sub(1).map_or(0, |at| self.elements[at]);
        let read = if live.last_read == EXPORTED { u64::MAX } else { live.elements_read };
        BlockCoverage { block: live.id, elements, read }
    }

    /// Starts each live block's count of elements read again from zero.
    pub fn restart_coverage(&mut self) {
        self.coverage.start = self.position;
        let live = self.memories.iter_mut().flat_map(|memory| memory.blocks.values_mut());
        live.for_each(|live| live.elements_read = 0);
    }

    /// The block at `address` is handed to code whose reads cannot be seen, so it is never taken to
    /// be dead.
    pub fn export(&mut self, device: Device, address: u64) {
        self.read_until(device, address, EXPORTED)
    }

    #[inline]
    fn read_until(&mut self, device: Device, address: u64, until: u64) {
        let memory = self.memories.get_mut(device.index());
        if let Some(live) = memory.and_then(|memory| memory.blocks.get_mut(&address)) {
            live.last_read = live.last_read.max(until);
        }
    }

    #[inline]
    fn idle(&self, live: &Live) -> u64 {
        let since = |from: Time| live.last_read.max(from.next_block.0);
        self.watched_from.map_or(0, |from| self.next_block.saturating_sub(since(from)))
    }

    /// From now on, every read will be reported.
    pub fn start_watching(&mut self) {
        self.watched_from = Some(Time { position: self.position, next_block: self.next_block() });
        self.restart_coverage();
    }

    /// Stores when each live block was last read. With very many, only the oldest are listed.
    pub fn list_reads(&mut self) {
        let Some(from) = self.watched_from else { return };
        let live = self.memories.iter().flat_map(|memory| memory.blocks.values());
        let visible = live.filter(|live| live.last_read != EXPORTED);
        let mut all: Vec<(BlockId, u64)> = visible.map(|live| (live.id, self.idle(live))).collect();
        all.sort_unstable();
        all.truncate(MOST_LISTED);
        self.fact(Fact::Reads(Reads {
            start: from.position,
            end: self.position,
            first_block: from.next_block,
            next_block: self.next_block(),
            blocks: all.iter().map(|&(id, _)| id).collect(),
            idle: all.iter().map(|&(_, idle)| idle).collect(),
        }));
        let live = self.memories.iter().flat_map(|memory| memory.blocks.values());
        let large = live.filter(|live| live.size >= coverage::SMALLEST);
        let large = large.map(|live| self.coverage_of(live)).collect();
        let coverage = self.coverage.take(self.position, large);
        self.fact(Fact::Coverage(coverage));
    }

    pub fn stop_watching(&mut self) {
        self.watched_from = None;
    }

    /// Drops the events so far, and makes their result the trace's starting state. Call it only
    /// before the first batch is taken.
    pub fn forget_history(&mut self) {
        (self.position, self.started) = (0, true);
        self.batch.events.clear();
        self.batch.checkpoint = Some(self.checkpoint());
    }

    fn checkpoint(&self) -> Checkpoint {
        let mut blocks: Vec<Block> = self.blocks().collect();
        blocks.sort_unstable_by_key(|block| block.id);
        let segments = self.segments.iter().copied().collect();
        Checkpoint { position: self.position, next_block: self.next_block(), blocks, segments }
    }

    pub fn note(&mut self, note: Note) {
        match note {
            Note::Reserve(segment) => drop(self.segments.reserve(segment)),
            Note::Release { segment, .. } => drop(self.segments.release(segment)),
            Note::OutOfMemory { .. } => self.batch.is_notable = true,
            _ => {}
        }
        self.push(Event::Note(note));
    }

    /// For a device of which only the total is known.
    pub fn set_reserved(&mut self, device: Device, bytes: u64) {
        self.segments.change_to(device, bytes).into_iter().for_each(|note| self.note(note));
    }

    pub fn reserve_at_least(&mut self, device: Device, bytes: u64) {
        self.set_reserved(device, bytes.max(self.segments.reserved(device)));
    }

    pub fn block_at(&self, device: Device, address: u64) -> Option<Block> {
        let live = self.memories.get(device.index())?.blocks.get(&address)?;
        Some(live.at(device.index(), address))
    }

    pub fn addresses(&self, device: Device) -> Vec<u64> {
        let memory = self.memories.get(device.index());
        memory.map_or_else(Vec::new, |memory| memory.blocks.keys().copied().collect())
    }

    #[inline]
    pub fn allocated(&self, device: Device) -> u64 {
        self.memories.get(device.index()).map_or(0, |memory| memory.allocated)
    }

    /// Every live block, in no order.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        self.memories.iter().enumerate().flat_map(|(device, memory)| {
            memory.blocks.iter().map(move |(&address, live)| live.at(device, address))
        })
    }

    /// Hands over what has not been written yet.
    pub fn take_batch(&mut self) -> Batch {
        let events = Vec::with_capacity(self.batch.events.len().min(1 << 16));
        let mut batch = mem::replace(&mut self.batch, Batch { events, ..Batch::default() });
        if !mem::replace(&mut self.started, true) {
            batch.checkpoint = Some(Checkpoint::default());
        }
        if self.unwritten.longest() > 0 {
            batch.facts.insert(0, Fact::Tables(mem::take(&mut self.unwritten)));
        }
        let Journal { texts, frames, stacks, sites, shapes, .. } = self;
        let full = [
            texts.is_full(),
            frames.is_full(),
            stacks.is_full(),
            sites.is_full(),
            shapes.is_full(),
        ];
        if full.contains(&true) && !mem::replace(&mut self.has_full_table, true) {
            batch.facts.push(Fact::Omitted(Omission::Tables));
        }
        if self.span_is_due() {
            self.start_span();
        }
        batch
    }

    /// Starts a new span with the next batch. Call it only right after [`Journal::take_batch`].
    pub fn start_span(&mut self) {
        self.batch.checkpoint = Some(self.checkpoint());
        self.span_start = self.position;
    }

    /// Whether the next batch taken will end the span.
    pub fn span_is_due(&self) -> bool {
        let length = self.position - self.span_start;
        length >= SPAN_EVENTS
            && length >= LONGEST_SPAN.min(SPAN_EVENTS_PER_LIVE_BLOCK * self.live_blocks() as u64)
    }

    /// Writes the rest and the ending to `writer`, and opens the result.
    pub fn finish(mut self, mut writer: Writer, ending: Ending) -> Result<Trace> {
        (writer.write(&self.take_batch()))
            .and_then(|()| writer.write_facts(&[Fact::End(ending.into())]))
            .expect("writing to memory does not fail");
        Trace::parse(writer.take())
    }
}

/// An allocation, before it has an id.
#[derive(Clone, Copy)]
pub struct NewBlock {
    pub site: SiteId,
    pub shape: ShapeId,
    pub size: u64,
    pub nodes: u32,
}

impl Live {
    fn at(self, device_index: usize, address: u64) -> Block {
        let Live { id, site, shape, size, .. } = self;
        let address = if device_index == Device::Cpu.index() { 0 } else { address };
        Block { id, site, shape, size, address }
    }
}
