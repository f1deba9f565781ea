//! Who holds each site's blocks, by the vote of all the searches.

use rustc_hash::FxHashMap;
use whyoom_trace::{Held, Holder, Occasion, Role, Search, SiteId};

use crate::catalog::Catalog;

#[derive(Clone, Copy)]
pub struct Sighting<'a> {
    pub search: &'a Search,
    pub holder: &'a Holder,
    pub held: &'a Held,
}

impl Sighting<'_> {
    /// Whether the user would know the name: it is not a local of a library's function.
    pub fn is_users(&self) -> bool {
        !self.holder.writes.is_empty() || self.holder.role != Role::Other || self.holder.unreachable
    }
}

pub fn sightings(catalog: &Catalog) -> FxHashMap<SiteId, Vec<Sighting<'_>>> {
    let mut by_site: FxHashMap<SiteId, Vec<Sighting>> = FxHashMap::default();
    for search in catalog.searches() {
        for holder in &search.holders {
            for held in &holder.blocks {
                by_site.entry(held.site).or_default().push(Sighting { search, holder, held });
            }
        }
    }
    by_site
}

/// The holder of a site's blocks once their step is over: the one seen with the oldest.
pub fn of_old_blocks<'a>(seen: &[Sighting<'a>]) -> Option<Sighting<'a>> {
    seen.iter()
        .copied()
        .max_by_key(|one| (one.is_users(), one.search.occasion != Occasion::End, one.held.age))
}

/// The holder of a site's blocks during their own step, best seen when memory is highest.
pub fn of_young_blocks<'a>(seen: &[Sighting<'a>]) -> Option<Sighting<'a>> {
    let at_the_top =
        |one: &Sighting| matches!(one.search.occasion, Occasion::Backward | Occasion::OutOfMemory);
    seen.iter().copied().max_by_key(|one| {
        (one.is_users(), at_the_top(one), std::cmp::Reverse(one.held.age / one.held.count.max(1)))
    })
}
