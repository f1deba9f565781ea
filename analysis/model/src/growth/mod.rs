//! The fifth stage: the sites whose blocks survive step after step, by the variable that holds them.

mod describe;
pub(crate) mod hand_written_cache;
mod leak;

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::FxHashSet;
use whyoom_trace::{Device, Ending, Occasion, Phase, SiteId, TensorKind};

pub use self::leak::{Growth, LeakScale, Usage};
use crate::{
    catalog::Catalog,
    facts,
    holders::{Container, Holder, Holders, Holding, trusts_the_end},
    lifetimes::{DeviceLife, Lifetimes, Rise, Trend},
    sites::Sites,
    steps::Steps,
};

const MOST_GROWTHS: usize = 8;
const FEWEST_INCREASES: u64 = Trend::FEWEST_INCREASES;

/// A growth with the ids of all its sites. The digest keeps only the largest sites.
pub struct FoundGrowth {
    pub device: Device,
    pub growth: Growth,
    pub sites: Vec<SiteId>,
    pub leaks: bool,
}

/// A site that has more and more blocks alive at the starts of steps.
struct RisingSite<'a> {
    id: SiteId,
    rise: Rise,
    holding: Option<Holding<'a>>,
}

/// What rising sites are grouped by. All that one container holds has one cause, and is one growth.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum GrowthKey<'a> {
    Garbage,
    Container(Container<'a>),
    Unknown,
}

/// The stages that growth is found from.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub catalog: &'a Catalog,
    pub sites: &'a Sites,
    pub steps: &'a Steps,
    pub lifetimes: &'a Lifetimes,
    pub holders: &'a Holders,
    /// See [`hand_written_cache::sites`].
    pub cache_sites: &'a FxHashSet<SiteId>,
}

/// The growths of every device, with each device's largest first.
pub fn find(inputs: Inputs) -> Vec<FoundGrowth> {
    let growing_graphs = inputs.growing_graphs();
    let devices = inputs.lifetimes.devices.iter().enumerate();
    devices
        .flat_map(|(index, device)| inputs.on_device(device, &growing_graphs, index == 0))
        .collect()
}

impl<'a> Inputs<'a> {
    /// Whether a site makes autograd nodes that are known never to be run. If the run was cut off
    /// in the site's first step, a backward call might still have come.
    pub fn graph_is_unused(self, site: SiteId) -> bool {
        let nodes = self.lifetimes.autograd.sites[site.index()];
        let died_evaluating = || {
            let last = self.lifetimes.devices.first().and_then(|device| device.steps.last);
            self.steps.training > 0 && last.is_some_and(|step| !step.trains())
        };
        let backward_had_its_turn = self.lifetimes.sites.histories[site.index()].finished_a_step
            || self.catalog.ended(Ending::Finished)
            || died_evaluating();
        let makes_graph = nodes.made > 0 && !nodes.may_only_cast_weights;
        makes_graph && nodes.used == 0 && backward_had_its_turn && !self.is_detached(site)
    }

    /// Whether searches saw the site's tensors with no graph, and never inside one. Counting nodes
    /// can mislead: in `x[:8].detach().clone()`, the slice's node is counted at the clone.
    pub fn is_detached(self, site: SiteId) -> bool {
        let mut all = self.holders.of_site(self.catalog, site);
        all.clone().any(|one| one.holder.nodes == 0) && !all.any(|one| one.held.through_graph)
    }

