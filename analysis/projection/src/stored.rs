//! The plan in a form that fits a forum post: numbers alone, in columns that repeat.
//!
//! Layers repeat, and so do steps. A block's kind is given by how recently it was last used, and
//! its death by the one before it, so that the repeats are the same bytes, which then compress.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::Role;
use whyoom_trace::{Error, Phase, Result, Shape, SiteId, limits};

use crate::{
    allocator::TieBreak,
    maker::Traits,
    model::Model,
    plan::{MOST_BLOCKS, NEVER, Plan, Planned, TICK, Time},
    scaling::Scaling,
};

/// A block that lives for fewer ticks is given its own lifetime.
const SHORT_LIFE: i64 = 64;
/// Older items count as new, which bounds the work.
const REMEMBERED: usize = 4096;

/// Released posts hold this, and postcard is not self-describing: it never changes.
#[derive(Serialize, Deserialize)]
struct Stored {
    model: Model,
    batch: u64,
    paired_with: Vec<u64>,
    /// Segments' addresses in MiB, if ties go by them.
    addresses: Option<Vec<u64>>,
    is_whole_run: bool,
    is_cut: bool,
    has_trials: bool,
    step_starts: Vec<u64>,
    cache_emptied: Vec<u64>,
    kinds: Column<Kind>,
    shapes: Column<Shape>,
    segments: Vec<i64>,
    births: Vec<u64>,
    /// 0 for never, an odd number for a short life, and an even one for a long.
    deaths: Vec<i64>,
    /// A block's index, its bytes if they are not its shape's, and how long it awaits a stream.
    exceptions: Vec<(u32, u64, u64)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Kind {
    traits: u32,
    phase: Phase,
    role: Role,
    stream: u64,
    /// The guess, the least and the most.
    powers: [u8; 3],
    is_scratch: bool,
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
        time = time.checked_add(gap.checked_mul(TICK)?).filter(|&time| time <= limits::EVENTS)?;
        Some(time)
    };
    gaps.iter().map(next).collect()
}

pub fn pack(parts: &Unpacked) -> Vec<u8> {
    let (plan, blocks) = (&parts.plan, &parts.plan.blocks);
    let kind = |block: &Planned| {
        let Scaling { guess, least, most, is_scratch } = parts.scalings[block.origin];
        Kind {
            traits: block.traits.0,
            phase: block.phase,
            role: block.role,
            stream: block.stream,
            powers: [guess, least, most],
            is_scratch,
        }
    };
    let (mut last_segment, mut last_death) = (0, 0);
    let death = |block: &Planned| {
        let [born, died] = [block.born, block.died].map(|time| (time / TICK) as i64);
        match died - born {
            _ if block.died == NEVER => 0,
            life @ ..SHORT_LIFE => 2 * life + 1,
            _ => {
                let later = died - std::mem::replace(&mut last_death, died);
                2 * (later + i64::from(later >= 0))
            }
        }
    };
    let is_exception =
        |block: &&Planned| block.awaits > 0 || block.bytes as u64 != plan.shape(block).requested;
    let stored = Stored {
        model: plan.model.clone(),
        batch: parts.batch,
        paired_with: parts.paired_with.clone(),
        addresses: match &parts.tie_break {
            TieBreak::LowestAddress(addresses) => {
                Some(addresses.iter().map(|address| address >> 20).collect())
            }
            TieBreak::OldestSegment => None,
        },
        is_whole_run: plan.is_whole_run,
        is_cut: plan.is_cut,
        has_trials: plan.has_trials,
        step_starts: gaps(plan.step_starts.iter().copied()),
        cache_emptied: gaps(plan.cache_emptied.iter().copied()),
        kinds: Column::pack(blocks.iter().map(kind)),
        shapes: Column::pack(blocks.iter().map(|block| plan.shape(block).clone())),
        segments: blocks
            .iter()
            .map(|block| {
                i64::from(block.segment)
                    - std::mem::replace(&mut last_segment, block.segment.into())
            })
            .collect(),
        births: gaps(blocks.iter().map(|block| block.born)),
        deaths: blocks.iter().map(death).collect(),
        exceptions: blocks
            .iter()
            .filter(is_exception)
            .map(|block| (block.origin as u32, block.bytes as u64, block.awaits))
            .collect(),
    };
    postcard::to_stdvec(&stored).expect("plain data always serializes")
}

