//! A model of PyTorch's CUDA caching allocator, exact to the byte.

use std::collections::BTreeMap;

const MIB: u64 = 1 << 20;
const ROUNDING: u64 = 512;
/// Requests up to this size come from the small pool.
const SMALL: u64 = MIB;
const SMALL_SEGMENT: u64 = 2 * MIB;
const LARGE_SEGMENT: u64 = 20 * MIB;
/// From this size a request gets a segment of its own size.
const OWN_SEGMENT: u64 = 10 * MIB;
/// An expandable segment's address range, which only has to exceed any device.
const ADDRESS_SPACE: u64 = 20 << 50;

/// Which of two free blocks of the same size is taken.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum TieBreak {
    /// Recent versions.
    #[default]
    OldestSegment,
    /// Older ones. These are the recorded segments' addresses; later ones are taken to fall.
    LowestAddress(Vec<u64>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub expandable: bool,
    pub max_split_size: Option<u64>,
    pub power_of_two_divisions: Option<u64>,
    pub tie_break: TieBreak,
    /// Settings that change the allocator in ways that this model does not follow.
    pub ignored: Vec<String>,
}

/// Those that torch knows, and whether a value will do. Several have come in recent versions.
fn accepts(key: &str, value: &str) -> Option<bool> {
    let (number, fraction) = (value.parse::<u64>().ok(), value.parse::<f64>().ok());
    Some(match key {
        "expandable_segments"
        | "graph_capture_record_stream_reuse"
        | "release_lock_on_cudamalloc"
        | "throw_on_cudamalloc_oom"
        | "pinned_use_cuda_host_register"
        | "pinned_use_background_threads"
        | "pinned_free_catch_all" => ["True", "False"].contains(&value),
        "max_split_size_mb" | "max_non_split_rounding_mb" => number >= Some(20),
        "large_segment_size_mb" => number > Some(10),
        "roundup_power2_divisions" => {
            value.starts_with('[')
                || number.is_some_and(|count| count == 0 || count.is_power_of_two())
        }
        "garbage_collection_threshold" => fraction.is_some_and(|share| share > 0.0 && share < 1.0),
        "per_process_memory_fraction" => fraction.is_some_and(|share| (0.0..=1.0).contains(&share)),
        "pinned_num_register_threads"
        | "pinned_reserve_segment_size_mb"
        | "pinned_max_cached_size_mb"
        | "pinned_max_round_threshold_mb" => number.is_some(),
        "expandable_segments_reserve" | "expandable_segments_reserve_by_class" => true,
        "backend" => ["native", "cudaMallocAsync"].contains(&value),
        _ => return None,
    })
}

/// A value in brackets has commas of its own.
fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut depth = 0;
    let parts = text.split(move |c| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        c == ',' && depth == 0
    });
    let pairs = parts
        .filter(|part| !part.trim().is_empty())
        .map(|part| part.split_once(':').unwrap_or((part, "")));
    pairs.map(|(key, value)| (key.trim(), value.trim()))
}

impl Settings {
    /// Says why a setting is not taken. A later torch may know keys that this table does not.
    pub fn check(text: &str) -> Result<(), String> {
        pairs(text).try_for_each(|(key, value)| match accepts(key, value) {
            Some(true) => Ok(()),
            Some(false) => Err(format!("PyTorch would refuse the value of {key}")),
            None => Err(format!("whyoom knows no allocator setting called {key}")),
        })
    }

    /// From the text of `PYTORCH_CUDA_ALLOC_CONF`.
    pub fn parse(text: &str, tie_break: TieBreak) -> Self {
        let mut settings = Settings { tie_break, ..Settings::default() };
        for (key, value) in pairs(text) {
            match (key, value, value.parse::<u32>().map(u64::from)) {
                ("expandable_segments", value, _) => settings.expandable = value == "True",
                ("max_split_size_mb", _, Ok(size)) => {
                    settings.max_split_size = Some(size.max(20) * MIB)
                }
                ("roundup_power2_divisions", _, Ok(count)) => {
                    settings.power_of_two_divisions =
                        Some(count).filter(|&n| n > 1 && n.is_power_of_two())
                }
                ("backend", "native", _) => {}
                (key, ..) if key.starts_with("pinned") => {}
                (key, ..) => settings.ignored.push(key.into()),
            }
        }
        settings
    }
}

