//! Which sites make autograd nodes, and whether a backward call ever runs them.

use std::collections::{BTreeMap, VecDeque};

use whyoom_trace::{BackwardOptions, Note, Phase, SiteId};

use super::clock::Tally;
use crate::{catalog::Catalog, sites::Sites};

/// Nodes that wait this long for a backward call count as never used.
const MOST_PENDING: usize = 1 << 18;

#[derive(Clone, Copy, Default)]
pub struct SiteNodes {
    pub made: u64,
    pub used: u64,
    is_backward: bool,
    /// False for a factory such as `randn`: nodes that it finds new were made by something before it.
    can_make: bool,
}

#[derive(Clone, Copy, Default)]
pub struct StepNodes {
    pub backwards: u64,
    pub made: u64,
    pub run: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub count: u64,
    pub options: BackwardOptions,
}

/// The nodes that an allocation found new.
struct Pending {
    made_by_then: u64,
    site: SiteId,
    nodes: u32,
}

#[derive(Default)]
pub struct Autograd {
    pub sites: Vec<SiteNodes>,
    pub callers: BTreeMap<SiteId, Caller>,
    pub nodes_made: u64,
    pub most_nodes_run: u64,
    pub tally: Tally,
    step: StepNodes,
    pending: VecDeque<Pending>,
    made_at_backward: u64,
}

impl Autograd {
    pub(super) fn new(catalog: &Catalog, sites: &Sites) -> Self {
        let sites = catalog.site_ids().map(|id| SiteNodes {
            is_backward: sites[id].phase == Phase::Backward,
            can_make: catalog.tables().site(id).grad_enabled
                && sites[id].phase != Phase::DataLoader
                && !sites[id].operator.is_factory,
            ..SiteNodes::default()
        });
        Autograd { sites: sites.collect(), ..Autograd::default() }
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
                self.use_nodes(ages.unwrap_or((0, u64::from(nodes_run) * 2)));
            }
            _ => {}
        }
    }

    /// Marks as used the nodes made between the oldest and the newest that a backward call ran.
    fn use_nodes(&mut self, (newest, oldest): (u64, u64)) {
        // Bounds the work of one call, on a trace whose ranges never match.
        const MOST_SKIPPED: usize = 1 << 12;
        let number = |age: u64| self.made_at_backward.saturating_sub(age);
        let from = self.pending.partition_point(|one| one.made_by_then < number(oldest));
        let to = self
            .pending
            .partition_point(|one| one.made_by_then - u64::from(one.nodes) < number(newest));
        let to = to.max(from);
        if from.min(self.pending.len() - to) <= MOST_SKIPPED.max(to - from) {
            for Pending { site, nodes, .. } in self.pending.drain(from..to) {
                self.sites[site.index()].used += u64::from(nodes);
            }
        }
    }

    pub(super) fn take_step(&mut self) -> StepNodes {
        std::mem::take(&mut self.step)
    }

    pub(super) fn finish(self, tally: Tally) -> Self {
        Autograd { tally, pending: VecDeque::new(), ..self }
    }
}
