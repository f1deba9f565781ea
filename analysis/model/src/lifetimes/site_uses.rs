//! What each site allocates, and how much of it is left at the start of each step.

use std::collections::BTreeMap;

use whyoom_semantics::Activity;
use whyoom_trace::{Block, Device, Note, Phase, ShapeId, SiteId, Tables};

use super::{
    clock::Clock,
    fates::Fate,
    trend::{Level, Trend},
};
use crate::{catalog::Catalog, ledger::Ledger, sites::Sites, steps::Boundary};

/// The most sites in one group of [`SiteUses::joining`].
const MOST_JOINING: usize = 32;

/// A site's figures that change with every allocation and free.
#[derive(Clone, Default)]
pub struct SiteUse {
    live: Level,
    pub most_live_bytes: u64,
    /// The size and the shape of its largest block.
    pub largest: (u64, ShapeId),
    /// How many of its blocks were freed.
    pub frees: u64,
    /// Of those, how many had [`Fate::Saved`], and how many [`Fate::Kept`].
    pub saved: u64,
    pub kept: u64,
    /// The bytes that were freed during garbage collections.
    pub collected_bytes: u64,
    /// Its allocations in the step in progress.
    in_this_step: u64,
    /// It has allocated or freed in the step in progress.
    touched: bool,
    /// Whether it has allocated after its step's first model call or autograd node.
    pub after_inputs: bool,
    in_model: bool,
    makes_nodes: bool,
    /// The site may make a key-value cache: it is in a model, and in a cache's code or a `cat`.
    may_cache: bool,
    /// If it may: its latest block.
    newest: Option<Block>,
    /// The shapes of an earlier step's block, and of the larger one from this site that replaced
    /// it. That is how a key-value cache grows.
    pub extension: Option<[ShapeId; 2]>,
}

/// A site's figures that change once a step.
#[derive(Clone, Default)]
pub struct SiteHistory {
    pub trend: Trend,
    concatenates: bool,
    /// The most blocks that it has allocated in one step.
    pub most_per_step: u64,
    /// In how many steps it has allocated.
    pub steps: u64,
    /// It has allocated in a step that came to its end.
    pub finished_a_step: bool,
    /// In how many steps memory went back to the driver from here, as by `empty_cache()`.
    pub releasing_steps: u64,
    last_releasing_step: Option<u64>,
}

#[derive(Clone, Default)]
pub struct SiteUses {
    pub uses: Vec<SiteUse>,
    pub histories: Vec<SiteHistory>,
    /// The steps that extend a key-value cache. Each pair is the first and the last index of an
    /// unbroken series of them.
    pub decoding: Vec<(u64, u64)>,
    /// For each device, the sites that take turns to make one ever larger tensor, by `cat` or by
    /// padding and copying. They share one trend, which ends up with the site that has the largest
    /// block.
    pub joining: Vec<Vec<SiteId>>,
    touched: Vec<SiteId>,
    step: Option<u64>,
    inputs_are_over: bool,
    /// The newest block, if it may be part of a key-value cache.
    new_cache: Option<Block>,
}

/// Whether `new` differs from `old` by one more entry along one axis, which is not the batch.
fn is_one_token_longer(old: &Block, new: &Block, tables: &Tables) -> bool {
    let [old, new] =
        [old, new].map(|it| tables.shape(it.shape).dims.as_deref().unwrap_or_default());
    let mut differing = old.iter().zip(new).filter(|(old, new)| old != new);
    old.len() == new.len()
        && old.first() == new.first()
        && differing.next().is_some_and(|(old, new)| old.checked_add(1) == Some(*new))
        && differing.next().is_none()
}

impl SiteUses {
    pub(super) fn catch_up(&mut self, catalog: &Catalog, sites: &Sites) {
        let site_use = |id| {
            let (meaning, in_model) = (&sites[id], sites[id].context.in_model());
            let caches = meaning.operator.concatenates
                || meaning.context.is_under(Activity::CachesKeysAndValues);
            SiteUse {
                in_model,
                makes_nodes: !meaning.operator.is_factory && meaning.phase == Phase::Forward,
                may_cache: in_model && caches && meaning.phase == Phase::Forward,
                ..SiteUse::default()
            }
        };
        let history =
            |id| SiteHistory { concatenates: sites[id].concatenates(), ..SiteHistory::default() };
        let mut joining: BTreeMap<Device, Vec<SiteId>> = BTreeMap::new();
        for id in catalog
            .site_ids()
            .filter(|&id| sites[id].context.is_under(Activity::CollectsPredictions))
        {
            let ids = joining.entry(catalog.tables().site(id).device).or_default();
            ids.extend((ids.len() < MOST_JOINING).then_some(id));
        }
        self.joining = joining.into_values().collect();
        let new_sites = catalog.site_ids().skip(self.uses.len());
        self.uses.extend(new_sites.clone().map(site_use));
        self.histories.extend(new_sites.map(history));
    }

