//! The fourth stage: who was seen to hold which blocks, and when.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use whyoom_trace::{
    Block, BlockId, Fact, Held, Link, Occasion, Part, Path, Position, Search, SiteId, SourceLine,
    TensorKind, records,
};

use crate::{
    catalog::{Catalog, Frame},
    evidence::Evidence,
    facts,
    steps::Steps,
};

/// A holder keeps this many of the lines that write to it.
const MOST_WRITES: usize = 3;

records! {
    /// A path from one of the program's variables to some blocks, such as `history[*].loss`.
    pub struct Holder {
        pub path: Path,
        /// The path leads to a tensor whose autograd graph has saved the blocks.
        pub through_graph: bool,
        /// The lines that assign or append to it, likeliest first.
        pub writes: Vec<Frame>,
        /// Inferred if a search saw it hold other blocks of the same site and age, but not these.
        pub evidence: Evidence,
    }
}

impl Holder {
    pub(crate) fn new(
        holder: &whyoom_trace::Holder,
        through_graph: bool,
        evidence: Evidence,
    ) -> Self {
        Holder { through_graph, evidence, ..Holder::written_at(&holder.path, &holder.writes) }
    }

    pub(crate) fn written_at(path: &Path, writes: &[SourceLine]) -> Self {
        let writes = writes.iter().take(MOST_WRITES).map(Frame::from).collect();
        Holder { path: path.clone(), writes, ..Holder::default() }
    }

    /// Whether the user's own code writes to it. If not, it may be a library's local variable,
    /// which the user cannot `del`.
    pub fn is_users(&self) -> bool {
        !self.writes.is_empty()
    }
}

/// One search's finding that a holder had some of a site's blocks.
#[derive(Clone, Copy)]
pub struct Holding<'a> {
    pub search: &'a Search,
    pub holder: &'a whyoom_trace::Holder,
    pub held: &'a Held,
}

impl Holding<'_> {
    /// Whether the user would know the name: it is not a local of a library's function.
    pub fn is_users(&self) -> bool {
        !self.holder.writes.is_empty()
            || self.holder.kind != TensorKind::Other
            || self.holder.unreachable
            || self.is_traceback()
    }

    pub fn is_traceback(&self) -> bool {
        self.holder.path.has(Link::Raised)
    }

    /// With `is_old`, whether any of the blocks is from before the step that the search ran in.
    /// Without, whether any is from that step.
    fn has_age(&self, is_old: bool, steps: &Steps) -> bool {
        let position = self.search.position;
        if !self.held.ids.gaps.is_empty() {
            let first_young = steps.first_young(position);
            return self.held.ids.iter().any(|id| (id < first_young) == is_old);
        }
        // Version 1 has no block ids, only the age of the oldest block. That age counts
        // allocations, and `into_step` counts events, of which about half are allocations.
        let into_step = steps.at(position).map_or(position, |step| position - step.time.position);
        let has_old = self.held.age >= into_step;
        if is_old {
            has_old || 2 * self.held.age >= into_step
        } else {
            !has_old || self.held.count > 1
        }
    }

    pub fn describe(&self, evidence: Evidence) -> Holder {
        Holder::new(self.holder, self.held.through_graph, evidence)
    }
}

/// Whether the search at the end names these holdings' blocks as well as an earlier one does.
///
/// By the end, a function may have returned its list to another name than the one that grew it.
/// Global variables are still there to be seen. And the earlier searches may be long out of date,
/// since they stop once their time is spent.
pub fn trusts_the_end<'a>(mut holdings: impl Iterator<Item = Holding<'a>>) -> bool {
    holdings.all(|one| !one.holder.unreachable && !one.holder.path.has(Link::Local))
}

/// Where a [`Holding`] is: indexes into the trace's facts, that search's holders, and that holder's
/// blocks.
#[derive(Clone, Copy)]
struct HoldingIndex {
    fact: u32,
    holder: u32,
    held: u32,
}

