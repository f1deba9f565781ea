//! Describes the sites that one holder's growth comes from: its size, its rate, and its use.

use std::cmp::Reverse;

use whyoom_semantics::Activity;
use whyoom_trace::{Ending, Link, Phase, SiteId};

use super::{
    FEWEST_INCREASES, GrowthKey, Inputs, RisingSite,
    leak::{Growth, Usage},
};
use crate::{
    evidence::Evidence, facts, group::Group, holders::Holder, lifetimes::Rise, numbers::ratio,
    steps::StepKind,
};

const MOST_SITES: usize = 5;
/// If the tensors stored in a container are more than this share of its growth, their graphs are
/// not the cause.
const MOSTLY_OWN_SHARE: f64 = 0.8;
/// CUDA's allocator rounds each block up to this.
const SMALLEST_BLOCK: u64 = 512;
/// A site that gains less than the main site's gain divided by this does not decide when a growth
/// starts or ends.
const MINOR_SITE_DIVISOR: u64 = 8;

impl<'a> Inputs<'a> {
    /// The holder that stands for a growth. A container may have several, such as `log[*]['loss']`
    /// and `log[*]['output']`. With `by_nodes` the one with the most nodes is taken, and otherwise
    /// the one whose own tensors are largest.
    fn holder(
        self,
        growth_key: &GrowthKey,
        rising: &[RisingSite<'a>],
        by_nodes: bool,
    ) -> Option<&'a whyoom_trace::Holder> {
        let GrowthKey::Container(container) = growth_key else {
            let holdings = rising.iter().filter_map(|site| site.holding);
            return holdings.max_by_key(|one| one.held.bytes).map(|one| one.holder);
        };
        let bytes = |one: &whyoom_trace::Holder| {
            one.blocks
                .iter()
                .filter(|held| by_nodes || !held.through_graph)
                .map(|held| held.bytes)
                .sum::<u64>()
        };
        let all = facts!(self.catalog, Search).flat_map(|search| &search.holders);
        all.filter(|one| self.container(one) == *container)
            .max_by_key(|one| (if by_nodes { one.nodes } else { 0 }, bytes(one)))
    }

    /// The shortest path to the same items of the same container, which is the name that the user
    /// most likely knows. A path that starts in a library's function is the last choice.
    fn shortest_path(self, holder: &'a whyoom_trace::Holder) -> &'a whyoom_trace::Path {
        let key = |one: &'a whyoom_trace::Holder| {
            let last = one.path.container().len().saturating_sub(2);
            (self.container(one), &one.path.parts[last..])
        };
        let all = facts!(self.catalog, Search).flat_map(|search| &search.holders);
        let paths = all.filter(|one| key(one) == key(holder)).map(|one| &one.path);
        let starts_in_library = |path: &whyoom_trace::Path| {
            path.parts.first().is_some_and(|root| {
                root.link == Link::Call && !self.catalog.is_users_function(&root.name)
            })
        };
        paths.min_by_key(|path| (starts_in_library(path), path.parts.len())).unwrap_or(&holder.path)
    }

