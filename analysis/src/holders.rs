//! Who holds each site's blocks, by the vote of all the searches.

use rustc_hash::FxHashMap;
use whyoom_trace::{Held, Holder, Occasion, Role, Search, SiteId};

use crate::{
    catalog::Catalog,
    survey::{SiteHistory, Survey},
};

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

/// An old torch hides what a graph has saved. Its holder is then the variable that a call with
/// `retain_graph=True` names.
pub fn of_hidden_retained_graph<'a>(catalog: &'a Catalog, survey: &Survey) -> Option<&'a Holder> {
    catalog.graphs().flat_map(|graph| &graph.groups).find(|group| group.saved_bytes.is_none())?;
    let retains = |history: &SiteHistory| {
        history.backward_options.retain_graph && !history.backward_options.create_graph
    };
    let call = catalog.place(SiteId(survey.histories.iter().rposition(retains)? as u32));
    let (variable, _) = call.innermost()?.source.split_once(".backward(")?;
    let mut all = catalog.searches().flat_map(|search| &search.holders);
    all.find(|holder| holder.nodes > 0 && holder.path.rsplit(' ').next() == Some(variable))
}