/// Identifies a container that several paths may lead to. The line that writes to it is the same by
/// all of them, so the path is used only if no such line is known.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Container<'a> {
    WrittenAt(&'a str, u32),
    ReachedBy(&'a [Part]),
}

pub struct Holders {
    /// By a container's path: the indexes of the last search, and of the holder in it, that knew a
    /// line which writes to the container.
    written: FxHashMap<Vec<Part>, (u32, u32)>,
    by_site: FxHashMap<SiteId, Vec<HoldingIndex>>,
    /// The blocks that were seen to be a parameter, a gradient or the like.
    pub kinds: FxHashMap<BlockId, TensorKind>,
}

impl Holders {
    pub fn new(catalog: &Catalog) -> Self {
        let mut by_site: FxHashMap<SiteId, Vec<HoldingIndex>> = FxHashMap::default();
        let mut written = FxHashMap::default();
        let named = facts!(catalog, Tensor).filter(|tensor| tensor.kind != TensorKind::Input);
        let mut kinds: FxHashMap<_, _> =
            named.filter_map(|tensor| Some((tensor.block?, tensor.kind))).collect();
        for (fact, found) in (0..).zip(&catalog.trace.facts) {
            let Fact::Search(search) = found else { continue };
            for (holder, found) in (0..).zip(&search.holders) {
                if !found.writes.is_empty() {
                    written.insert(found.path.container().to_vec(), (fact, holder));
                }
                for (held, blocks) in (0..).zip(&found.blocks) {
                    by_site.entry(blocks.site).or_default().push(HoldingIndex {
                        fact,
                        holder,
                        held,
                    });
                    if found.kind != TensorKind::Other && !blocks.through_graph {
                        kinds.extend(blocks.ids.iter().map(|id| (id, found.kind)));
                    }
                }
            }
        }
        Holders { written, by_site, kinds }
    }

    pub fn container<'a>(
        &self,
        catalog: &'a Catalog,
        holder: &'a whyoom_trace::Holder,
    ) -> Container<'a> {
        let path = holder.path.container();
        let line = self.written.get(path).and_then(|&(fact, holder)| {
            match &catalog.trace.facts[fact as usize] {
                Fact::Search(search) => search.holders[holder as usize].writes.first(),
                _ => None,
            }
        });
        // Lists that are attributes of one object fill together, as a metric's predictions and
        // targets do, so they count as one container.
        let owner = match path {
            [owner @ .., Part { link: Link::Attribute, .. }, Part { link: Link::Items, .. }] => {
                owner
            }
            _ => path,
        };
        line.map_or(Container::ReachedBy(owner), |at| Container::WrittenAt(&at.file, at.line))
    }

    /// Every sighting of a holder with blocks from `site`, in the order of the searches.
    pub fn of_site<'a>(
        &'a self,
        catalog: &'a Catalog,
        site: SiteId,
    ) -> impl Iterator<Item = Holding<'a>> + Clone {
        self.by_site.get(&site).into_iter().flatten().filter_map(|entry| {
            let Fact::Search(search) = &catalog.trace.facts[entry.fact as usize] else {
                return None;
            };
            let holder = &search.holders[entry.holder as usize];
            Some(Holding { search, holder, held: &holder.blocks[entry.held as usize] })
        })
    }

    /// The holder of each of `blocks` at `position`, and whether it was seen with that very block.
    ///
    /// A sighting counts only for blocks of the same age, young or old. `logits` may hold a block
    /// during the step that made it, and `history` may hold it afterwards. So `logits` says nothing
    /// about the site's old blocks, and `history` nothing about its young ones.
    pub fn at<'a>(
        &'a self,
        catalog: &'a Catalog,
        steps: &Steps,
        position: Position,
        blocks: &[Block],
    ) -> Vec<Option<(Holding<'a>, Evidence)>> {
        /// The possible holders of one site's blocks of one age.
        #[derive(Default)]
        struct Candidates<'a> {
            by_id: FxHashMap<BlockId, Holding<'a>>,
            /// For a block that no search saw.
            best: Option<Holding<'a>>,
        }
        let candidates = |site: SiteId, is_old: bool| {
            let mut all: Vec<Holding> =
                self.of_site(catalog, site).filter(|one| one.has_age(is_old, steps)).collect();
            // Before the exception, the same blocks had ordinary holders. So a traceback counts
            // only if a search had seen it by `position`.
            let was_seen = |one: &Holding| {
                one.search.position <= position && one.search.occasion != Occasion::End
            };
            if !self.of_site(catalog, site).any(|one| one.is_traceback() && was_seen(&one)) {
                all.retain(|one| !one.is_traceback());
            }
            let trusts_the_end = is_old && trusts_the_end(all.iter().copied());
            // Best last: a name that the user knows, then a search that can be trusted, then for
            // young blocks a search near a step's peak, and then the nearest in time.
            all.sort_by_key(|one| {
                let is_near_step_peak =
                    matches!(one.search.occasion, Occasion::Backward | Occasion::OutOfMemory);
                let distance = Reverse(one.search.position.abs_diff(position));
                (
                    one.is_users(),
                    trusts_the_end || one.search.occasion != Occasion::End,
                    is_near_step_peak && !is_old,
                    distance,
                )
            });
            let by_id = all.iter().flat_map(|&one| {
                let first_young = steps.first_young(one.search.position);
                one.held
                    .ids
                    .iter()
                    .filter(move |&id| (id < first_young) == is_old)
                    .map(move |id| (id, one))
            });
            // All blocks that predate the recording share one site with no stack, so the holder of
            // one says nothing about the others.
            let has_place = catalog.tables().site(site).stack != Default::default();
            Candidates { by_id: by_id.collect(), best: all.last().copied().filter(|_| has_place) }
        };
        let (first_young, mut known) = (steps.first_young(position), FxHashMap::default());
        let holder = |block: &Block| {
            let is_old = block.id < first_young;
            let known: &Candidates =
                known.entry((block.site, is_old)).or_insert_with(|| candidates(block.site, is_old));
            // A name that the user knows is better than a library's, even if only the library's was
            // seen with this block.
            let seen = known
                .by_id
                .get(&block.id)
                .filter(|seen| seen.is_users() || !known.best.is_some_and(|best| best.is_users()));
            seen.map(|&seen| (seen, Evidence::Measured))
                .or(known.best.map(|best| (best, Evidence::Inferred)))
        };
        blocks.iter().map(holder).collect()
    }
}