pub type Handle = u32;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Used,
    Free,
    /// The part of an expandable segment with no pages behind it.
    Unmapped,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Pool {
    stream: u64,
    small: bool,
}

#[derive(Clone, Copy)]
struct Piece {
    pool: Pool,
    /// Its segment's place in the tie-break, and its own within the segment.
    order: u64,
    offset: u64,
    size: u64,
    state: State,
    before: Option<Handle>,
    after: Option<Handle>,
}

/// Ordered as the allocator searches: by pool, best fit, the tie-break, and then address. They
/// are packed in pairs, since comparing keys is most of a replay's time.
type Key = (u128, u128);

fn key(pool: Pool, size: u64, order: u64, offset: u64) -> Key {
    let pair = |high: u64, low: u64| u128::from(high) << 64 | u128::from(low);
    (pair(pool.stream, u64::from(pool.small) << 63 | size), pair(order, offset))
}

pub struct Allocator<'a> {
    settings: &'a Settings,
    capacity: u64,
    pieces: Vec<Piece>,
    spare: Vec<Handle>,
    free: BTreeMap<Key, Handle>,
    /// Ordered by address: their sizes are left out of the key.
    unmapped: BTreeMap<Key, Handle>,
    segments_made: u64,
    pub allocated: u64,
    pub reserved: u64,
}

impl<'a> Allocator<'a> {
    pub fn new(settings: &'a Settings, capacity: u64) -> Self {
        let (pieces, spare, free, unmapped) = Default::default();
        Allocator {
            settings,
            capacity,
            pieces,
            spare,
            free,
            unmapped,
            segments_made: 0,
            allocated: 0,
            reserved: 0,
        }
    }

    /// `None` is an OutOfMemoryError.
    pub fn allocate(&mut self, requested: u64, stream: u64) -> Option<Handle> {
        let size = self.round(requested);
        let pool = Pool { stream, small: size <= SMALL };
        let handle = (self.best_fit(pool, size))
            .or_else(|| self.grow(pool, size))
            .or_else(|| self.release_oversize(pool, size).then(|| self.grow(pool, size)).flatten())
            .or_else(|| {
                self.empty_cache();
                self.grow(pool, size)
            })?;
        self.unlist(handle);
        let rest = self.piece(handle).size - size;
        let splits = match pool.small || self.settings.expandable {
            true => rest >= ROUNDING,
            false => rest > SMALL && self.settings.max_split_size.is_none_or(|limit| size < limit),
        };
        if splits {
            let rest = self.split(handle, size);
            self.list(rest);
        }
        self.pieces[handle as usize].state = State::Used;
        self.allocated += self.piece(handle).size;
        Some(handle)
    }

    pub fn free(&mut self, handle: Handle) {
        self.allocated -= self.piece(handle).size;
        self.settle(handle, State::Free);
    }

    pub fn size(&self, handle: Handle) -> u64 {
        self.piece(handle).size
    }

    pub fn empty_cache(&mut self) {
        let free: Vec<Handle> = self.free.values().copied().collect();
        for handle in free {
            if self.settings.expandable {
                self.unmap(handle);
            } else if self.piece(handle).before.is_none() && self.piece(handle).after.is_none() {
                self.release(handle);
            }
        }
    }

    fn round(&self, requested: u64) -> u64 {
        match self.settings.power_of_two_divisions {
            Some(divisions) if requested > ROUNDING * divisions => {
                requested.next_multiple_of((1 << requested.ilog2()) / divisions)
            }
            _ => requested.max(1).next_multiple_of(ROUNDING),
        }
    }

    fn free_from(&self, pool: Pool, size: u64) -> impl Iterator<Item = Handle> {
        let from = self.free.range(key(pool, size, 0, 0)..).map(|(_, &handle)| handle);
        from.take_while(move |&handle| self.piece(handle).pool == pool)
    }

