//! Which sites make autograd nodes, and whether a backward call ever runs them.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashSet;
use whyoom_semantics::Precision;
use whyoom_trace::{BackwardOptions, Note, Phase, Site, SiteId};

use super::clock::Tally;
use crate::{catalog::Catalog, sites::Sites};

/// The most allocations whose nodes wait for a backward call. Older nodes count as never run.
const MOST_PENDING: usize = 1 << 18;

#[derive(Clone, Copy, Default)]
pub struct SiteNodes {
    pub made: u64,
    /// Of those made, the nodes that a backward call ran.
    pub used: u64,
    /// Its nodes may be autocast's. Even under `no_grad`, that turns gradients on while it casts a
    /// weight, so the same call has two sites, which differ only in that.
    pub may_only_cast_weights: bool,
    is_backward: bool,
    /// Whether the site can make nodes at all. A factory such as `randn` cannot, so new nodes that
    /// are counted there were made by something before it.
    can_make: bool,
}

/// One step's backward calls, and the nodes that it made and ran.
#[derive(Clone, Copy, Default)]
pub struct StepNodes {
    pub backwards: u64,
    pub made: u64,
    pub run: u64,
}

/// How often a site calls backward, and with which options it last did.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub count: u64,
    pub options: BackwardOptions,
}

/// The nodes that were counted at one allocation, and that no backward call has run yet.
#[derive(Clone)]
struct Pending {
    /// All the run's nodes so far, these included.
    made_by_then: u64,
    site: SiteId,
    nodes: u32,
}

#[derive(Clone, Default)]
pub struct Autograd {
    pub sites: Vec<SiteNodes>,
    pub callers: BTreeMap<SiteId, Caller>,
    pub nodes_made: u64,
    /// By any one backward call.
    pub most_nodes_run: u64,
    pub tally: Tally,
    step: StepNodes,
    pending: VecDeque<Pending>,
    /// `nodes_made`, as it was when the last backward call began.
    made_at_backward: u64,
}

impl Autograd {
    pub(super) fn catch_up(&mut self, catalog: &Catalog, sites: &Sites) {
        self.sites.extend(catalog.site_ids().skip(self.sites.len()).map(|id| SiteNodes {
            is_backward: sites[id].phase == Phase::Backward,
            can_make: catalog.tables().site(id).grad_enabled
                && sites[id].phase != Phase::DataLoader
                && !sites[id].operator.is_factory,
            ..SiteNodes::default()
        }));
    }

    #[inline(always)]
    pub(super) fn count_nodes(&mut self, id: SiteId, nodes: u32) {
        if nodes == 0 || self.sites[id.index()].is_backward {
            return;
        }
        let site = &mut self.sites[id.index()];
        site.made = site.made.saturating_add(if site.can_make { nodes.into() } else { 0 });
        self.nodes_made = self.nodes_made.saturating_add(nodes.into());
        self.step.made = self.step.made.saturating_add(nodes.into());
        if self.pending.len() == MOST_PENDING {
            self.pending.pop_front();
        }
        self.pending.push_back(Pending { made_by_then: self.nodes_made, site: id, nodes });
    }

    pub(super) fn note(&mut self, note: &Note) {
        match *note {
            Note::BackwardStart { site, nodes, options } => {
                self.count_nodes(site, nodes);
                self.made_at_backward = self.nodes_made;
                self.step.backwards += 1;
                let caller = self.callers.entry(site).or_default();
                *caller = Caller { count: caller.count + 1, options };
            }
            Note::BackwardEnd { nodes_run, ages } => {
                self.most_nodes_run = self.most_nodes_run.max(nodes_run.into());
                self.step.run = self.step.run.saturating_add(nodes_run.into());
                // Without the nodes' ages, assume that they are among the newest twice as many.
                self.use_nodes(ages.unwrap_or((0, u64::from(nodes_run) * 2)));
            }
            _ => {}
        }
    }

    /// Marks as used all nodes made between the oldest and the newest that a backward call ran. The
    /// arguments are those two nodes' ages, as in [`Note::BackwardEnd`].
    fn use_nodes(&mut self, (newest, oldest): (u64, u64)) {
        // Draining the middle of the queue moves its shorter side. This bounds that work, on a
        // trace whose ages never match what is waiting.
        const MOST_MOVED: usize = 1 << 12;
        let number = |age: u64| self.made_at_backward.saturating_sub(age);
        let from = self.pending.partition_point(|one| one.made_by_then < number(oldest));
        let to = self
            .pending
            .partition_point(|one| one.made_by_then - u64::from(one.nodes) < number(newest));
        let to = to.max(from);
        if from.min(self.pending.len() - to) <= MOST_MOVED.max(to - from) {
            for Pending { site, nodes, .. } in self.pending.drain(from..to) {
                self.sites[site.index()].used += u64::from(nodes);
            }
        }
    }

    pub(super) fn take_step(&mut self) -> StepNodes {
        std::mem::take(&mut self.step)
    }

    pub(super) fn finish(mut self, catalog: &Catalog, sites: &Sites, tally: Tally) -> Self {
        let site = |id| *catalog.tables().site(id);
        let without_grad: FxHashSet<Site> =
            catalog.site_ids().map(site).filter(|it| !it.grad_enabled).collect();
        for (id, nodes) in catalog.site_ids().zip(&mut self.sites) {
            nodes.may_only_cast_weights = sites[id].operator.autocast == Precision::Half
                && without_grad.contains(&Site { grad_enabled: false, ..site(id) });
        }
        Autograd { tally, pending: VecDeque::new(), ..self }
    }
}
