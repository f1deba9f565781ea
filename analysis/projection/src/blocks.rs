//! Reads the blocks that are replayed from a trace: those of its set-up, its first steps and its worst.

use std::{ops::Range, rc::Rc};

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_model::{
    digest::{Growth, Oom, Role},
    ledger::{self, Change},
    lifetimes::{DeviceLife, Fate},
    run::Run,
};
use whyoom_rules::Kind;
use whyoom_semantics::Activity;
use whyoom_trace::{
    self as trace, Awaiting, Device, Note, Phase, Position, Result, Shape, SiteId, TensorKind,
    limits,
};

use crate::{
    model::{Model, uncalled_weights},
    traits::{self, Trait},
    workload::{Block, BlockId, Draft, NEVER, Origin, Step, TICK, Time},
};

/// A run of no more events is replayed whole.
const SHORT_RUN: u64 = 60_000;
/// Bounds the memory of a workload when one step is endless.
pub const MOST_BLOCKS: usize = 1_000_000;

/// Blocks as they were recorded, in the order of their births, each event a tick after the last.
#[derive(Default)]
pub struct Recording {
    pub draft: Draft,
    pub ids: FxHashMap<trace::BlockId, BlockId>,
    pub segment_addresses: Vec<u64>,
    pub extent: Extent,
}

/// How much of the run a workload has.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct Extent {
    pub is_whole_run: bool,
    /// It reached [`MOST_BLOCKS`].
    pub is_cut: bool,
    /// The workspaces of cuDNN's trials have been given no bytes.
    pub lacks_trials: bool,
}

pub fn read(run: &Run, device: Device, windows: &[Range<Position>]) -> Result<Recording> {
    let digest = run.digest.devices.iter().find(|one| one.device == device);
    let mut reader = Reader {
        run,
        device,
        fatal_oom: digest.and_then(|it| it.oom.as_ref()).filter(|oom| oom.ended_the_work()),
        leaks: traits::leaks(run),
        recording: Recording::default(),
        progress: Progress::default(),
    };
    reader.recording.extent.is_whole_run =
        !run.is_thinned && windows.first() == Some(&(0..run.digest.end));
    for window in windows {
        ledger::replay(run.trace(), window.clone(), |position, change, ledger| {
            reader.visit(position, change, ledger)
        })?;
    }
    reader.leave_out_trials();
    fill_gaps_in_layers(&mut reader.recording.draft.blocks);
    let Recording { draft, ids, .. } = &mut reader.recording;
    let origins = || draft.blocks.iter().map(|block| block.origin);
    let last = origins()
        .filter(|it| it.phase == Phase::Forward && it.step == draft.steps.len().checked_sub(1));
    draft.model = Model::of(run, last.map(|it| it.site));
    for block in uncalled_weights(run, origins().map(|it| it.site)) {
        ids.get(&block)
            .into_iter()
            .for_each(|&id| draft.blocks[id].origin.traits |= Trait::IsUncalled);
    }
    Ok(reader.recording)
}

/// A layer may call a module that has no name in the model. What that makes is the layer's too.
fn fill_gaps_in_layers(blocks: &mut [Block]) {
    let in_no_part = |block: &Block| block.origin.part == 0 && block.is(Trait::InModel);
    let mut last = None;
    for id in 0..blocks.len() {
        let origin = blocks[id].origin;
        if !in_no_part(&blocks[id]) {
            let before = last.replace(id).filter(|&it: &usize| {
                origin.is(Trait::InLayer) && blocks[it].origin.part == origin.part
            });
            for block in before.into_iter().flat_map(|it| it + 1..id) {
                blocks[block].origin.part = origin.part;
                blocks[block].origin.traits.insert(Trait::InLayer);
            }
        }
    }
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

struct Reader<'a> {
    run: &'a Run,
    device: Device,
    fatal_oom: Option<&'a Oom>,
    leaks: Vec<(Kind, &'a Growth)>,
    recording: Recording,
    progress: Progress<'a>,
}

#[derive(Default)]
struct Progress<'a> {
    now: Time,
    step: Option<u64>,
    /// Each live block, with its address.
    alive: FxHashMap<trace::BlockId, (BlockId, u64)>,
    /// The block that was last freed at each address.
    freed: FxHashMap<u64, BlockId>,
    /// The newest block at each time when the program emptied the cache.
    emptied_after: FxHashSet<BlockId>,
    origins: FxHashMap<SiteId, Origin>,
    parts: FxHashMap<&'a str, u32>,
}

