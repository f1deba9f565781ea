//! A workload in a form that fits a forum post: numbers alone, in columns that repeat.
//!
//! Layers repeat, and so do steps. A block's kind is given by how recently it was last used, and
//! its death by the one before it, so that the repeats are the same bytes, which then compress.
//!
//! Postcard is not self-describing, so any change to these structs needs a new [`VERSION`].

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use whyoom_model::digest::Role;
use whyoom_trace::{Error, Fact, Phase, Result, Shape, Trace, limits};

use crate::{
    allocator::TieBreak,
    blocks::{Extent, MOST_BLOCKS},
    calls,
    model::Model,
    scaling::{HIGHEST_POWER, Scaling},
    traits::{PLACE, Trait, Traits},
    workload::{Block, Call, Draft, Input, NEVER, Origin, Step, TICK, Time},
};

/// Version 1 is [`Blocks`] alone, with fewer traits. Version 2 is [`Blocks`] and then [`Calls`].
const VERSION: u32 = 2;
/// A lifetime or an age below this is stored as it is, and any other as a difference from the last.
const NEAR: i64 = 64;
/// Older items count as new, which bounds the work.
const REMEMBERED: usize = 4096;
const LATEST: Time = limits::EVENTS * TICK;

/// A device's workload as it was recorded, before anything is inferred or added.
pub struct Snapshot {
    pub draft: Draft,
    pub extent: Extent,
    pub compared_with: Vec<u64>,
    pub tie_break: TieBreak,
}

#[derive(Serialize, Deserialize)]
struct Blocks {
    model: Model,
    batch: u64,
    compared_with: Vec<u64>,
    /// Segments' addresses in MiB, if ties go by them.
    addresses: Option<Vec<u64>>,
    extent: Extent,
    step_starts: Vec<u64>,
    cache_emptied: Vec<u64>,
    kinds: Column<Kind>,
    shapes: Column<Shape>,
    parts: Vec<i64>,
    births: Vec<u64>,
    /// 0 for never, an odd number for a short life, and an even one for a long.
    deaths: Vec<i64>,
    /// A block's index, its bytes, and for how many quarter ticks it awaits another stream.
    exceptions: Vec<(u32, u64, u64)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Kind {
    traits: u64,
    phase: Phase,
    role: Role,
    stream: u64,
    /// The best, the least and the most.
    powers: [u8; 3],
    is_scratch: bool,
}

#[derive(Serialize, Deserialize)]
struct Calls {
    /// The traits, how many blocks it made and read, and whether it has a forward call.
    kinds: Column<(u64, usize, usize, bool)>,
    /// Each input's dimensions, its share of its block, and whether it was cast.
    views: Column<(Vec<u64>, f64, bool)>,
    /// For each call: the blocks that it made and read, and its forward call, as [`Cursors`] code them.
    indexes: Vec<i64>,
}

/// An index is stored as its distance from the last of its kind, times four, plus that kind.
#[derive(Default)]
struct Cursors([i64; 4]);

impl Cursors {
    const MADE: usize = 0;
    const WEIGHT: usize = 1;
    const SAVED: usize = 2;
    const CALL: usize = 3;

    fn code(&mut self, index: usize, kind: usize) -> i64 {
        4 * (index as i64 - std::mem::replace(&mut self.0[kind], index as i64)) + kind as i64
    }

    fn index(&mut self, code: i64, count: usize) -> Option<usize> {
        let last = &mut self.0[(code & 3) as usize];
        *last = last.checked_add(code >> 2)?;
        usize::try_from(*last).ok().filter(|&index| index < count)
    }
}

/// Each item is 0 for the next of `new`, or else its place among the most recently used.
#[derive(Serialize, Deserialize)]
struct Column<T> {
    new: Vec<T>,
    places: Vec<u16>,
}

impl<T: PartialEq> Column<T> {
    fn pack(items: impl Iterator<Item = T>) -> Self {
        let (mut column, mut recent) =
            (Column { new: Vec::new(), places: Vec::new() }, Vec::<usize>::new());
        for item in items {
            let place =
                recent.iter().rev().take(REMEMBERED).position(|&index| column.new[index] == item);
            column.places.push(place.map_or(0, |place| place as u16 + 1));
            let index =
                place.map_or(column.new.len(), |place| recent.remove(recent.len() - 1 - place));
            column.new.extend(place.is_none().then_some(item));
            recent.push(index);
        }
        column
    }

