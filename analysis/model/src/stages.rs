//! Runs the stages in order, and keeps their values for later questions.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;
use whyoom_trace::{Block, BlockId, Device, Result, SiteId, records};

use crate::{
    breakdown::Role,
    catalog::Catalog,
    growth::{self, FoundGrowth, Inputs},
    holders::Holders,
    lifetimes::{DeviceLife, Lifetimes},
    modules::Modules,
    passes::Passes,
    roles::{GrowingSite, Roles},
    sites::{Place, Sites},
    steps::{FirstStep, Steps},
};

records! {
    /// What the whole run showed, and the few stretches of events in a thinned trace cannot.
    pub struct Excerpts {
        pub first_steps: Vec<FirstStep>,
        pub growing_sites: Vec<GrowingSite>,
    }
}

pub struct Stages {
    pub catalog: Catalog,
    pub sites: Sites,
    pub steps: Steps,
    pub lifetimes: Lifetimes,
    pub holders: Holders,
    cache_sites: FxHashSet<SiteId>,
    pub growths: Vec<FoundGrowth>,
    pub roles: Roles,
    pub modules: Modules,
}

impl Stages {
    /// Only a thinned trace has `excerpts`. `progress` gets the share of the work that is done.
    pub(crate) fn new(
        catalog: Catalog,
        passes: &mut Passes,
        excerpts: Option<&Excerpts>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Self> {
        let sites = Sites::new(&catalog);
        let first_steps = excerpts.map(|known| &known.first_steps[..]);
        let (steps, lifetimes) = passes.read(&catalog, &sites, first_steps, progress)?;
        let holders = Holders::new(&catalog);
        let cache_sites = growth::hand_written_cache::sites(&catalog, &steps, &lifetimes.flow);
        let inputs = Inputs {
            catalog: &catalog,
            sites: &sites,
            steps: &steps,
            lifetimes: &lifetimes,
            holders: &holders,
            cache_sites: &cache_sites,
        };
        let growths = growth::find(inputs);
        let growing = growths.iter().flat_map(|found| {
            found.sites.iter().map(|&site| GrowingSite { site, leaks: found.leaks })
        });
        let roles = Roles::new(
            inputs,
            &excerpts.map_or_else(|| growing.collect(), |known| known.growing_sites.clone()),
        )?;
        let modules = Modules::new(&catalog);
        Ok(Stages {
            catalog,
            sites,
            steps,
            lifetimes,
            holders,
            cache_sites,
            growths,
            roles,
            modules,
        })
    }

    /// A block's role during the step whose first block is `first_young`.
    #[inline]
    pub fn role(&self, block: &Block, first_young: BlockId) -> Role {
        let Stages { catalog, sites, steps, lifetimes, holders, cache_sites, .. } = self;
        self.roles.of(
            Inputs { catalog, sites, steps, lifetimes, holders, cache_sites },
            block,
            first_young,
        )
    }

    /// A block's role during the step that made it.
    #[inline]
    pub fn first_role(&self, block: &Block) -> Role {
        self.role(block, BlockId(0))
    }

    pub fn place(&self, site: SiteId) -> Place {
        self.sites.place(&self.catalog, site)
    }

    /// The files and lines that take part in training: those on the stack of a backward call, or of
    /// a node in a sampled backward call's graph.
    pub fn trained_lines(&self) -> BTreeSet<(String, u32)> {
        let graphs = crate::facts!(self.catalog, Graph).flat_map(|graph| &graph.groups);
        // A node gets the site of the next allocation. A view allocates and saves nothing, so its
        // node has the site of some later line, and is left out.
        let graphs = graphs.filter(|group| group.saved_bytes != Some(0));
        let backwards = self.lifetimes.autograd.callers.keys().copied();
        let sites: BTreeSet<SiteId> = graphs.map(|group| group.site).chain(backwards).collect();
        let frames = sites.into_iter().flat_map(|site| self.catalog.stack(site));
        frames.map(|frame| (frame.file.0, frame.line)).collect()
    }

    pub fn device(&self, device: Device) -> Option<&DeviceLife> {
        self.lifetimes.devices.iter().find(|one| one.device == device)
    }
}