    /// One device's growths. A growing graph that holds no tensor belongs to no device, so it is
    /// reported for the one that `is_main`.
    fn on_device(
        self,
        life: &DeviceLife,
        growing_graphs: &[&'a whyoom_trace::Holder],
        is_main: bool,
    ) -> Vec<FoundGrowth> {
        let mut by_key: BTreeMap<GrowthKey, Vec<RisingSite>> = BTreeMap::new();
        let ours = self
            .catalog
            .site_ids()
            .filter(|&id| self.catalog.tables().site(id).device == life.device);
        for site in ours.filter_map(|id| self.rising(id)) {
            // The garbage collector frees at least half of what the site gains.
            let collected =
                self.lifetimes.sites.uses[site.id.index()].collected_bytes >= site.rise.gain() / 2;
            let key = match (site.holding, growing_graphs.first()) {
                (Some(seen), _) if !seen.holder.unreachable => {
                    GrowthKey::Container(self.container(seen.holder))
                }
                (Some(_), _) => GrowthKey::Garbage,
                _ if collected => GrowthKey::Garbage,
                // Older versions of torch show a graph's nodes but not the tensors that they saved.
                // A site that makes nodes is then put down to the largest growing graph.
                (None, Some(graph)) if self.makes_nodes(site.id) => {
                    GrowthKey::Container(self.container(graph))
                }
                _ => GrowthKey::Unknown,
            };
            by_key.entry(key).or_default().push(site);
        }
        for graph in growing_graphs.iter().filter(|_| is_main) {
            by_key.entry(GrowthKey::Container(self.container(graph))).or_default();
        }
        let scale = LeakScale {
            usual_peak: life
                .steps
                .main_samples()
                .quantile(0.5)
                .map_or(life.peak.bytes, |step| step.peak),
            peak_if_ran_out: (life.failures.count > 0).then_some(life.peak.bytes),
        };
        let found = by_key.into_iter().filter_map(|(key, rising)| {
            let (growth, sites) = (
                self.growth(&key, &rising, scale.usual_peak)?,
                rising.iter().flat_map(|site| self.sites_sharing_trend(site.id)).collect(),
            );
            Some(FoundGrowth { device: life.device, leaks: growth.is_leak(scale), growth, sites })
        });
        let mut found: Vec<FoundGrowth> = found.collect();
        // A running sum of losses that is then appended to a list is one cause. So a graph with no
        // sites of its own is dropped if its line allocates for another growth.
        let places = found.iter().flat_map(|one| &one.growth.sites);
        let lines: Vec<_> = places.filter_map(|site| site.place.outside_model().cloned()).collect();
        let feeds_another = |holder: &Holder| {
            holder.writes.first().is_some_and(|at| lines.iter().any(|line| line.is_same_line(at)))
        };
        found.retain(|one| {
            !one.sites.is_empty() || !one.growth.holder.as_ref().is_some_and(feeds_another)
        });
        found.sort_by_key(|one| Reverse((one.growth.bytes, one.growth.nodes)));
        found.truncate(MOST_GROWTHS);
        found
    }

    /// The site, and any others that build one tensor together with it.
    fn sites_sharing_trend(self, site: SiteId) -> Vec<SiteId> {
        self.lifetimes
            .sites
            .joining
            .iter()
            .find(|ids| ids.contains(&site))
            .map_or(vec![site], Vec::clone)
    }

    fn container(self, holder: &'a whyoom_trace::Holder) -> Container<'a> {
        self.holders.container(self.catalog, holder)
    }

    fn makes_nodes(self, site: SiteId) -> bool {
        self.lifetimes.autograd.sites[site.index()].made > 0
    }

    /// `None` unless the site's live blocks rise often enough, and are not a model's state.
    fn rising(self, id: SiteId) -> Option<RisingSite<'a>> {
        let (history, concatenates) =
            (&self.lifetimes.sites.histories[id.index()], self.sites[id].concatenates());
        let rise = history.trend.greatest();
        // A leak that fills the device in its third step has had time for only two increases.
        let died =
            self.catalog.ended(Ending::OutOfMemory) && rise.last_step + 2 >= self.steps.count;
        // A block that gets larger a few times in a row may only follow batches of varying length,
        // so a site that concatenates needs twice as many increases.
        let needed = if concatenates { 2 * FEWEST_INCREASES } else { FEWEST_INCREASES };
        if rise.increases + u64::from(died) < needed || rise.gain() == 0 {
            return None;
        }
        let mut all = self.holders.of_site(self.catalog, id);
        // The holder of a growth has more of the site's blocks than one step makes.
        let holds_many = |one: &Holding| {
            concatenates || one.holder.unreachable || one.held.count > history.most_per_step
        };
        let candidates = all.clone().filter(holds_many);
        let trusts_the_end = trusts_the_end(candidates.clone());
        // Of two that hold as much, a container is the one that will go on growing.
        let holding = candidates.max_by_key(|one| {
            let is_trusted = trusts_the_end || one.search.occasion != Occasion::End;
            (one.is_users(), is_trusted, one.held.bytes, one.holder.length.is_some())
        });
        // Parameters and their state fill up once, or layer by layer as layers are unfrozen, and
        // that is no growth. Whole models that pile up in a container are.
        let main_holder = holding.or_else(|| all.find(|one| 2 * one.held.count > rise.top.blocks));
        let is_state = main_holder
            .is_some_and(|one| one.holder.kind != TensorKind::Other && one.holder.length.is_none());
        (!is_state && self.sites[id].phase != Phase::Earlier).then_some(RisingSite {
            id,
            rise,
            holding,
        })
    }

    /// The holders whose autograd graph grows across backward calls, most nodes first. Each is as
    /// the search that found it largest saw it.
    fn growing_graphs(self) -> Vec<&'a whyoom_trace::Holder> {
        let autograd = &self.lifetimes.autograd;
        let calls_per_step = autograd.callers.len().max(1) as u64;
        let mut by_path: BTreeMap<_, Vec<&whyoom_trace::Holder>> = BTreeMap::new();
        for search in facts!(self.catalog, Search) {
            for holder in search.holders.iter().filter(|one| one.nodes > 0 && !one.unreachable) {
                // A name that first appears at the end is only a known list that its function has
                // returned.
                if search.occasion != Occasion::End || by_path.contains_key(&holder.path) {
                    by_path.entry(&holder.path).or_default().push(holder);
                }
            }
        }
        let nodes_per_step = autograd.nodes_made / self.steps.count.max(1);
        let grown = by_path.into_values().filter_map(|all| {
            let (most, least) =
                (*all.iter().max_by_key(|one| one.nodes)?, all.iter().map(|one| one.nodes).min()?);
            // The graph is several steps old or, if nothing calls backward, several steps large.
            let spans_steps = match autograd.tally.backwards {
                0 => {
                    self.steps.count > FEWEST_INCREASES
                        && most.nodes > FEWEST_INCREASES.saturating_mul(nodes_per_step)
                }
                _ => u64::from(most.backwards_since) >= FEWEST_INCREASES * calls_per_step,
            };
            // A graph that was made once and kept is old too, but always the same size.
            let longer_when_older = all.iter().any(|one| {
                one.backwards_since < most.backwards_since && 2 * one.nodes <= most.nodes
            });
            let huge = most.nodes
                > FEWEST_INCREASES.saturating_mul(autograd.most_nodes_run.max(nodes_per_step));
            // It has gained a node in at least every second step.
            let keeps_pace = most.nodes
                >= (least + FEWEST_INCREASES)
                    .max(u64::from(most.backwards_since) / (2 * calls_per_step));
            (spans_steps && (huge || (longer_when_older && keeps_pace))).then_some(most)
        });
        let mut growing_graphs: Vec<_> = grown.collect();
        growing_graphs.sort_by_key(|holder| Reverse(holder.nodes));
        growing_graphs
    }
}