    /// Each item's index in `new`.
    fn indexes(&self) -> Option<Vec<usize>> {
        let mut recent = Vec::new();
        let index = |&place: &u16| {
            let index = match usize::from(place) {
                0 => Some(recent.len()).filter(|&next| next < self.new.len())?,
                place => {
                    recent.remove(recent.len().checked_sub(place).filter(|_| place <= REMEMBERED)?)
                }
            };
            recent.push(index);
            Some(index)
        };
        self.places.iter().map(index).collect()
    }
}

fn gaps(times: impl Iterator<Item = Time>) -> Vec<u64> {
    let mut last = 0;
    times.map(|time| (time - std::mem::replace(&mut last, time)) / TICK).collect()
}

fn times(gaps: &[u64]) -> Option<Vec<Time>> {
    let mut time = 0u64;
    let next = |gap: &u64| {
        time = time.checked_add(gap.checked_mul(TICK)?).filter(|&time| time <= LATEST)?;
        Some(time)
    };
    gaps.iter().map(next).collect()
}

/// With its calls, and then without them.
pub fn pack(snapshot: Snapshot) -> Vec<Fact> {
    let (blocks, Draft { blocks: all, calls, .. }) = (pack_blocks(&snapshot), &snapshot.draft);
    let fact = |calls: &[Call]| {
        let bytes = postcard::to_stdvec(&(&blocks, pack_calls(calls, all)));
        Fact::Workload { version: VERSION, bytes: bytes.expect("plain data always serializes") }
    };
    vec![fact(calls), fact(&[])]
}

fn pack_blocks(Snapshot { draft, extent, compared_with, tie_break }: &Snapshot) -> Blocks {
    let kind = |block: &Block| {
        let (Scaling { least, best, most, is_scratch, .. }, origin) = (block.scaling, block.origin);
        let (traits, powers) = (origin.traits.as_u64(), [best, least, most]);
        Kind {
            traits,
            phase: origin.phase,
            role: block.role,
            stream: block.stream,
            powers,
            is_scratch,
        }
    };
    let shape = |it: &Block| Shape {
        requested: it.bytes as u64,
        dims: it.dims.as_deref().map(Vec::from),
        dtype: it.dtype,
    };
    let (mut last_part, mut last_death) = (0, 0);
    let part = |it: &Block| {
        i64::from(it.origin.part) - std::mem::replace(&mut last_part, it.origin.part.into())
    };
    let death = |block: &Block| {
        let [born, died] = [block.born, block.died].map(|time| (time / TICK) as i64);
        match died - born {
            _ if block.died == NEVER => 0,
            life @ ..NEAR => 2 * life + 1,
            _ => {
                let later = died - std::mem::replace(&mut last_death, died);
                2 * (later + i64::from(later >= 0))
            }
        }
    };
    let awaiting = draft.blocks.iter().zip(0..).filter(|(block, _)| block.reusable > block.died);
    Blocks {
        model: draft.model.clone(),
        batch: draft.batch,
        compared_with: compared_with.clone(),
        addresses: match tie_break {
            TieBreak::LowestAddress(all) => Some(all.iter().map(|address| address >> 20).collect()),
            TieBreak::OldestSegment => None,
        },
        extent: *extent,
        step_starts: gaps(draft.steps.iter().map(|step| step.start)),
        cache_emptied: gaps(draft.cache_emptied.iter().copied()),
        kinds: Column::pack(draft.blocks.iter().map(kind)),
        shapes: Column::pack(draft.blocks.iter().map(shape)),
        parts: draft.blocks.iter().map(part).collect(),
        births: gaps(draft.blocks.iter().map(|block| block.born)),
        deaths: draft.blocks.iter().map(death).collect(),
        exceptions: awaiting
            .map(|(it, id)| (id, it.bytes as u64, (it.reusable - it.died) / TICK * 4))
            .collect(),
    }
}

fn pack_calls(calls: &[Call], blocks: &[Block]) -> Calls {
    let (mut cursors, mut indexes) = (Cursors::default(), Vec::new());
    for call in calls {
        indexes.extend(call.made.iter().map(|&id| cursors.code(id, Cursors::MADE)));
        for &Input { block, .. } in &call.inputs {
            let kind = match blocks[block].role.is_state() {
                true => Cursors::WEIGHT,
                false if (cursors.0[Cursors::MADE] - block as i64).abs() < NEAR => Cursors::MADE,
                false => Cursors::SAVED,
            };
            indexes.push(cursors.code(block, kind));
        }
        indexes.extend(call.forward.map(|id| cursors.code(id, Cursors::CALL)));
    }
    let kind = |it: &Call| {
        ((it.origin.traits - PLACE).as_u64(), it.made.len(), it.inputs.len(), it.forward.is_some())
    };
    let inputs = calls.iter().flat_map(|call| &call.inputs);
    let views = inputs.map(|it| (it.dims.to_vec(), it.share, it.was_cast));
    Calls { kinds: Column::pack(calls.iter().map(kind)), views: Column::pack(views), indexes }
}

/// `None` if the trace stores none. It comes from a stranger, so every index and size is checked.
pub fn unpack(trace: &Trace) -> Option<Result<Snapshot>> {
    let snapshot = trace.facts.iter().rev().find_map(|fact| match fact {
        Fact::Projection(bytes) => Some(from_version_1(bytes)),
        Fact::Workload { version: VERSION, bytes } => Some(from_version_2(bytes)),
        _ => None,
    })?;
    Some(snapshot.ok_or(Error::Damaged("its projection does not parse")))
}

/// Version 1 has one bit for all of attention's operators, and none for what the graph freed.
fn from_version_1(bytes: &[u8]) -> Option<Snapshot> {
    const ADDS: u64 = 1 << 6;
    const ATTENTION: u64 = 1 << 7;
    let mut blocks: Blocks = postcard::from_bytes(bytes).ok()?;
    for kind in &mut blocks.kinds.new {
        let mut traits = Traits::from_u64_truncated(kind.traits);
        if kind.traits & ATTENTION != 0 && !traits.contains(Trait::Attends) {
            let saves_result = traits.contains(Trait::SavesResult);
            traits.insert(if saves_result { Trait::IsSoftmax } else { Trait::MultipliesMatrices });
        }
        traits.extend((kind.traits & ADDS != 0).then_some(Trait::IsAdditive));
        let is_saved = kind.role == Role::Activations && !traits.contains(Trait::Grows);
        traits.extend(is_saved.then_some(Trait::IsFreedByGraph));
        kind.traits = traits.as_u64();
    }
    unpack_blocks(blocks)
}

fn from_version_2(bytes: &[u8]) -> Option<Snapshot> {
    let (blocks, calls): (Blocks, Calls) = postcard::from_bytes(bytes).ok()?;
    let mut snapshot = unpack_blocks(blocks)?;
    let is_sound =
        |(dims, share, _): &(Vec<u64>, f64, bool)| are_sound(dims) && (0.0..1e18).contains(share);
    (calls.views.new.iter().all(is_sound) && calls.views.places.len() <= 2 * MOST_BLOCKS)
        .then_some(())?;
    let all_dims: Vec<Rc<[u64]>> = calls.views.new.iter().map(|it| it.0[..].into()).collect();
    let (draft, mut cursors) = (&mut snapshot.draft, Cursors::default());
    let (mut views, mut codes) = (calls.views.indexes()?.into_iter(), calls.indexes.into_iter());
    for kind in calls.kinds.indexes()? {
        let ((traits, made, inputs, has_forward), mut call) =
            (calls.kinds.new[kind], Call::default());
        let mut next = |count: usize| cursors.index(codes.next()?, count);
        for _ in 0..made {
            call.made.push(next(draft.blocks.len())?);
        }
        for _ in 0..inputs {
            let view = views.next()?;
            let (_, share, was_cast) = calls.views.new[view];
            call.inputs.push(Input {
                block: next(draft.blocks.len())?,
                dims: all_dims[view].clone(),
                share,
                was_cast,
            });
        }
        call.forward = if has_forward { Some(next(draft.calls.len())?) } else { None };
        calls::append(draft, Traits::from_u64_truncated(traits), call)?;
    }
    Some(snapshot)
}

fn are_sound(dims: &[u64]) -> bool {
    dims.len() <= limits::DIMENSIONS && dims.iter().all(|&dim| dim <= 1 << 60)
}

fn unpack_blocks(stored: Blocks) -> Option<Snapshot> {
    let (kinds, shapes, births) =
        (stored.kinds.indexes()?, stored.shapes.indexes()?, times(&stored.births)?);
    let dims = stored.shapes.new.iter().filter_map(|shape| shape.dims.as_ref());
    let is_sound = births.len().max(stored.step_starts.len()) <= MOST_BLOCKS
        && births.first() != Some(&0)
        && [kinds.len(), shapes.len(), stored.parts.len(), stored.deaths.len()]
            == [births.len(); 4]
        && dims.chain(&stored.model.shapes).all(|dims| are_sound(dims))
        && stored
            .kinds
            .new
            .iter()
            .all(|kind| kind.powers.iter().all(|&power| power <= HIGHEST_POWER));
    is_sound.then_some(())?;
    let mut draft = Draft {
        steps: times(&stored.step_starts)?
            .into_iter()
            .map(|start| Step { start, ..Step::default() })
            .collect(),
        cache_emptied: times(&stored.cache_emptied)?,
        batch: stored.batch,
        model: stored.model,
        ..Draft::default()
    };
    let (mut part, mut last_death) = (0i64, 0i64);
    for (id, &born) in births.iter().enumerate() {
        let Kind { traits, phase, role, stream, powers: [best, least, most], is_scratch } =
            stored.kinds.new[kinds[id]];
        let time = |ticks: i64| {
            u64::try_from(ticks).ok()?.checked_mul(TICK).filter(|it| (born..=LATEST).contains(it))
        };
        let died = match stored.deaths[id] {
            0 => NEVER,
            odd if odd & 1 == 1 => time(((born / TICK) as i64).checked_add(odd >> 1)?)?,
            even => {
                last_death = last_death.checked_add(even / 2 - i64::from(even > 0))?;
                time(last_death)?
            }
        };
        part = part.checked_add(stored.parts[id])?;
        let (shape, traits) = (&stored.shapes.new[shapes[id]], Traits::from_u64_truncated(traits));
        let step = draft.steps.partition_point(|step| step.start < born).checked_sub(1);
        draft.add(Block {
            bytes: shape.requested as f64,
            dtype: shape.dtype,
            dims: shape.dims.as_deref().map(Into::into),
            scaling: Scaling { is_scratch, ..Scaling::between(least, best, most) },
            origin: Origin {
                traits,
                part: part.try_into().ok()?,
                phase,
                step,
                ..Origin::default()
            },
            role,
            stream,
            born,
            died,
            ..Block::default()
        });
    }
    for (id, bytes, awaits) in stored.exceptions {
        let block = draft.blocks.get_mut(id as usize)?;
        let reusable = block.died.saturating_add((awaits / 4).saturating_mul(TICK));
        block.bytes = bytes as f64;
        block.reusable = if awaits == 0 {
            0
        } else if reusable > LATEST {
            NEVER
        } else {
            reusable
        };
    }
    let addresses = stored.addresses.map(|all| all.iter().map(|address| address << 20).collect());
    let tie_break = addresses.map_or(TieBreak::OldestSegment, TieBreak::LowestAddress);
    Some(Snapshot { draft, extent: stored.extent, compared_with: stored.compared_with, tie_break })
}