pub struct Unpacked {
    pub plan: Plan,
    /// The batch size that the scalings are for.
    pub batch: u64,
    pub scalings: Vec<Scaling>,
    pub paired_with: Vec<u64>,
    pub tie_break: TieBreak,
}

/// It comes from a stranger, so every index and size is checked.
pub fn unpack(bytes: &[u8]) -> Result<Unpacked> {
    postcard::from_bytes(bytes)
        .ok()
        .and_then(checked)
        .ok_or(Error::Damaged("its projection does not parse"))
}

fn checked(stored: Stored) -> Option<Unpacked> {
    let count = stored.births.len();
    let lengths = [
        stored.kinds.places.len(),
        stored.shapes.places.len(),
        stored.segments.len(),
        stored.deaths.len(),
    ];
    let dims = stored
        .shapes
        .new
        .iter()
        .filter_map(|shape| shape.dims.as_ref())
        .chain(&stored.model.shapes);
    let sizes = stored
        .shapes
        .new
        .iter()
        .map(|shape| shape.requested)
        .chain(dims.clone().flatten().copied());
    let is_sound = count <= MOST_BLOCKS
        && lengths == [count; 4]
        && dims.clone().all(|dims| dims.len() <= limits::DIMENSIONS)
        && sizes.chain(stored.exceptions.iter().map(|one| one.1)).all(|size| size <= 1 << 60)
        && stored.kinds.new.iter().all(|kind| kind.powers.iter().all(|&power| power <= 2));
    is_sound.then_some(())?;
    let (kinds, shapes, births) =
        (stored.kinds.indexes()?, stored.shapes.indexes()?, times(&stored.births)?);
    let step_starts = times(&stored.step_starts)?;
    let (mut blocks, mut scalings, mut segment, mut last_death) =
        (Vec::new(), Vec::new(), 0i64, 0i64);
    for (origin, &born) in births.iter().enumerate() {
        let Kind { traits, phase, role, stream, powers: [guess, least, most], is_scratch } =
            stored.kinds.new[kinds[origin]];
        let died = match stored.deaths[origin] {
            0 => None,
            odd if odd & 1 == 1 => Some(((born / TICK) as i64).checked_add(odd >> 1)?),
            even => {
                last_death = last_death.checked_add(even / 2 - i64::from(even > 0))?;
                Some(last_death)
            }
        };
        let died = died.map_or(Some(NEVER), |died| {
            u64::try_from(died)
                .ok()?
                .checked_mul(TICK)
                .filter(|died| (born..=limits::EVENTS).contains(died))
        })?;
        segment = segment.checked_add(stored.segments[origin])?;
        scalings.push(Scaling { guess, least, most, is_scratch });
        blocks.push(Planned {
            site: SiteId::NONE,
            shape: shapes[origin] as u32,
            traits: Traits(traits),
            segment: segment.try_into().ok()?,
            phase,
            role,
            stream,
            bytes: stored.shapes.new[shapes[origin]].requested as f64,
            doubt: 0.0,
            born: Some(born).filter(|&born| born > 0)?,
            died,
            awaits: 0,
            step: step_starts.partition_point(|&start| start < born).checked_sub(1),
            origin,
        });
    }
    for &(index, bytes, awaits) in &stored.exceptions {
        let block = blocks.get_mut(index as usize)?;
        (block.bytes, block.awaits) = (bytes as f64, awaits);
    }
    let addresses = stored.addresses.map(|all| all.iter().map(|address| address << 20).collect());
    let plan = Plan {
        blocks,
        shapes: stored.shapes.new,
        model: stored.model,
        step_starts,
        cache_emptied: times(&stored.cache_emptied)?,
        is_whole_run: stored.is_whole_run,
        is_cut: stored.is_cut,
        has_trials: stored.has_trials,
        ..Plan::default()
    };
    let tie_break = addresses.map_or(TieBreak::OldestSegment, TieBreak::LowestAddress);
    Some(Unpacked {
        plan,
        batch: stored.batch,
        scalings,
        paired_with: stored.paired_with,
        tie_break,
    })
}