    /// `None` if the rising sites only build one graph over several steps, for a later backward
    /// call.
    pub(super) fn growth(
        self,
        growth_key: &GrowthKey,
        rising: &[RisingSite<'a>],
        usual_peak: u64,
    ) -> Option<Growth> {
        let (holder, uses) = (self.holder(growth_key, rising, true), &self.lifetimes.sites);
        let sum = |measure: &dyn Fn(&RisingSite) -> u64| {
            rising.iter().map(measure).fold(0, u64::saturating_add)
        };
        let bytes = sum(&|site| site.rise.gain());
        // Whether the sites that pass the test have more than half of the bytes.
        let mostly = |test: &dyn Fn(SiteId) -> bool| {
            sum(&|site| if test(site.id) { site.rise.gain() } else { 0 }) > bytes / 2
        };
        // A tensor that is joined anew replaces the last. Results of `cat` in a list do not.
        let piles_up = |site: &RisingSite| {
            let (rise, history) = (site.rise, &self.lifetimes.sites.histories[site.id.index()]);
            rise.top.blocks > history.most_per_step
                && rise.top.blocks >= rise.base.blocks + rise.increases
        };
        let nodes = holder.map_or(0, |holder| holder.nodes);
        let has_graph = match growth_key {
            GrowthKey::Unknown => {
                let mut calls = self.lifetimes.autograd.callers.values();
                let grads_have_graphs =
                    calls.any(|call| call.options.create_graph && call.options.accumulates);
                let from_backward =
                    rising.iter().any(|site| self.sites[site.id].phase == Phase::Backward);
                (grads_have_graphs && from_backward) || mostly(&|id| self.makes_nodes(id))
            }
            _ => nodes >= FEWEST_INCREASES,
        };
        let main = rising.iter().max_by_key(|site| site.rise.gain());
        let resets = main.map_or(0, |site| uses.histories[site.id.index()].trend.resets);
        // Backpropagation through time builds one graph over several steps, and then uses it.
        if resets > 0 && mostly(&|id| 2 * uses.uses[id.index()].saved > uses.uses[id.index()].frees)
        {
            return None;
        }
        // `.detach()` frees the graphs, and none of the stored tensors themselves.
        let own = sum(&|site| {
            if site.holding.is_some_and(|one| !one.held.through_graph) {
                site.rise.gain()
            } else {
                0
            }
        });
        let (first_step, last_step, steps) = self.step_range(rising);
        let bytes_per_step = bytes / steps;
        let is_mostly_own = ratio(own, bytes) > MOSTLY_OWN_SHARE
            && Growth { bytes, bytes_per_step, ..Growth::default() }.is_large(usual_peak);
        let has_graph =
            has_graph && !(is_mostly_own && matches!(growth_key, GrowthKey::Container(_)));
        let holder = if has_graph { holder } else { self.holder(growth_key, rising, false) };
        // If each item sums many steps' graphs, as an epoch's total loss does, then detaching the
        // items still leaves one item's graphs alive at a time.
        let items = holder
            .and_then(|holder| holder.length)
            .filter(|&items| main.is_some_and(|site| 2 * items < site.rise.increases));
        let direct = holder.iter().flat_map(|one| &one.blocks).filter(|held| !held.through_graph);
        // The allocator's rounding must not look like a view that keeps a larger tensor alive.
        let visible =
            holder.map_or(0, |holder| holder.visible_bytes.max(SMALLEST_BLOCK * holder.tensors));
        let last = self.steps.count.saturating_sub(1);
        let mut growth = Growth {
            holder: holder.map(|holder| Holder {
                path: self.shortest_path(holder).clone(),
                ..Holder::new(holder, has_graph, Evidence::Measured)
            }),
            bytes,
            blocks: sum(&|site| site.rise.top.blocks.saturating_sub(site.rise.base.blocks)),
            bytes_per_step,
            steps,
            first_step,
            last_step,
            left_after_detach: own + items.map_or(0, |items| (bytes - own) / items.max(1)),
            graph_is_used_later: has_graph && self.is_used_later(holder, main),
            is_cache: mostly(&|id| self.is_cache(id)),
            is_predictions: mostly(&|id| {
                self.sites[id].context.is_under(Activity::CollectsPredictions)
            }),
            nodes,
            has_graph,
            graph_is_unused: mostly(&|id| self.graph_is_unused(id)),
            is_garbage: *growth_key == GrowthKey::Garbage,
            resets,
            levelled_off: main.is_some_and(|site| site.rise.levelled_off(last)),
            max_length: holder.and_then(|holder| holder.max_length),
            usage: main.map_or(Usage::Unknown, |site| self.usage(site)),
            evidence: Evidence::Measured,
            concatenates: mostly(&|id| self.sites[id].concatenates())
                && !main.is_some_and(piles_up),
            pinned_ratio: direct.map(|held| held.bytes).sum::<u64>() as f64 / visible.max(1) as f64,
            sites: self.groups(rising),
        };
        // With neither a holder nor measured steps, this may be any loop that builds something. And
        // data that is released again and again may well be read first, where reads were not
        // watched.
        let may_be_set_up = self.steps.evidence != Evidence::Measured && growth.holder.is_none();
        let may_be_used = growth.usage == Usage::Unknown && resets > 0 && !growth.concatenates;
        if may_be_set_up
            || (may_be_used && !has_graph && !growth.is_garbage && !growth.pins_storage())
        {
            growth.evidence = Evidence::Inferred;
        }
        Some(growth)
    }

    /// The first and the last step that add to the growth, and how many steps its rate is averaged
    /// over.
    fn step_range(self, rising: &[RisingSite]) -> (u64, u64, u64) {
        let Some(main) = rising.iter().map(|site| site.rise).max_by_key(Rise::gain) else {
            return (0, self.steps.count.saturating_sub(1), self.steps.count.max(1));
        };
        let large = rising
            .iter()
            .map(|site| site.rise)
            .filter(|rise| rise.gain() >= main.gain() / MINOR_SITE_DIVISOR);
        let first_step = large.clone().map(|rise| rise.first_step).min().unwrap_or(0);
        let last_step = large.map(|rise| rise.last_step).max().unwrap_or(0);
        (
            first_step,
            last_step,
            Rise { first_step, last_step, ..main }.steps().min(self.steps.count).max(1),
        )
    }

    fn is_cache(self, site: SiteId) -> bool {
        self.lifetimes.sites.uses[site.index()].extension.is_some()
            || self.cache_sites.contains(&site)
            || self.sites[site].context.is_under(Activity::CachesKeysAndValues)
    }

    /// Whether a later backward call needs the kept graphs. Either one was seen to read what they
    /// saved, or the run died first: the source leads from the holder to a backward call, and no
    /// call since has freed the graphs.
    fn is_used_later(
        self,
        holder: Option<&whyoom_trace::Holder>,
        main: Option<&RisingSite>,
    ) -> bool {
        let is_read = main.is_some_and(|site| {
            site.holding.is_some_and(|one| one.held.through_graph)
                && !self.graph_is_unused(site.id)
                && matches!(self.usage(site), Usage::Repeated | Usage::AtTheEnd)
        });
        let autograd = &self.lifetimes.autograd;
        let keeps_graphs = autograd
            .callers
            .values()
            .any(|call| call.options.create_graph && !call.options.accumulates);
        let last = self.lifetimes.devices.first().and_then(|device| device.steps.last);
        let died_training = self.catalog.ended(Ending::OutOfMemory)
            && (autograd.tally.backwards == 0 || last.is_some_and(|step| step.trains()));
        is_read
            || holder.is_some_and(|one| {
                one.feeds_backward && died_training && (one.backwards_since == 0 || keeps_graphs)
            })
    }

    /// How the program uses the blocks that a site has kept.
    ///
    /// Reads count only if they reach back over half of the growth, as a replay buffer's do. So a
    /// list whose last ten items are averaged is not in use, and nor is a tensor that is only
    /// copied into a larger one.
    fn usage(self, site: &RisingSite) -> Usage {
        let reads = self.lifetimes.reads.sites[site.id.index()];
        let is_cache = self.is_cache(site.id);
        let is_one_block =
            site.rise.top.blocks <= self.lifetimes.sites.histories[site.id.index()].most_per_step;
        let reaches_back =
            2 * reads.longest_wait >= site.rise.last_step.saturating_sub(site.rise.first_step);
        let is_never_cleared = self.steps.training > 0
            && self.lifetimes.sites.histories[site.id.index()].trend.resets == 0;
        let trains = |step: u64| self.steps.kind_of(step) == Some(StepKind::Training);
        match reads.late_steps.filter(|_| reaches_back) {
            _ if is_cache && (is_one_block || reads.unread + reads.read == 0) => Usage::Repeated,
            _ if reads.unread + reads.read == 0 => Usage::Unknown,
            Some((first, last))
                if first < last && is_never_cleared && !trains(first) && !trains(last) =>
            {
                Usage::InEvaluation
            }
            Some((first, last)) if first < last => Usage::Repeated,
            Some(_) => Usage::AtTheEnd,
            None => Usage::Never,
        }
    }

    fn groups(self, rising: &[RisingSite]) -> Vec<Group> {
        let mut largest: Vec<&RisingSite> = rising.iter().collect();
        largest.sort_by_key(|site| Reverse(site.rise.gain()));
        let group = |site: &&RisingSite| Group {
            bytes: site.rise.gain(),
            blocks: site.rise.top.blocks.saturating_sub(site.rise.base.blocks).max(1),
            place: self.sites.place(self.catalog, site.id),
            shape: self
                .catalog
                .tables()
                .shape(self.lifetimes.sites.uses[site.id.index()].largest.1)
                .clone(),
            ..Group::default()
        };
        largest.iter().take(MOST_SITES).map(group).collect()
    }
}
