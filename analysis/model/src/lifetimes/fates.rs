//! How each block ended, in two bits.

use rustc_hash::FxHashMap;
use strum::FromRepr;
use whyoom_trace::{Block, BlockId, Phase};

use super::clock::{Clock, Scope};
use crate::{ledger::Ledger, sites::Sites};

/// 128 MiB of them. The fates of later blocks are not kept.
const MOST_BLOCKS: u64 = 1 << 29;

#[derive(Clone, Copy, PartialEq, Eq, Debug, FromRepr)]
#[repr(u8)]
pub enum Fate {
    /// It is still there at the end.
    Alive,
    Passing,
    /// A backward call that did not make it freed it.
    Saved,
    /// It outlived the backward call or optimizer step that made it.
    Kept,
}

/// The fates of successive blocks.
struct Stretch {
    first: BlockId,
    bits: Vec<u8>,
}

#[derive(Default)]
pub struct Fates {
    stretches: Vec<Stretch>,
    /// Of blocks that come from checkpoints.
    others: FxHashMap<BlockId, Fate>,
    /// The scope that the run ends in, whose blocks have not outlived it.
    pub unfinished_from: Option<BlockId>,
}

impl Fates {
    #[inline]
    fn locate(&self, id: BlockId) -> Option<(usize, usize, u64)> {
        let stretch = self.stretches.partition_point(|one| one.first <= id).checked_sub(1)?;
        let offset = id.0 - self.stretches[stretch].first.0;
        let is_inside = offset / 4 < self.stretches[stretch].bits.len() as u64;
        is_inside.then_some((stretch, (offset / 4) as usize, offset % 4 * 2))
    }

    /// `None` past [`MOST_BLOCKS`].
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
            Some((stretch, at, shift)) => self.stretches[stretch].bits[at] |= (fate as u8) << shift,
            None if id.0 < MOST_BLOCKS => drop(self.others.insert(id, fate)),
            None => {}
        }
    }
}

pub struct FateWatcher<'a> {
    sites: &'a Sites,
    fates: Fates,
    /// Freed since the last allocation of a backward call that may have ended, as by `zero_grad()`.
    undecided: Vec<BlockId>,
}

impl<'a> FateWatcher<'a> {
    pub fn new(sites: &'a Sites) -> Self {
        FateWatcher { sites, fates: Fates::default(), undecided: Vec::new() }
    }

    pub fn restart(&mut self, ledger: &Ledger) {
        self.fates.stretches.retain(|earlier| earlier.first < ledger.next_block);
        self.fates.stretches.push(Stretch { first: ledger.next_block, bits: Vec::new() });
    }

    #[inline(always)]
    pub fn alloc(&mut self, block: &Block, clock: &Clock, scope_ended: bool) {
        if let Some(last) = self.fates.stretches.last_mut()
            && block.id.0.wrapping_sub(last.first.0).is_multiple_of(4)
            && block.id.0 < MOST_BLOCKS
        {
            last.bits.push(0);
        }
        if !self.undecided.is_empty() {
            // Gradients are cleared after the optimizer has used them, and not before.
            let were_cleared = scope_ended && clock.scope.is_none();
            self.decide(if were_cleared { Fate::Kept } else { Fate::Passing });
        }
    }

    fn decide(&mut self, fate: Fate) {
        self.undecided.drain(..).for_each(|id| self.fates.set(id, fate));
    }

    #[inline(always)]
    pub fn free(&mut self, block: &Block, clock: &Clock) -> Fate {
        let phase = self.sites[block.site].phase;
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
