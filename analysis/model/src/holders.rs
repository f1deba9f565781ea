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

records! {
    pub struct Holder {
        pub path: Path,
        pub through_graph: bool,
        pub writes: Vec<Frame>,
        /// Inferred if it was seen with other blocks of the same site and age, and not with these.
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
        let writes = writes.iter().take(3).map(Frame::from).collect();
        Holder { path: path.clone(), writes, ..Holder::default() }
    }

    /// Whether the user's own code sets it. Nobody can `del` a library's local.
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

    /// Whether it had blocks from before the step in progress then, or else from that step.
    fn has_age(&self, is_old: bool, steps: &Steps) -> bool {
        let position = self.search.position;
        if !self.held.ids.gaps.is_empty() {
            let first_young = steps.first_young(position);
            return self.held.ids.iter().any(|id| (id < first_young) == is_old);
        }
        // Version 1 has only the age of the oldest, and about every second event is an allocation.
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

#[derive(Clone, Copy)]
struct Entry {
    fact: u32,
    holder: u32,
    held: u32,
}

/// One container, however many paths lead to it. They all have the line that writes to it in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Container<'a> {
    WrittenAt(&'a str, u32),
    ReachedBy(&'a [Part]),
}

pub struct Holders {
    /// By a container's path: the last search and holder that had a line for it.
    written: FxHashMap<Vec<Part>, (u32, u32)>,
    by_site: FxHashMap<SiteId, Vec<Entry>>,
    /// The blocks that were seen to be a parameter, a gradient or the like.
    pub kinds: FxHashMap<BlockId, TensorKind>,
}

impl Holders {
    pub fn new(catalog: &Catalog) -> Self {
        let mut by_site: FxHashMap<SiteId, Vec<Entry>> = FxHashMap::default();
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
                    by_site.entry(blocks.site).or_default().push(Entry { fact, holder, held });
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
        // The lists of one library's object, such as a metric's predictions and targets, fill together.
        let owner = match path {
            [owner @ .., Part { link: Link::Attribute, .. }, Part { link: Link::Items, .. }] => {
                owner
            }
            _ => path,
        };
        line.map_or(Container::ReachedBy(owner), |at| Container::WrittenAt(&at.file, at.line))
    }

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

    /// The holder of each of `blocks` at `position`.
    ///
    /// A search counts for blocks of the same age only. `logits` may hold a block during its step
    /// and `history` afterwards, and neither is the other's holder.
    pub fn at<'a>(
        &'a self,
        catalog: &'a Catalog,
        steps: &Steps,
        position: Position,
        blocks: &[Block],
    ) -> Vec<Option<(Holding<'a>, Evidence)>> {
        #[derive(Default)]
        struct Candidates<'a> {
            by_id: FxHashMap<BlockId, Holding<'a>>,
            best: Option<Holding<'a>>,
        }
        let candidates = |site: SiteId, is_old: bool| {
            let mut all: Vec<Holding> =
                self.of_site(catalog, site).filter(|one| one.has_age(is_old, steps)).collect();
            // A traceback keeps what was in use a moment before, so it counts only once it was seen.
            let was_seen = |one: &Holding| {
                one.search.position <= position && one.search.occasion != Occasion::End
            };
            if !self.of_site(catalog, site).any(|one| one.is_traceback() && was_seen(&one)) {
                all.retain(|one| !one.is_traceback());
            }
            all.sort_by_key(|one| {
                let is_at_the_top =
                    matches!(one.search.occasion, Occasion::Backward | Occasion::OutOfMemory);
                let distance = Reverse(one.search.position.abs_diff(position));
                (
                    one.is_users(),
                    one.search.occasion != Occasion::End,
                    is_at_the_top && !is_old,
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
            // All that predates the recording has one site, which says nothing of its holder.
            let has_place = catalog.tables().site(site).stack != Default::default();
            Candidates { by_id: by_id.collect(), best: all.last().copied().filter(|_| has_place) }
        };
        let (first_young, mut known) = (steps.first_young(position), FxHashMap::default());
        let holder = |block: &Block| {
            let is_old = block.id < first_young;
            let known: &Candidates =
                known.entry((block.site, is_old)).or_insert_with(|| candidates(block.site, is_old));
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
