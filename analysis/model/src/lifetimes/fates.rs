//! How each block ended, in two bits.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use strum::FromRepr;
use whyoom_trace::{Block, BlockId, Phase};

use super::clock::{Clock, Scope};
use crate::{ledger::Ledger, sites::Sites};

/// Fates are kept for this many blocks, which takes 128 MiB.
const MOST_BLOCKS: u64 = 1 << 29;
/// Copies of the fates share each stretch until it changes, so a stretch has at most this many bytes.
const LONGEST_STRETCH: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, Debug, FromRepr)]
#[repr(u8)]
pub enum Fate {
    /// The block is still alive at the end of the run.
    Alive,
    /// The block was freed in none of the ways below: it was a temporary.
    Passing,
    /// The block was made before a backward call and freed during it: autograd had saved it.
    Saved,
    /// The block outlived the backward call or optimizer step that made it.
    Kept,
}

/// The fates of blocks with successive ids, four to a byte. A gap in the trace starts a new
/// stretch.
#[derive(Clone)]
struct Stretch {
    first: BlockId,
    bits: Rc<Vec<u8>>,
}

#[derive(Clone, Default)]
pub struct Fates {
    stretches: Vec<Stretch>,
    /// The fates of blocks that are in no stretch, as they are known only from a span's checkpoint.
    others: FxHashMap<BlockId, Fate>,
    /// If the run ends inside a backward call or an optimizer step, that scope's first block. Later
    /// blocks are alive at the end without having outlived it.
    pub unfinished_from: Option<BlockId>,
}

impl Fates {
    /// The stretch, the byte in it, and the shift of the block's two bits.
    #[inline]
    fn locate(&self, id: BlockId) -> Option<(usize, usize, u64)> {
        let stretch = match self.stretches.last()? {
            newest if newest.first <= id => self.stretches.len() - 1,
            _ => self.stretches.partition_point(|one| one.first <= id).checked_sub(1)?,
        };
        let offset = id.0 - self.stretches[stretch].first.0;
        let is_inside = offset / 4 < self.stretches[stretch].bits.len() as u64;
        is_inside.then_some((stretch, (offset / 4) as usize, offset % 4 * 2))
    }

    /// `None` for a block beyond those whose fates are kept.
    #[inline]
    pub fn of(&self, id: BlockId) -> Option<Fate> {
        match self.locate(id) {
            Some((stretch, at, shift)) => {
                Fate::from_repr(self.stretches[stretch].bits[at] >> shift & 3)
            }
            None => {
                (id.0 < MOST_BLOCKS).then(|| self.others.get(&id).copied().unwrap_or(Fate::Alive))
            }
        }
    }

    #[inline]
    fn set(&mut self, id: BlockId, fate: Fate) {
        match self.locate(id) {
            Some((stretch, at, shift)) => {
                Rc::make_mut(&mut self.stretches[stretch].bits)[at] |= (fate as u8) << shift
            }
            None if id.0 < MOST_BLOCKS => drop(self.others.insert(id, fate)),
            None => {}
        }
    }
}

#[derive(Clone, Default)]
pub struct FateWatcher {
    fates: Fates,
    /// Blocks of a backward call that were freed since its last allocation, in a trace that does
    /// not say when the call ends. They are its temporaries, or gradients that `zero_grad()`
    /// cleared after it. The next allocation decides.
    undecided: Vec<BlockId>,
}

impl FateWatcher {
    pub fn restart(&mut self, ledger: &Ledger) {
        self.fates.stretches.retain(|earlier| earlier.first < ledger.next_block);
        self.fates.stretches.push(Stretch { first: ledger.next_block, bits: Rc::default() });
    }

    #[inline(always)]
    pub fn alloc(&mut self, block: &Block, clock: &Clock, scope_ended: bool) {
        if let Some(last) = self.fates.stretches.last_mut()
            && block.id.0.wrapping_sub(last.first.0).is_multiple_of(4)
            && block.id.0 < MOST_BLOCKS
        {
            match last.bits.len() < LONGEST_STRETCH {
                true => Rc::make_mut(&mut last.bits).push(0),
                false => {
                    self.fates.stretches.push(Stretch { first: block.id, bits: vec![0].into() })
                }
            }
        }
        if !self.undecided.is_empty() {
            // If the next allocation is the optimizer's or still backward's, they were temporaries:
            // gradients are not cleared before the optimizer has used them.
            let were_cleared = scope_ended && clock.scope.is_none();
            self.decide(if were_cleared { Fate::Kept } else { Fate::Passing });
        }
    }

    fn decide(&mut self, fate: Fate) {
        self.undecided.drain(..).for_each(|id| self.fates.set(id, fate));
    }

    #[inline(always)]
    pub fn free(&mut self, sites: &Sites, block: &Block, clock: &Clock) -> Fate {
        let phase = sites[block.site].phase;
        let fate = match (phase, clock.scope) {
            (
                Phase::Backward,
                Some(Scope { phase: Phase::Backward, first_block, is_noted: false }),
            ) if block.id >= first_block => {
                self.undecided.push(block.id);
                return Fate::Passing;
            }
            (_, Some(scope)) if scope.phase == phase && block.id >= scope.first_block => {
                Fate::Passing
            }
            (Phase::Backward | Phase::Optimizer, _) => Fate::Kept,
            (_, Some(Scope { phase: Phase::Backward, .. })) => Fate::Saved,
            _ => Fate::Passing,
        };
        self.fates.set(block.id, fate);
        fate
    }

    pub fn finish(mut self, clock: &Clock) -> Fates {
        self.decide(Fate::Passing);
        let unfinished = clock.scope.filter(|scope| scope.is_noted);
        Fates { unfinished_from: unfinished.map(|scope| scope.first_block), ..self.fates }
    }
}