    fn best_fit(&self, pool: Pool, size: u64) -> Option<Handle> {
        let mut candidates = self.free_from(pool, size);
        let mut best = candidates.next()?;
        if self.settings.expandable {
            // A block that could grow counts as large as it could get, which keeps it for last.
            let reach = |handle| {
                let beyond = self
                    .piece(handle)
                    .after
                    .map(|after| self.piece(after))
                    .filter(|after| after.state == State::Unmapped);
                self.piece(handle).size + beyond.map_or(0, |after| after.size)
            };
            while let Some(next) = candidates.next().filter(|&next| reach(next) < reach(best)) {
                best = next;
            }
        }
        let found = self.piece(best).size;
        let oversize = self.settings.max_split_size.is_some_and(|limit| {
            if size < limit { found >= limit } else { found >= size + LARGE_SEGMENT }
        });
        (!oversize).then_some(best)
    }

    /// Gets a free block of at least `size` from the device.
    fn grow(&mut self, pool: Pool, size: u64) -> Option<Handle> {
        if self.settings.expandable {
            return self.expand(pool, size);
        }
        let size = match size {
            ..=SMALL => SMALL_SEGMENT,
            _ if size < OWN_SEGMENT => LARGE_SEGMENT,
            _ => size.next_multiple_of(SMALL_SEGMENT),
        };
        self.reserve(size)?;
        Some(self.new_segment(pool, size, State::Free))
    }

    fn reserve(&mut self, size: u64) -> Option<()> {
        self.reserved = self.reserved.checked_add(size).filter(|&total| total <= self.capacity)?;
        Some(())
    }

    fn new_segment(&mut self, pool: Pool, size: u64, state: State) -> Handle {
        let order = match &self.settings.tie_break {
            TieBreak::OldestSegment => self.segments_made,
            TieBreak::LowestAddress(known) => {
                let falling = (1u64 << 42).saturating_sub(self.segments_made * MIB);
                let address = known.get(self.segments_made as usize).copied().unwrap_or(falling);
                // An address may have been used twice, and places must differ.
                address / MIB * MIB + self.segments_made % MIB
            }
        };
        self.segments_made += 1;
        let handle =
            self.add(Piece { pool, order, offset: 0, size, state, before: None, after: None });
        self.list(handle);
        handle
    }

    /// Maps pages at the lowest address where free and unmapped blocks add up to `size`.
    fn expand(&mut self, pool: Pool, size: u64) -> Option<Handle> {
        let is_available = |handle: &Handle| self.piece(*handle).state != State::Used;
        let has_room = |&start: &Handle| {
            let run = std::iter::successors(Some(start), |&handle| self.piece(handle).after)
                .take_while(is_available);
            run.map(|handle| self.piece(handle).size).sum::<u64>() >= size
        };
        let gaps = self.unmapped.values().copied().filter(|&gap| self.piece(gap).pool == pool);
        let start = gaps
            .map(|gap| self.piece(gap).before.filter(is_available).unwrap_or(gap))
            .find(has_room);
        let mut block =
            start.unwrap_or_else(|| self.new_segment(pool, ADDRESS_SPACE, State::Unmapped));
        if self.piece(block).state == State::Unmapped {
            block = self.map(block, size)?;
        }
        while self.piece(block).size < size {
            block = self.map(self.piece(block).after?, size - self.piece(block).size)?;
        }
        Some(block)
    }

    fn map(&mut self, gap: Handle, wanted: u64) -> Option<Handle> {
        let size = wanted.next_multiple_of(page(self.piece(gap).pool)).min(self.piece(gap).size);
        self.reserve(size)?;
        self.unlist(gap);
        if size < self.piece(gap).size {
            let rest = self.split(gap, size);
            self.list(rest);
        }
        Some(self.settle(gap, State::Free))
    }