impl Reader<'_> {
    fn visit(&mut self, position: Position, change: Change, ledger: &ledger::Ledger) {
        let (stages, device) = (&self.run.stages, self.device);
        let is_ours = |site: SiteId| stages.catalog.tables().site(site).device == device;
        let step = stages.steps.index_at(position);
        if std::mem::replace(&mut self.progress.step, step) != step {
            let start = self.tick();
            self.recording.draft.steps.push(Step { start, ..Step::default() });
        }
        match change {
            Change::Alloc { block, .. } if is_ours(block.site) => self.allocate(block, None),
            Change::Free { block, .. } => self.free(block.id),
            Change::Note(Note::Reserve(segment)) if segment.device == device => {
                self.recording.segment_addresses.push(segment.address)
            }
            Change::Note(Note::Release { site, segment })
                if segment.device == device
                    && stages.sites[site].context.is_under(Activity::EmptiesCache) =>
            {
                let now = self.tick();
                self.recording.draft.cache_emptied.push(now);
                self.progress
                    .emptied_after
                    .extend(self.recording.draft.blocks.len().checked_sub(1));
            }
            Change::Note(note @ Note::Extension { .. }) => note
                .awaiting()
                .filter(|it| it.device == device)
                .into_iter()
                .for_each(|it| self.wait(it)),
            // The request that killed the program is the last thing known about what it needed.
            Change::Note(Note::OutOfMemory { site, requested, .. }) if is_ours(site) => {
                if let Some(oom) = self.fatal_oom.filter(|oom| oom.moment.position == position) {
                    let id = trace::BlockId(u64::MAX);
                    let shape =
                        Shape { requested: requested.min(limits::SIZE), ..oom.shape.clone() };
                    self.allocate(trace::Block { id, site, ..Default::default() }, Some(&shape));
                }
            }
            Change::Restart => self.catch_up(ledger),
            _ => {}
        }
    }

    /// Steps were skipped: frees what they freed, and allocates what they left.
    fn catch_up(&mut self, ledger: &ledger::Ledger) {
        for (_, id) in self.progress.freed.drain() {
            let block = &mut self.recording.draft.blocks[id];
            block.reusable = block.reusable.min(self.progress.now);
        }
        let mut gone: Vec<_> = self.progress.alive.keys().copied().collect();
        gone.retain(|&id| ledger.get(id).is_none());
        gone.sort_unstable();
        gone.into_iter().for_each(|id| self.free(id));
        let first_new = self.recording.draft.blocks.len();
        for block in ledger.blocks_on(self.device) {
            if !self.progress.alive.contains_key(&block.id) {
                self.allocate(block, None);
            }
        }
        for block in &mut self.recording.draft.blocks[first_new..] {
            block.origin.traits.insert(Trait::IsLeftOver);
        }
    }

    /// A trial of cuDNN's algorithms takes what is free, so no batch needs it. It is a workspace
    /// that a convolution does without when it comes again with the same result, or that of a
    /// warm-up which runs once and then empties the cache.
    fn leave_out_trials(&mut self) {
        let blocks = &mut self.recording.draft.blocks;
        let (mut results, mut last_steps) = (FxHashMap::default(), FxHashMap::default());
        let mut alike: FxHashMap<_, Vec<BlockId>> = FxHashMap::default();
        for (id, block) in blocks.iter().enumerate().filter(|(_, it)| it.is(Trait::Convolves)) {
            let site = block.origin.site;
            if block.role != Role::Workspaces {
                results.insert(site, block.dims.clone());
                last_steps.insert((site, block.dims.clone()), block.origin.step);
            } else if let Some(result) = results.get(&site) {
                alike.entry(((site, result.clone()), block.bytes as u64)).or_default().push(id);
            }
        }
        for ((call, _), all) in alike {
            let [first, last] = [all[0], all[all.len() - 1]].map(|id| &blocks[id]);
            let step = last.origin.step;
            let is_done_without = first.origin.step == step && step < last_steps[&call];
            let is_warm_up = all.len() == 1 && self.progress.emptied_after.contains(&all[0]);
            if (is_done_without || is_warm_up) && last.died != NEVER && !self.device.is_host() {
                all.iter().for_each(|&id| blocks[id].resize(0.0));
                self.recording.extent.lacks_trials = true;
            }
        }
    }

    fn wait(&mut self, awaiting: Awaiting) {
        let now = self.tick();
        if let Some(&id) = self.progress.freed.get(&awaiting.address) {
            self.recording.draft.blocks[id].reusable = if awaiting.is_done { now } else { NEVER };
        }
    }

    fn tick(&mut self) -> Time {
        self.progress.now += TICK;
        self.progress.now
    }

    /// `shape` replaces the block's own.
    fn allocate(&mut self, block: trace::Block, shape: Option<&Shape>) {
        if self.recording.draft.blocks.len() >= MOST_BLOCKS {
            self.recording.extent = Extent { is_cut: true, ..Extent::default() };
            return;
        }
        let (stages, born) = (&self.run.stages, self.tick());
        let shape = shape.unwrap_or(stages.catalog.tables().shape(block.shape));
        let (role, mut origin) = (stages.first_role(&block), self.origin(block.site));
        let kind = stages.holders.kinds.get(&block.id).filter(|_| role == Role::Parameters);
        use TensorKind::{Buffer, FrozenParameter, QuantisedParameter};
        if matches!(kind, Some(FrozenParameter | QuantisedParameter | Buffer)) {
            origin.traits.insert(Trait::IsFrozen);
        }
        if stages.lifetimes.fates.of(block.id) == Some(Fate::Saved) {
            origin.traits.insert(Trait::IsFreedByGraph);
        }
        let id = self.recording.draft.add(Block {
            bytes: shape.requested as f64,
            dtype: shape.dtype,
            dims: shape.dims.as_deref().map(Rc::from),
            role,
            origin,
            stream: stages.catalog.tables().site(block.site).stream,
            born,
            died: NEVER,
            ..Block::default()
        });
        self.progress.alive.insert(block.id, (id, block.address));
        self.recording.ids.insert(block.id, id);
    }

    fn origin(&mut self, site: SiteId) -> Origin {
        let (stages, parts) = (&self.run.stages, &mut self.progress.parts);
        let origin = self.progress.origins.entry(site).or_insert_with(|| {
            let (name, next) = (stages.catalog.outer_module(site), parts.len() as u32 + 1);
            let part = if name.contains('.') { *parts.entry(name).or_insert(next) } else { 0 };
            let traits = traits::of_site(self.run, site, &self.leaks);
            Origin { site, traits, part, phase: stages.sites[site].phase, step: None }
        });
        Origin { step: self.recording.draft.steps.len().checked_sub(1), ..*origin }
    }

    fn free(&mut self, block: trace::BlockId) {
        if let Some((id, address)) = self.progress.alive.remove(&block) {
            self.recording.draft.blocks[id].died = self.tick();
            self.progress.freed.insert(address, id);
        }
    }
}
