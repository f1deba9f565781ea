//! The fifth stage: the sites whose blocks survive step after step, by the variable that holds them.

mod describe;
mod leak;

use std::{cmp::Reverse, collections::BTreeMap};

use whyoom_trace::{Device, Ending, Occasion, Phase, SiteId, TensorKind};

pub use self::leak::{Growth, Usage, Yardstick};
use crate::{
    catalog::Catalog,
    facts,
    holders::{Container, Holder, Holders, Holding},
    lifetimes::{DeviceLife, Lifetimes, Rise, Trend},
    sites::Sites,
    steps::Steps,
};

const MOST_GROWTHS: usize = 8;
const FEWEST: u64 = Trend::FEWEST_INCREASES;

/// A growth, with every site of it.
pub struct Found {
    pub device: Device,
    pub growth: Growth,
    pub sites: Vec<SiteId>,
    pub leaks: bool,
}

struct RisingSite<'a> {
    id: SiteId,
    rise: Rise,
    holding: Option<Holding<'a>>,
}

/// All that one container holds has one cause.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Owner<'a> {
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
}

/// Each device's, largest first.
pub fn find(inputs: Inputs) -> Vec<Found> {
    let chains = inputs.chains();
    let devices = inputs.lifetimes.devices.iter().enumerate();
    devices.flat_map(|(index, device)| inputs.on_device(device, &chains, index == 0)).collect()
}

impl<'a> Inputs<'a> {
    /// Whether a site's nodes are known never to be run. In a step that was cut off, they may not
    /// have had their chance yet.
    pub fn graph_is_unused(self, site: SiteId) -> bool {
        let nodes = self.lifetimes.autograd.sites[site.index()];
        let died_evaluating = || {
            let last = self.lifetimes.devices.first().and_then(|device| device.steps.last);
            self.steps.training > 0 && last.is_some_and(|step| !step.trains())
        };
        let had_its_chance = self.lifetimes.sites.histories[site.index()].finished_a_step
            || self.catalog.ended(Ending::Finished)
            || died_evaluating();
        nodes.made > 0 && nodes.used == 0 && had_its_chance && !self.is_detached(site)
    }

    /// In `x[:8].detach().clone()`, the slice's node is counted at the clone, which has no graph.
    pub fn is_detached(self, site: SiteId) -> bool {
        let mut all = self.holders.of_site(self.catalog, site);
        all.clone().any(|one| one.holder.nodes == 0) && !all.any(|one| one.held.through_graph)
    }