    /// Unmaps the whole pages inside a free block.
    fn unmap(&mut self, mut handle: Handle) {
        let Piece { pool, offset, size, .. } = *self.piece(handle);
        let (from, to) =
            (offset.next_multiple_of(page(pool)), (offset + size) / page(pool) * page(pool));
        if from >= to {
            return;
        }
        self.unlist(handle);
        if from > offset {
            let head = handle;
            handle = self.split(head, from - offset);
            self.list(head);
        }
        if to < offset + size {
            let tail = self.split(handle, to - from);
            self.list(tail);
        }
        self.reserved -= to - from;
        self.settle(handle, State::Unmapped);
    }

    /// With `max_split_size_mb`, whole cached blocks above it go first. Returns whether that was enough.
    fn release_oversize(&mut self, pool: Pool, size: u64) -> bool {
        let Some(limit) = self.settings.max_split_size.filter(|_| !self.settings.expandable) else {
            return false;
        };
        let wanted = size.max(limit);
        let is_whole = |handle: &Handle| {
            self.piece(*handle).before.is_none() && self.piece(*handle).after.is_none()
        };
        let mut oversize: Vec<Handle> = self.free_from(pool, limit).filter(is_whole).collect();
        if let Some(&enough) = oversize.iter().find(|&&handle| self.piece(handle).size >= wanted) {
            oversize = vec![enough];
        }
        let mut released = 0;
        while released < wanted
            && let Some(largest) = oversize.pop()
        {
            released += self.piece(largest).size;
            self.release(largest);
        }
        released >= wanted
    }

    fn release(&mut self, handle: Handle) {
        self.unlist(handle);
        self.reserved -= self.piece(handle).size;
        self.spare.push(handle);
    }

    /// Gives an unlisted piece its new state, merges it with like neighbours, and lists it.
    fn settle(&mut self, mut handle: Handle, state: State) -> Handle {
        self.pieces[handle as usize].state = state;
        if let Some(before) =
            self.piece(handle).before.filter(|&before| self.piece(before).state == state)
        {
            self.unlist(before);
            self.join(before, handle);
            handle = before;
        }
        if let Some(after) =
            self.piece(handle).after.filter(|&after| self.piece(after).state == state)
        {
            self.unlist(after);
            self.join(handle, after);
        }
        self.list(handle);
        handle
    }

    fn join(&mut self, first: Handle, second: Handle) {
        self.pieces[first as usize].size += self.piece(second).size;
        self.link(first, self.piece(second).after);
        self.spare.push(second);
    }

    /// Cuts an unlisted piece after `size` bytes, and returns the rest.
    fn split(&mut self, handle: Handle, size: u64) -> Handle {
        let whole = *self.piece(handle);
        let rest =
            self.add(Piece { offset: whole.offset + size, size: whole.size - size, ..whole });
        self.pieces[handle as usize].size = size;
        self.link(handle, Some(rest));
        self.link(rest, whole.after);
        rest
    }

    fn link(&mut self, first: Handle, second: Option<Handle>) {
        self.pieces[first as usize].after = second;
        if let Some(second) = second {
            self.pieces[second as usize].before = Some(first);
        }
    }

    fn add(&mut self, piece: Piece) -> Handle {
        let handle = self.spare.pop().unwrap_or_else(|| {
            self.pieces.push(piece);
            self.pieces.len() as Handle - 1
        });
        self.pieces[handle as usize] = piece;
        handle
    }

    fn piece(&self, handle: Handle) -> &Piece {
        &self.pieces[handle as usize]
    }

    fn entry(&mut self, handle: Handle) -> (&mut BTreeMap<Key, Handle>, Key) {
        let Piece { pool, size, order, offset, state, .. } = *self.piece(handle);
        match state {
            State::Unmapped => (&mut self.unmapped, key(pool, 0, order, offset)),
            _ => (&mut self.free, key(pool, size, order, offset)),
        }
    }

    fn list(&mut self, handle: Handle) {
        let (set, key) = self.entry(handle);
        set.insert(key, handle);
    }

    fn unlist(&mut self, handle: Handle) {
        let (set, key) = self.entry(handle);
        set.remove(&key);
    }
}

fn page(pool: Pool) -> u64 {
    if pool.small { SMALL_SEGMENT } else { LARGE_SEGMENT }
}
