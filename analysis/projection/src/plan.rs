//! The part of a run that is replayed: its set-up, its first steps and its worst.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_model::{
    digest::{Growth, Role},
    ledger::{self, Change},
    lifetimes::DeviceLife,
    run::Run,
};
use whyoom_rules::Kind;
use whyoom_semantics::Activity;
use whyoom_trace::{
    Awaiting, Block, BlockId, Device, Note, Phase, Position, Result, Shape, ShapeId, SiteId,
    TensorKind,
};

use crate::{
    maker::{self, Trait, Traits},
    model::Model,
};

/// A run this short is replayed whole.
const SHORT_RUN: u64 = 60_000;
/// Bounds the memory of a plan when one step is endless.
pub const MOST_BLOCKS: usize = 1_000_000;

/// The order of a plan's events. Recorded ones leave room for a lever's own between them.
pub type Time = u64;
pub const TICK: Time = 4;
pub const NEVER: Time = Time::MAX;

#[derive(Clone, Copy, Debug)]
pub struct Planned {
    /// Only for what needs names. A plan that was shared has none.
    pub site: SiteId,
    /// Its index in [`Plan::shapes`].
    pub shape: u32,
    pub traits: Traits,
    /// The same number for blocks of one top-level part of the model, and 0 outside any.
    pub segment: u32,
    pub phase: Phase,
    pub role: Role,
    pub stream: u64,
    pub bytes: f64,
    /// How many more it may stand for, in a step that was not finished.
    pub doubt: f64,
    pub born: Time,
    pub died: Time,
    /// For how long after that another stream still has it.
    pub awaits: Time,
    /// Its index in [`Plan::step_starts`], or `None` in the set-up.
    pub step: Option<usize>,
    /// Its index among the recorded blocks. A lever's own blocks have their model's.
    pub origin: usize,
}

impl Planned {
    pub fn is(&self, wanted: Trait) -> bool {
        self.traits.has(wanted)
    }

    pub fn resize(&mut self, factor: f64) {
        self.bytes *= factor;
        self.doubt *= factor;
    }
}

#[derive(Clone, Default)]
pub struct Plan {
    /// In the order of their births.
    pub blocks: Vec<Planned>,
    pub shapes: Vec<Shape>,
    pub model: Model,
    pub step_starts: Vec<Time>,
    pub cache_emptied: Vec<Time>,
    pub segment_addresses: Vec<u64>,
    pub is_whole_run: bool,
    /// It reached [`MOST_BLOCKS`].
    pub is_cut: bool,
    /// The workspaces of cuDNN's trials have been given no bytes.
    pub has_trials: bool,
    pub end: Time,
}

impl Plan {
    pub fn new(run: &Run, device: Device, windows: &[Range<Position>]) -> Result<Plan> {
        let is_whole_run = !run.is_thinned && windows.first() == Some(&(0..run.digest.end));
        let mut planner = Planner {
            run,
            device,
            plan: Plan { is_whole_run, ..Plan::default() },
            alive: FxHashMap::default(),
            freed: FxHashMap::default(),
            addresses: Vec::new(),
            last_workspace: None,
            emptied_after: FxHashSet::default(),
            step: None,
            leaks: maker::leaks(run),
            sites: FxHashMap::default(),
            segments: FxHashMap::default(),
            shapes: FxHashMap::default(),
        };
        for window in windows {
            ledger::replay(run.trace(), window.clone(), |position, change, ledger| {
                planner.visit(position, change, ledger)
            })?;
        }
        planner.leave_out_trials();
        let forward = planner.plan.blocks.iter().filter(|block| block.phase == Phase::Forward);
        Ok(Plan { model: Model::of(run, forward.map(|block| block.site)), ..planner.plan })
    }

    pub fn shape(&self, block: &Planned) -> &Shape {
        &self.shapes[block.shape as usize]
    }

    /// Of parameters, whether a search named them or their blocks show them.
    pub fn parameter_shapes(&self) -> impl Iterator<Item = &[u64]> {
        let blocks = self.blocks.iter().filter(|block| block.role == Role::Parameters);
        blocks
            .filter_map(|block| self.shape(block).dims.as_deref())
            .chain(self.model.shapes.iter().map(Vec::as_slice))
    }

    pub fn widths(&self) -> FxHashSet<u64> {
        self.parameter_shapes().flatten().copied().filter(|&dim| dim != 1).collect()
    }

    /// When the step that a block was born in ends.
    pub fn step_end(&self, block: &Planned) -> Time {
        if block.is(Trait::IsLeftOver) {
            return block.born;
        }
        self.step_starts.get(block.step.map_or(0, |step| step + 1)).copied().unwrap_or(NEVER)
    }

