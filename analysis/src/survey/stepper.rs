//! Tells where each step starts, given the run's [`Rhythm`].

use rustc_hash::FxHashMap;
use whyoom_trace::{Phase, SiteId};

use crate::{
    catalog::Catalog,
    rhythm::{Jump, Rhythm, Succession},
};

#[derive(Clone, Copy)]
pub struct Boundary {
    /// Whether it is a round of the training loop.
    pub trains: bool,
    pub new_epoch: bool,
}

/// What going from one site to the next means.
#[derive(Clone, Copy, Default)]
struct Move {
    /// A bit for each loop whose round it ends.
    ends: u8,
    /// The loop that the later site is in.
    enters: Option<u8>,
    /// It leaves the training loop, or starts another pass over a DataLoader.
    ends_epoch: bool,
}

pub struct Stepper<'a> {
    catalog: &'a Catalog,
    rhythm: &'a Rhythm,
    succession: Succession,
    moves: FxHashMap<(SiteId, SiteId), Move>,
    /// By site: its last move, which is nearly always its next.
    usual: Vec<Option<(SiteId, Move)>>,
    ended: u8,
    epoch_ended: bool,
    last_trained: Option<bool>,
}

impl<'a> Stepper<'a> {
    pub fn new(catalog: &'a Catalog, rhythm: &'a Rhythm) -> Self {
        Stepper {
            catalog,
            rhythm,
            succession: Succession::new(catalog.tables()),
            moves: FxHashMap::default(),
            usual: vec![None; catalog.tables().sites.len()],
            ended: u8::MAX,
            epoch_ended: false,
            last_trained: None,
        }
    }

    /// Whether a step starts with this visit to `site`.
    #[inline(always)]
    pub fn visit(&mut self, site: SiteId, nodes: u32) -> Option<Boundary> {
        let before = self.succession.follow(site)?;
        let loops = match self.rhythm {
            Rhythm::Loops(loops) => loops,
            &Rhythm::Site { site: anchor, every_time } => {
                let starts = site == anchor && (every_time || before != site);
                return starts.then_some(Boundary { trains: false, new_epoch: false });
            }
            Rhythm::Once => return self.only_step(site, nodes),
        };
        if before == site {
            return None;
        }
        let step = match self.usual[site.index()] {
            Some((usual, step)) if usual == before => step,
            _ => self.learn(before, site),
        };
        self.ended |= step.ends;
        self.epoch_ended |= step.ends_epoch;
        let entered = step.enters.filter(|index| self.ended >> index & 1 == 1)?;
        self.ended &= !(1 << entered);
        let trains = loops[usize::from(entered)].trains;
        let last_trained = self.last_trained.replace(trains);
        let new_epoch =
            trains && (std::mem::take(&mut self.epoch_ended) || last_trained == Some(false));
        Some(Boundary { trains, new_epoch })
    }

    fn only_step(&mut self, site: SiteId, nodes: u32) -> Option<Boundary> {
        if self.last_trained.is_some() {
            return None;
        }
        let (catalog, site) = (self.catalog, self.catalog.tables().site(site));
        let works =
            site.phase == Phase::DataLoader || nodes > 0 || catalog.is_in_module(site.stack);
        self.last_trained =
            (works && !catalog.builds_model(site.stack)).then_some(site.grad_enabled);
        Some(Boundary { trains: self.last_trained?, new_epoch: false })
    }

    #[cold]
    fn learn(&mut self, before: SiteId, site: SiteId) -> Move {
        let (catalog, tables) = (self.catalog, self.catalog.tables());
        let Rhythm::Loops(loops) = self.rhythm else { return Move::default() };
        let step = *self.moves.entry((before, site)).or_insert_with(|| {
            let stack = tables.site(site).stack;
            let jump = Jump::between(tables, tables.site(before).stack, stack);
            let ended = loops
                .iter()
                .enumerate()
                .filter(|(_, one)| jump.is_some_and(|jump| jump.spans(tables, one.pivot)));
            let ends = ended.fold(0u8, |bits, (index, _)| bits | 1 << index);
            let enters = loops.iter().position(|one| one.body.spans(tables, stack));
            let training = loops.len() - 1;
            let leaves = loops[training].trains && ends >> training & 1 == 1 && enters.is_none();
            let is_loader = |at| tables.text(tables.frame(at).file).ends_with("dataloader.py");
            let new_pass = enters == Some(training)
                && tables
                    .ancestry(stack)
                    .any(|at| catalog.function(at) == "__iter__" && is_loader(at));
            Move { ends, enters: enters.map(|index| index as u8), ends_epoch: leaves || new_pass }
        });
        self.usual[site.index()] = Some((before, step));
        step
    }
}
