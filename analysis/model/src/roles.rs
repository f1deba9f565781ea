//! The sixth stage: what each block is for.
//!
//! A block's role is what a search saw it to be. Failing that, its stack decides, and failing that,
//! how it was freed. The site alone is not enough: two blocks from one line of backward may be a
//! gradient and a temporary.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_semantics::Activity;
use whyoom_trace::{
    Block, BlockId, Capability, Dtype, Phase, Result, Shape, ShapeId, SiteId, TensorKind, records,
};

use crate::{breakdown::Role, earlier, facts, growth::Inputs, lifetimes::Fate};

records! {
    /// A site whose blocks pile up, and whether that growth is a leak.
    pub struct GrowingSite {
        pub site: SiteId,
        pub leaks: bool,
    }
}

/// What is true of all of a site's blocks.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct SiteRole {
    /// Its blocks pile up, bounded or not.
    pub grows: bool,
    pub leaks: bool,
    /// It makes autograd nodes that no backward call runs.
    pub unused_graph: bool,
    /// The role of each of its blocks that has none in `Roles::known`, however the block ends.
    fixed: Option<Role>,
    /// Some of its blocks are in `Roles::known`. For other sites the look-up is skipped.
    has_known_blocks: bool,
    is_input: bool,
    is_cache: bool,
    /// Its blocks are saved by autograd, as a search saw or as its nodes suggest.
    in_graph: bool,
    /// The fate of most of its blocks that were freed.
    usual_fate: Option<Fate>,
}

pub struct Roles {
    pub sites: Vec<SiteRole>,
    /// Single blocks whose role a search saw, or their size shows.
    known: FxHashMap<BlockId, Role>,
}

fn role_of(kind: TensorKind) -> Option<Role> {
    match kind {
        TensorKind::Gradient => Some(Role::Gradients),
        TensorKind::OptimizerState => Some(Role::OptimizerState),
        TensorKind::Other | TensorKind::Input => None,
        _ => Some(Role::Parameters),
    }
}

impl Roles {
    pub fn new(inputs: Inputs, growing: &[GrowingSite]) -> Result<Self> {
        let Inputs { catalog, sites, lifetimes, holders, .. } = inputs;
        let mut known = earlier::roles(catalog, sites, lifetimes)?;
        // A block that predates the recording and has a holder is set-up data or a saved
        // activation, unless a search saw it to be something more exact, which is added next.
        for id in catalog.site_ids().filter(|&id| sites[id].phase == Phase::Earlier) {
            for held in holders.of_site(catalog, id).map(|one| one.held) {
                let role = if held.through_graph { Role::Activations } else { Role::SetUp };
                known.extend(held.ids.iter().map(|block| (block, role)));
            }
        }
        known.extend(holders.kinds.iter().filter_map(|(&id, &kind)| Some((id, role_of(kind)?))));
        let called: FxHashSet<SiteId> = facts!(catalog, Call)
            .flat_map(|call| &call.inputs)
            .filter_map(|input| input.site)
            .collect();
        let mut all: Vec<SiteRole> =
            catalog.site_ids().map(|id| site_role(inputs, id, called.contains(&id))).collect();
        for &GrowingSite { site, leaks } in growing {
            all.get_mut(site.index())
                .into_iter()
                .for_each(|site| (site.grows, site.leaks) = (true, leaks));
        }
        Ok(Roles { sites: all, known })
    }

    /// A block's role during the step whose first block is `first_young`. The step matters only for
    /// a leak, whose blocks count as leaked once their own step is over.
    #[inline]
    pub fn of(&self, inputs: Inputs, block: &Block, first_young: BlockId) -> Role {
        let (site, meaning) = (&self.sites[block.site.index()], &inputs.sites[block.site]);
        let is_set_up = inputs.steps.is_set_up(block.id);
        if site.leaks && block.id < first_young && block.id >= inputs.steps.first_block() {
            return Role::Leaked;
        }
        let known = if site.has_known_blocks { self.known.get(&block.id).copied() } else { None };
        if let Some(role) = known.or(site.fixed) {
            return role;
        }
        let fates = &inputs.lifetimes.fates;
        let fate = fates.of(block.id).or(site.usual_fate).unwrap_or(Fate::Alive);
        // A block that is alive at the end has outlived its call only if that call had ended.
        let is_kept = fate == Fate::Kept
            || (fate == Fate::Alive && fates.unfinished_from.is_none_or(|first| block.id < first));
        match meaning.phase {
            Phase::Earlier => Role::Unknown,
            // Only a request that failed has no shape.
            _ if block.shape == ShapeId::NONE => Role::Temporaries,
            _ if is_workspace(inputs, block) => Role::Workspaces,
            // Under `create_graph=True`, backward builds a graph of its own.
            Phase::Backward if is_kept && inputs.catalog.tables().site(block.site).grad_enabled => {
                Role::Activations
            }
            Phase::Backward if is_kept => Role::Gradients,
            Phase::Optimizer if is_kept => Role::OptimizerState,
            Phase::Backward | Phase::Optimizer => Role::Temporaries,
            Phase::DataLoader => Role::Inputs,
            _ if site.is_cache => Role::KvCache,
            _ if is_set_up && inputs.steps.count > 0 => Role::SetUp,
            _ if site.is_input => Role::Inputs,
            _ if fate == Fate::Saved || site.in_graph => Role::Activations,
            _ if fate == Fate::Alive && site.usual_fate == Some(Fate::Saved) => Role::Activations,
            // A snapshot does not show whether a live block is waiting for a backward call.
            _ if fate == Fate::Alive
                && site.usual_fate.is_none()
                && !inputs.catalog.has(Capability::Autograd) =>
            {
                Role::Unknown
            }
            _ => Role::Temporaries,
        }
    }
}