    pub fn schedule(&self, blocks: &[Planned]) -> Vec<Action> {
        let lives = blocks.iter().enumerate().flat_map(|(index, block)| {
            let died = block.died.max(block.born + 1);
            let done = if block.awaits > 0 { died.saturating_add(block.awaits) } else { NEVER };
            [
                (block.born, Action::Allocate(index as u32)),
                (died, Action::Free(index as u32)),
                (done, Action::StreamIsDone(index as u32)),
            ]
        });
        let mut timed: Vec<_> = lives
            .chain(self.cache_emptied.iter().map(|&time| (time, Action::EmptyCache)))
            .filter(|one| one.0 != NEVER)
            .collect();
        timed.sort_unstable();
        timed.into_iter().map(|(_, action)| action).collect()
    }
}

/// At the same time, frees come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Free(u32),
    StreamIsDone(u32),
    EmptyCache,
    Allocate(u32),
}

/// The stretches of a run that show what it needs, in order.
pub fn windows(run: &Run, life: &DeviceLife) -> Vec<Range<Position>> {
    let (steps, end) = (&life.steps, run.trace().end());
    let Some(opening) = steps.first.last().filter(|_| life.events > SHORT_RUN) else {
        return std::iter::once(0..end).collect();
    };
    let failed = steps.last.filter(|_| life.failures.count > 0);
    let first_training = steps.samples[1].steps.iter().take(2);
    let chosen = steps
        .first_evaluation
        .iter()
        .chain(first_training)
        .chain(&steps.steepest)
        .chain(&steps.highest)
        .chain(&failed);
    merged(chosen.map(|step| step.start..step.end).chain(std::iter::once(0..opening.end)).collect())
}

/// In order, with those that touch made one.
pub fn merged(mut all: Vec<Range<Position>>) -> Vec<Range<Position>> {
    all.sort_by_key(|window| window.start);
    let mut merged: Vec<Range<Position>> = Vec::new();
    for window in all {
        match merged.last_mut() {
            Some(last) if window.start <= last.end => last.end = last.end.max(window.end),
            _ => merged.push(window),
        }
    }
    merged
}

struct Planner<'a> {
    run: &'a Run,
    device: Device,
    plan: Plan,
    alive: FxHashMap<BlockId, usize>,
    /// The block that was last freed at each address, and each block's address.
    freed: FxHashMap<u64, usize>,
    addresses: Vec<u64>,
    /// A convolution's workspace, if it is the newest block.
    last_workspace: Option<usize>,
    /// Those right after which the program emptied the cache.
    emptied_after: FxHashSet<usize>,
    step: Option<u64>,
    leaks: Vec<(Kind, &'a Growth)>,
    sites: FxHashMap<SiteId, (Traits, u32)>,
    segments: FxHashMap<&'a str, u32>,
    shapes: FxHashMap<ShapeId, u32>,
}

