//! Gathers the sites whose blocks survive step after step, by the variable that holds them.

use std::{cmp::Reverse, collections::BTreeMap};

use whyoom_trace::{Device, Ending, Occasion, Phase, Role, SiteId};

use super::{Growth, Holder, Share};
use crate::{
    Analysis,
    holders::{self, Sighting},
    survey::climb::{Climb, Climbs},
};

const MOST_GROWTHS: usize = 8;
const MOST_SITES: usize = 5;

struct Pile<'a> {
    site: SiteId,
    climb: Climb,
    seen: Option<Sighting<'a>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Keeper<'a> {
    Garbage,
    Variable(&'a str),
    Unknown,
}

impl<'a> Keeper<'a> {
    /// All that one container holds has one cause.
    fn of(holder: &'a whyoom_trace::Holder) -> Self {
        Keeper::Variable(holder.path.split_inclusive("[*]").next().unwrap_or_default())
    }
}

impl Analysis {
    /// Each growth with its sites, largest first. Graphs that hold no tensor count for `main`.
    pub(crate) fn growths(&self, device: Device, main: bool) -> Vec<(Growth, Vec<SiteId>)> {
        let sightings = holders::sightings(&self.catalog);
        let chains = self.chains();
        let mut groups: BTreeMap<Keeper, Vec<Pile>> = BTreeMap::new();
        for site in (0..self.profiles.len() as u32)
            .map(SiteId)
            .filter(|&site| self.catalog.tables().site(site).device == device)
        {
            let Some(pile) = self.pile(site, sightings.get(&site).map_or(&[], Vec::as_slice))
            else {
                continue;
            };
            let collected =
                self.survey.sites[site.index()].collected_bytes >= pile.climb.gain() / 2;
            let keeper = match (pile.seen, chains.first()) {
                (Some(seen), _) if !seen.holder.unreachable => Keeper::of(seen.holder),
                (Some(_), _) => Keeper::Garbage,
                _ if collected => Keeper::Garbage,
                // An old torch shows a graph's nodes, but not the tensors that they saved.
                (None, Some(chain)) if self.makes_nodes(site) => Keeper::of(chain),
                _ => Keeper::Unknown,
            };
            groups.entry(keeper).or_default().push(pile);
        }
        for chain in chains.iter().filter(|_| main) {
            groups.entry(Keeper::of(chain)).or_default();
        }
        let mut growths: Vec<(Growth, Vec<SiteId>)> = (groups.into_iter())
            .filter_map(|(keeper, piles)| {
                Some((self.growth(&keeper, &piles)?, piles.iter().map(|pile| pile.site).collect()))
            })
            .collect();
        // A sum that is then appended to a list is one cause, not two.
        let lines: Vec<_> = growths
            .iter()
            .flat_map(|(growth, _)| &growth.sites)
            .filter_map(|site| site.place.outside_model().cloned())
            .collect();
        let feeds_another = |holder: &Holder| {
            holder.writes.first().is_some_and(|at| {
                lines.iter().any(|line| (&line.file, line.line) == (&at.file, at.line))
            })
        };
        growths.retain(|(growth, _)| {
            !growth.sites.is_empty() || !growth.holder.as_ref().is_some_and(feeds_another)
        });
        growths.sort_by_key(|(growth, _)| Reverse((growth.bytes, growth.nodes)));
        growths.truncate(MOST_GROWTHS);
        growths
    }

    fn makes_nodes(&self, site: SiteId) -> bool {
        self.survey.sites[site.index()].nodes_made > 0
            && self.catalog.tables().site(site).grad_enabled
    }

    fn pile<'a>(&self, site: SiteId, seen: &[Sighting<'a>]) -> Option<Pile<'a>> {
        let history = &self.survey.histories[site.index()];
        let climb = history.climbs.greatest();
        // A leak that fills the device in its third step has had time for only two rises.
        let died = self.catalog.ending == Some(Ending::OutOfMemory)
            && climb.last_step + 2 >= self.survey.step_count;
        // One block that gets larger a few times in a row is only batches of varying length.
        let needed = if history.concatenates { 2 * Climbs::RISES } else { Climbs::RISES };
        if climb.rises + u64::from(died) < needed || climb.gain() == 0 {
            return None;
        }
        let holds_many = |one: &&Sighting| {
            history.concatenates || one.holder.unreachable || one.held.count > history.most_per_step
        };
        // By the end, a function may have handed its pile to another name than the one that grew it.
        let rank = |one: &&Sighting| {
            (one.is_users(), one.search.occasion != Occasion::End, one.held.bytes)
        };
        let holds_most = seen.iter().copied().find(|one| 2 * one.held.count > climb.top.blocks);
        let seen = seen.iter().filter(holds_many).max_by_key(rank).copied();
        // Parameters and their state fill up once, or layer by layer as those are unfrozen. Whole
        // models in a container do pile up.
        let is_state = seen
            .or(holds_most)
            .is_some_and(|one| one.holder.role != Role::Other && one.holder.length.is_none())
            || self.catalog.phase(site) == Phase::Earlier;
        (!is_state).then_some(Pile { site, climb, seen })
    }

    /// The largest sighting of each holder whose graph grows across backward calls.
    fn chains(&self) -> Vec<&whyoom_trace::Holder> {
        let calls_per_step =
            self.survey.histories.iter().filter(|history| history.backwards > 0).count().max(1);
        let mut by_path: BTreeMap<&str, Vec<&whyoom_trace::Holder>> = BTreeMap::new();
        for search in self.catalog.searches() {
            for holder in search.holders.iter().filter(|one| one.nodes > 0 && !one.unreachable) {
                // A name that is new at the end is a known pile, returned from its function.
                if search.occasion != Occasion::End || by_path.contains_key(&*holder.path) {
                    by_path.entry(&holder.path).or_default().push(holder);
                }
            }
        }
        let nodes_per_step = self.survey.nodes_made / self.survey.step_count.max(1);
        let grown = by_path.into_values().filter_map(|all| {
            let (most, least) =
                (*all.iter().max_by_key(|one| one.nodes)?, all.iter().map(|one| one.nodes).min()?);
            let spans_steps = match self.survey.backwards {
                0 => {
                    self.survey.step_count > Climbs::RISES
                        && most.nodes > Climbs::RISES * nodes_per_step
                }
                _ => most.backwards_since as usize >= Climbs::RISES as usize * calls_per_step,
            };
            // A graph that was made once and kept is old too, but always the same size.
            let longer_when_older = all.iter().any(|one| {
                one.backwards_since < most.backwards_since && 2 * one.nodes <= most.nodes
            });
            let huge = most.nodes > Climbs::RISES * self.survey.most_nodes_run.max(nodes_per_step);
            let grows = huge
                || (longer_when_older
                    && most.nodes >= least + Climbs::RISES
                    && most.nodes >= u64::from(most.backwards_since) / (2 * calls_per_step as u64));
            (spans_steps && grows).then_some(most)
        });
        let mut chains: Vec<_> = grown.collect();
        chains.sort_by_key(|holder| Reverse(holder.nodes));
        chains
    }

    fn growth(&self, keeper: &Keeper, piles: &[Pile]) -> Option<Growth> {
        let all_holders = || self.catalog.searches().flat_map(|search| &search.holders);
        let bytes_of = |holder: &whyoom_trace::Holder| {
            holder.blocks.iter().map(|held| held.bytes).sum::<u64>()
        };
        let holder = match keeper {
            Keeper::Variable(_) => all_holders()
                .filter(|one| Keeper::of(one) == *keeper)
                .max_by_key(|one| (one.nodes, bytes_of(one))),
            _ => piles
                .iter()
                .filter_map(|pile| pile.seen)
                .max_by_key(|seen| seen.held.bytes)
                .map(|seen| seen.holder),
        };
        let sum =
            |measure: &dyn Fn(&Pile) -> u64| piles.iter().map(measure).fold(0, u64::saturating_add);
        let bytes = sum(&|pile| pile.climb.gain());
        let mostly = |test: &dyn Fn(&Pile) -> bool| {
            sum(&|pile| if test(pile) { pile.climb.gain() } else { 0 }) > bytes / 2
        };
        let used = |pile: &Pile| &self.survey.sites[pile.site.index()];
        let nodes = holder.map_or(0, |holder| holder.nodes);
        let has_graph = match keeper {
            Keeper::Unknown => {
                let creates_graph = self.survey.histories.iter().any(|one| {
                    one.backward_options.create_graph && one.backward_options.accumulates
                });
                let from_backward =
                    piles.iter().any(|pile| self.catalog.phase(pile.site) == Phase::Backward);
                (creates_graph && from_backward) || mostly(&|pile| self.makes_nodes(pile.site))
            }
            _ => nodes >= Climbs::RISES,
        };
        let main = piles.iter().max_by_key(|pile| pile.climb.gain());
        let resets = main.map_or(0, |pile| self.survey.histories[pile.site.index()].climbs.resets);
        // Backpropagation through time builds one graph over several steps, and then uses it.
        if has_graph
            && resets > 0
            && mostly(&|pile| 2 * used(pile).frees_in_backward > used(pile).frees)
        {
            return None;
        }
        let concatenates = mostly(&|pile| self.survey.histories[pile.site.index()].concatenates);
        let in_model =
            |pile: &Pile| self.catalog.is_in_module(self.catalog.tables().site(pile.site).stack);
        let direct = holder.map_or(0, |holder| {
            holder.blocks.iter().filter(|held| !held.through_graph).map(|held| held.bytes).sum()
        });
        // CUDA rounds each block up to 512 bytes, which is no view's doing.
        let visible = holder.map_or(0, |holder| holder.visible_bytes.max(512 * holder.tensors));
        let last = self.survey.step_count.saturating_sub(1);
        Some(Growth {
            holder: holder.map(|holder| Holder::new(holder, has_graph)),
            bytes,
            blocks: sum(&|pile| pile.climb.top.blocks.saturating_sub(pile.climb.base.blocks)),
            bytes_per_step: sum(&|pile| pile.climb.gain() / pile.climb.steps()),
            first_step: main.map_or(0, |pile| pile.climb.first_step),
            last_step: main.map_or(last, |pile| pile.climb.last_step),
            nodes,
            has_graph,
            graph_is_unused: mostly(&|pile| self.profiles[pile.site.index()].unused_graph),
            is_garbage: *keeper == Keeper::Garbage,
            resets,
            levelled_off: main.is_some_and(|pile| pile.climb.levelled_off(last)),
            max_length: holder.and_then(|holder| holder.max_length),
            is_read: (concatenates && mostly(&in_model))
                || (!concatenates && self.is_gathered(piles, resets)),
            concatenates,
            pinned_ratio: direct as f64 / visible.max(1) as f64,
            sites: self.pile_shares(piles),
        })
    }

    /// Whether some `cat` or `stack` makes a tensor about as large as a pile, each time it is full.
    fn is_gathered(&self, piles: &[Pile], resets: u64) -> bool {
        let Some(largest) = piles.iter().map(|pile| pile.climb.gain()).max() else { return false };
        self.survey.sites.iter().enumerate().any(|(index, site)| {
            let gathers = self.survey.histories[index].concatenates
                || self.catalog.op(SiteId(index as u32)) == "aten::stack";
            let is_pile = piles.iter().any(|pile| pile.site.index() == index);
            gathers
                && !is_pile
                && site.most_live_bytes >= largest / 2
                && site.allocations >= resets.max(2)
        })
    }

    fn pile_shares(&self, piles: &[Pile]) -> Vec<Share> {
        let mut largest: Vec<&Pile> = piles.iter().collect();
        largest.sort_by_key(|pile| Reverse(pile.climb.gain()));
        let share = |pile: &&Pile| Share {
            bytes: pile.climb.gain(),
            blocks: pile.climb.top.blocks,
            place: self.catalog.place(pile.site),
            shape: self
                .catalog
                .tables()
                .shape(self.survey.sites[pile.site.index()].largest.1)
                .to_string(),
            ..Share::default()
        };
        largest.iter().take(MOST_SITES).map(share).collect()
    }
}