#[inline]
fn is_workspace(inputs: Inputs, block: &Block) -> bool {
    let (tables, meaning) = (inputs.catalog.tables(), &inputs.sites[block.site]);
    let is_scratch = match tables.shape(block.shape) {
        Shape { dims: None, .. } => inputs.catalog.has(Capability::Shapes),
        // A convolution may get cuDNN's workspace as a flat tensor of bytes.
        Shape { dims: Some(dims), dtype, .. } => {
            meaning.operator.convolves && dims.len() == 1 && *dtype == Dtype::UINT8
        }
    };
    is_scratch
        && !tables.site(block.site).device.is_host()
        && !meaning.context.is_under(Activity::LoadsCheckpoint)
}

fn site_role(inputs: Inputs, id: SiteId, feeds_a_model: bool) -> SiteRole {
    let Inputs { catalog, sites, steps, lifetimes, holders, .. } = inputs;
    let (meaning, context, used) =
        (&sites[id], &sites[id].context, &lifetimes.sites.uses[id.index()]);
    let mut holdings = holders.of_site(catalog, id);
    let direct = holdings.clone().filter(|one| !one.held.through_graph);
    let seen_as = direct.clone().filter_map(|one| role_of(one.holder.kind)).min();
    let moves_model = context.is_under(Activity::MovesModel);
    let fixed = match meaning.phase {
        _ if context.is_under(Activity::Communicates) && seen_as != Some(Role::Gradients) => {
            Some(Role::Communication)
        }
        _ if context.is_under(Activity::FetchesWeights) => Some(Role::Parameters),
        Phase::Earlier if context.builds_model() => Some(Role::Parameters),
        Phase::Earlier if context.is_under(Activity::Optimizes) => Some(Role::OptimizerState),
        Phase::Earlier if context.is_under(Activity::CachesKeysAndValues) => Some(Role::KvCache),
        Phase::Forward if seen_as.is_some() => seen_as,
        // An offloading hook moves a model from inside that model's own call.
        Phase::Forward if moves_model => Some(Role::Parameters),
        Phase::Forward if context.builds_model() && direct.count() == 0 => Some(Role::Parameters),
        _ => None,
    };
    // What a step allocates before its first model call or autograd node is its input.
    let precedes_model = !used.after_inputs && steps.count > 0 && catalog.has(Capability::Autograd);
    let makes_nodes = lifetimes.autograd.sites[id.index()].made > 0;
    let usual_fate = if used.frees == 0 {
        None
    } else if 2 * used.kept > used.frees {
        Some(Fate::Kept)
    } else if 2 * used.saved > used.frees {
        Some(Fate::Saved)
    } else {
        Some(Fate::Passing)
    };
    SiteRole {
        unused_graph: inputs.graph_is_unused(id),
        fixed,
        // A search may see a gathered copy of sharded weights as a module's parameter. It counts as
        // communication all the same.
        has_known_blocks: fixed != Some(Role::Communication)
            && (seen_as.is_some() || meaning.phase == Phase::Earlier),
        is_input: !context.in_model() && (precedes_model || (feeds_a_model && !makes_nodes)),
        is_cache: used.extension.is_some() || context.is_under(Activity::CachesKeysAndValues),
        in_graph: holdings.any(|one| one.held.through_graph)
            || (makes_nodes && used.frees == 0 && !inputs.is_detached(id)),
        usual_fate,
        ..SiteRole::default()
    }
}