impl Planner<'_> {
    fn visit(&mut self, position: Position, change: Change, ledger: &ledger::Ledger) {
        let (tables, device) = (self.run.stages.catalog.tables(), self.device);
        let is_ours = |site: SiteId| tables.site(site).device == device;
        let step = self.run.stages.steps.index_at(position);
        if std::mem::replace(&mut self.step, step) != step {
            let now = self.tick();
            self.plan.step_starts.push(now);
        }
        match change {
            Change::Alloc { block, .. } if is_ours(block.site) => {
                self.allocate(block, self.requested(&block), false)
            }
            Change::Free { block, .. } => self.free(block.id),
            Change::Note(Note::Reserve(segment)) if segment.device == self.device => {
                self.plan.segment_addresses.push(segment.address)
            }
            Change::Note(Note::Release { site, segment }) if segment.device == self.device => {
                self.release(site)
            }
            Change::Note(note @ Note::Extension { .. }) => note
                .awaiting()
                .filter(|it| it.device == device)
                .into_iter()
                .for_each(|it| self.wait(it)),
            // The request that killed the program is the last thing known about what it needed.
            Change::Note(Note::OutOfMemory { site, requested, .. })
                if is_ours(site) && self.is_fatal(position) =>
            {
                let oom = self
                    .run
                    .digest
                    .devices
                    .iter()
                    .find_map(|one| one.oom.as_ref().filter(|_| one.device == device));
                self.plan.shapes.push(oom.map(|oom| oom.shape.clone()).unwrap_or_default());
                self.shapes.insert(ShapeId::NONE, self.plan.shapes.len() as u32 - 1);
                self.allocate(
                    Block { id: BlockId(u64::MAX), site, ..Block::default() },
                    requested.min(whyoom_trace::limits::SIZE),
                    false,
                );
            }
            // Steps were skipped: catch up with what they freed and what they left.
            Change::Restart => {
                let mut gone: Vec<BlockId> =
                    self.alive.keys().copied().filter(|&id| ledger.get(id).is_none()).collect();
                gone.sort_unstable();
                let (now, blocks) = (self.plan.end, &mut self.plan.blocks);
                for (_, index) in self.freed.drain() {
                    blocks[index].awaits = blocks[index].awaits.min(now - blocks[index].died);
                }
                gone.into_iter().for_each(|id| self.free(id));
                for block in ledger.blocks_on(self.device) {
                    if !self.alive.contains_key(&block.id) {
                        self.allocate(block, self.requested(&block), true);
                    }
                }
            }
            _ => {}
        }
    }

    fn release(&mut self, site: SiteId) {
        if self.run.stages.sites[site].context.is_under(Activity::EmptiesCache) {
            let now = self.tick();
            self.plan.cache_emptied.push(now);
            self.emptied_after.extend(self.last_workspace);
        }
    }

    /// A trial of cuDNN's algorithms takes what is free, so no batch needs it. It is a workspace
    /// that a convolution does without when it comes again with the same result, or that of a
    /// warm-up which runs once and then empties the cache.
    fn leave_out_trials(&mut self) {
        let (mut results, mut last_steps) = (FxHashMap::default(), FxHashMap::default());
        let mut alike: FxHashMap<_, Vec<usize>> = FxHashMap::default();
        for block in self.plan.blocks.iter().filter(|block| block.is(Trait::Convolves)) {
            if block.role != Role::Workspaces {
                results.insert(block.site, block.shape);
                last_steps.insert((block.site, block.shape), block.step);
            } else if let Some(&result) = results.get(&block.site) {
                alike.entry(((block.site, result), block.shape)).or_default().push(block.origin);
            }
        }
        for ((call, _), all) in alike {
            let [first, last] = [all[0], all[all.len() - 1]].map(|at| self.plan.blocks[at]);
            let is_done_without = first.step == last.step && last.step < last_steps[&call];
            let is_warm_up = all.len() == 1 && self.emptied_after.contains(&all[0]);
            if (is_done_without || is_warm_up) && last.died != NEVER && !self.device.is_host() {
                all.iter().for_each(|&at| self.plan.blocks[at].bytes = 0.0);
                self.plan.has_trials = true;
            }
        }
    }

    fn wait(&mut self, awaiting: Awaiting) {
        let now = self.tick();
        if let Some(&index) = self.freed.get(&awaiting.address) {
            let block = &mut self.plan.blocks[index];
            block.awaits = if awaiting.is_done { now - block.died } else { NEVER };
        }
    }

    fn is_fatal(&self, position: Position) -> bool {
        let oom = self
            .run
            .digest
            .devices
            .iter()
            .find(|one| one.device == self.device)
            .and_then(|one| one.oom.as_ref());
        oom.is_some_and(|oom| oom.ended_the_work() && oom.moment.position == position)
    }

    fn requested(&self, block: &Block) -> u64 {
        self.run.stages.catalog.tables().shape(block.shape).requested
    }

    fn tick(&mut self) -> Time {
        self.plan.end += TICK;
        self.plan.end
    }

    fn allocate(&mut self, block: Block, requested: u64, is_left_over: bool) {
        let origin = self.plan.blocks.len();
        if origin >= MOST_BLOCKS {
            (self.plan.is_whole_run, self.plan.is_cut) = (false, true);
            return;
        }
        let (site, born) = (self.run.stages.catalog.tables().site(block.site), self.tick());
        let role = self.run.stages.first_role(&block);
        let (traits, segment) = self.describe(block.site);
        self.last_workspace =
            (role == Role::Workspaces && traits.has(Trait::Convolves)).then_some(origin);
        let kind =
            self.run.stages.holders.kinds.get(&block.id).filter(|_| role == Role::Parameters);
        let is_frozen = matches!(
            kind,
            Some(TensorKind::FrozenParameter | TensorKind::QuantisedParameter | TensorKind::Buffer)
        );
        let shape = *self.shapes.entry(block.shape).or_insert_with(|| {
            self.plan.shapes.push(self.run.stages.catalog.tables().shape(block.shape).clone());
            self.plan.shapes.len() as u32 - 1
        });
        self.alive.insert(block.id, origin);
        self.addresses.push(block.address);
        self.plan.blocks.push(Planned {
            site: block.site,
            shape,
            traits: traits.with(Trait::IsFrozen, is_frozen).with(Trait::IsLeftOver, is_left_over),
            segment,
            doubt: 0.0,
            phase: self.run.stages.sites[block.site].phase,
            role,
            stream: site.stream,
            bytes: requested as f64,
            born,
            died: NEVER,
            awaits: 0,
            step: self.plan.step_starts.len().checked_sub(1),
            origin,
        });
    }

    fn describe(&mut self, site: SiteId) -> (Traits, u32) {
        *self.sites.entry(site).or_insert_with(|| {
            let (part, next) =
                (self.run.stages.catalog.outer_module(site), self.segments.len() as u32 + 1);
            let segment =
                if part.contains('.') { *self.segments.entry(part).or_insert(next) } else { 0 };
            (maker::of_site(self.run, site, &self.leaks), segment)
        })
    }

    fn free(&mut self, id: BlockId) {
        if let Some(index) = self.alive.remove(&id) {
            self.plan.blocks[index].died = self.tick();
            self.freed.insert(self.addresses[index], index);
        }
    }
}