    /// Graphs that hold no tensor count for the `main` device.
    fn on_device(
        self,
        life: &DeviceLife,
        chains: &[&'a whyoom_trace::Holder],
        main: bool,
    ) -> Vec<Found> {
        let mut owners: BTreeMap<Owner, Vec<RisingSite>> = BTreeMap::new();
        let ours = self
            .catalog
            .site_ids()
            .filter(|&id| self.catalog.tables().site(id).device == life.device);
        for site in ours.filter_map(|id| self.rising(id)) {
            let collected =
                self.lifetimes.sites.uses[site.id.index()].collected_bytes >= site.rise.gain() / 2;
            let owner = match (site.holding, chains.first()) {
                (Some(seen), _) if !seen.holder.unreachable => {
                    Owner::Container(self.container(seen.holder))
                }
                (Some(_), _) => Owner::Garbage,
                _ if collected => Owner::Garbage,
                // An old torch shows a graph's nodes, but not the tensors that they saved.
                (None, Some(chain)) if self.makes_nodes(site.id) => {
                    Owner::Container(self.container(chain))
                }
                _ => Owner::Unknown,
            };
            owners.entry(owner).or_default().push(site);
        }
        for chain in chains.iter().filter(|_| main) {
            owners.entry(Owner::Container(self.container(chain))).or_default();
        }
        let against = Yardstick {
            usual_peak: life
                .steps
                .main_samples()
                .quantile(0.5)
                .map_or(life.peak.bytes, |step| step.peak),
            peak_if_ran_out: (life.failures.count > 0).then_some(life.peak.bytes),
        };
        let found = owners.into_iter().filter_map(|(owner, rising)| {
            let (growth, sites) = (
                self.growth(&owner, &rising, against.usual_peak)?,
                rising.iter().flat_map(|site| self.with_joining(site.id)).collect(),
            );
            Some(Found { device: life.device, leaks: growth.is_leak(against), growth, sites })
        });
        let mut found: Vec<Found> = found.collect();
        // A sum that is then appended to a list is one cause, not two.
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

    fn with_joining(self, site: SiteId) -> Vec<SiteId> {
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

    fn rising(self, id: SiteId) -> Option<RisingSite<'a>> {
        let (history, concatenates) =
            (&self.lifetimes.sites.histories[id.index()], self.sites[id].concatenates());
        let rise = history.trend.greatest();
        // A leak that fills the device in its third step has had time for only two increases.
        let died =
            self.catalog.ended(Ending::OutOfMemory) && rise.last_step + 2 >= self.steps.count;
        // One block that gets larger a few times in a row is only batches of varying length.
        let needed = if concatenates { 2 * FEWEST } else { FEWEST };
        if rise.increases + u64::from(died) < needed || rise.gain() == 0 {
            return None;
        }
        let mut all = self.holders.of_site(self.catalog, id);
        let holds_many = |one: &Holding| {
            concatenates || one.holder.unreachable || one.held.count > history.most_per_step
        };
        // By the end, a function may have handed its list to another name than the one that grew it.
        let holding = (all.clone().filter(holds_many)).max_by_key(|one| {
            (one.is_users(), one.search.occasion != Occasion::End, one.held.bytes)
        });
        // Parameters and their state fill up once, or layer by layer as those are unfrozen. Whole
        // models in a container do pile up.
        let main_holder = holding.or_else(|| all.find(|one| 2 * one.held.count > rise.top.blocks));
        let is_state = main_holder
            .is_some_and(|one| one.holder.kind != TensorKind::Other && one.holder.length.is_none());
        (!is_state && self.sites[id].phase != Phase::Earlier).then_some(RisingSite {
            id,
            rise,
            holding,
        })
    }

    /// Each holder whose graph grows across backward calls, as it was at its largest.
    fn chains(self) -> Vec<&'a whyoom_trace::Holder> {
        let autograd = &self.lifetimes.autograd;
        let calls_per_step = autograd.callers.len().max(1) as u64;
        let mut by_path: BTreeMap<_, Vec<&whyoom_trace::Holder>> = BTreeMap::new();
        for search in facts!(self.catalog, Search) {
            for holder in search.holders.iter().filter(|one| one.nodes > 0 && !one.unreachable) {
                // A name that is new at the end is a known list, returned from its function.
                if search.occasion != Occasion::End || by_path.contains_key(&holder.path) {
                    by_path.entry(&holder.path).or_default().push(holder);
                }
            }
        }
        let nodes_per_step = autograd.nodes_made / self.steps.count.max(1);
        let grown = by_path.into_values().filter_map(|all| {
            let (most, least) =
                (*all.iter().max_by_key(|one| one.nodes)?, all.iter().map(|one| one.nodes).min()?);
            let spans_steps = match autograd.tally.backwards {
                0 => {
                    self.steps.count > FEWEST && most.nodes > FEWEST.saturating_mul(nodes_per_step)
                }
                _ => u64::from(most.backwards_since) >= FEWEST * calls_per_step,
            };
            // A graph that was made once and kept is old too, but always the same size.
            let longer_when_older = all.iter().any(|one| {
                one.backwards_since < most.backwards_since && 2 * one.nodes <= most.nodes
            });
            let huge =
                most.nodes > FEWEST.saturating_mul(autograd.most_nodes_run.max(nodes_per_step));
            let keeps_pace = most.nodes
                >= (least + FEWEST).max(u64::from(most.backwards_since) / (2 * calls_per_step));
            (spans_steps && (huge || (longer_when_older && keeps_pace))).then_some(most)
        });
        let mut chains: Vec<_> = grown.collect();
        chains.sort_by_key(|holder| Reverse(holder.nodes));
        chains
    }
}