    #[inline(always)]
    fn touch(&mut self, id: SiteId) -> &mut SiteUse {
        let site = &mut self.uses[id.index()];
        if !std::mem::replace(&mut site.touched, true) {
            self.touched.push(id);
        }
        site
    }

    #[inline(always)]
    pub(super) fn alloc(&mut self, block: &Block, nodes: u32) {
        let inputs_were_over = self.inputs_are_over;
        let site = self.touch(block.site);
        site.live = Level { blocks: site.live.blocks + 1, bytes: site.live.bytes + block.size };
        site.most_live_bytes = site.most_live_bytes.max(site.live.bytes);
        site.largest = site.largest.max((block.size, block.shape));
        site.in_this_step += 1;
        let inputs_are_over = inputs_were_over || site.in_model || (nodes > 0 && site.makes_nodes);
        site.after_inputs |= inputs_are_over;
        site.newest = site.may_cache.then_some(*block);
        self.new_cache = site.newest;
        self.inputs_are_over = inputs_are_over;
    }

    #[inline(always)]
    pub(super) fn free(&mut self, block: &Block, fate: Fate, clock: &Clock, tables: &Tables) {
        let site = self.touch(block.site);
        site.live = Level { blocks: site.live.blocks - 1, bytes: site.live.bytes - block.size };
        site.frees += 1;
        site.saved += u64::from(fate == Fate::Saved);
        site.kept += u64::from(fate == Fate::Kept);
        if clock.is_collecting {
            site.collected_bytes = site.collected_bytes.saturating_add(block.size);
        }
        if site.in_model && block.id < clock.first_young {
            // A cache that the model returns, as a tuple, is freed only once the call has ended.
            let returned = site.newest.filter(|new| is_one_token_longer(block, new, tables));
            if let Some(new) = returned.or(self.new_cache) {
                self.replace_cache(block, &new);
            }
        }
    }

    /// `old` was freed after `new` was allocated. If `new` is no smaller, the cache was
    /// extended.
    #[cold]
    fn replace_cache(&mut self, old: &Block, new: &Block) {
        const MOST_SERIES: usize = 1 << 20;
        let Some(step) = self.step.filter(|_| new.size >= old.size) else { return };
        self.uses[new.site.index()].extension = Some([old.shape, new.shape]);
        let is_full = self.decoding.len() == MOST_SERIES;
        match self.decoding.last_mut() {
            Some((_, last)) if *last + 1 >= step || is_full => *last = step,
            _ => self.decoding.push((step, step)),
        }
    }

    pub(super) fn note(&mut self, note: &Note) {
        if let Note::Release { site, .. } = note {
            let history = &mut self.histories[site.index()];
            let last = std::mem::replace(&mut history.last_releasing_step, self.step);
            history.releasing_steps += u64::from(last != self.step);
        }
    }

    #[cold]
    pub(super) fn restart(&mut self, ledger: &Ledger) {
        self.uses.iter_mut().for_each(|site| site.live = Level::default());
        ledger.blocks().iter().for_each(|block| self.alloc(block, 0));
    }

    pub(super) fn finish(mut self) -> Self {
        for (site, history) in self.uses.iter().zip(&mut self.histories) {
            history.steps += u64::from(site.in_this_step > 0 && self.step.is_some());
        }
        for ids in &self.joining {
            let largest =
                ids.iter().max_by_key(|id| self.uses[id.index()].largest).unwrap_or(&ids[0]);
            self.histories[largest.index()].trend =
                std::mem::take(&mut self.histories[ids[0].index()].trend);
        }
        self
    }

    /// Adds to the trend of each site that changed in the step just ended. What a set-up leaves
    /// alive is counted at the next step's start.
    pub(super) fn next_step(&mut self, boundary: &Boundary) {
        if boundary.kind.is_none() {
            return;
        }
        let finished = self.step.replace(boundary.index).map(|_| boundary.index.saturating_sub(1));
        self.inputs_are_over = false;
        for ids in &self.joining {
            let levels = ids.iter().map(|id| self.uses[id.index()].live);
            let sum = Level {
                blocks: levels.clone().map(|one| one.blocks).sum(),
                bytes: levels.map(|one| one.bytes).sum(),
            };
            self.histories[ids[0].index()].trend.observe(finished.unwrap_or(0), sum, true);
        }
        for id in self.touched.drain(..) {
            let (site, history) = (&mut self.uses[id.index()], &mut self.histories[id.index()]);
            let allocations = std::mem::take(&mut site.in_this_step);
            site.touched = false;
            if !self.joining.iter().any(|ids| ids.contains(&id)) {
                history.trend.observe(finished.unwrap_or(0), site.live, history.concatenates);
            }
            if finished.is_some() && allocations > 0 {
                history.most_per_step = history.most_per_step.max(allocations);
                (history.steps, history.finished_a_step) = (history.steps + 1, true);
            }
        }
    }
}
