//! What a block is for, told from what became of its site's blocks.

use serde::{Deserialize, Serialize};
use whyoom_trace::{Block, BlockId, Device, Dtype, Origin, Phase, Role, Shape, ShapeId, SiteId};

use crate::{Analysis, catalog::Catalog, digest::Holder, holders, survey::Survey};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub enum Category {
    Parameters,
    OptimizerState,
    SetUp,
    Leaked,
    Gradients,
    Inputs,
    Activations,
    #[default]
    Temporaries,
    Workspaces,
}

impl Category {
    /// From the longest-lived to the shortest, which is how a timeline stacks them.
    pub const ALL: [Category; 9] = [
        Category::Parameters,
        Category::OptimizerState,
        Category::SetUp,
        Category::Leaked,
        Category::Gradients,
        Category::Inputs,
        Category::Activations,
        Category::Temporaries,
        Category::Workspaces,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Category::Parameters => "parameters",
            Category::OptimizerState => "optimizer state",
            Category::SetUp => "set-up data",
            Category::Leaked => "leaked",
            Category::Gradients => "gradients",
            Category::Inputs => "inputs",
            Category::Activations => "saved activations",
            Category::Temporaries => "temporaries",
            Category::Workspaces => "workspaces",
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Category::Parameters => "The model's weights and buffers.",
            Category::OptimizerState => {
                "What the optimizer remembers for each weight, such as Adam's two averages."
            }
            Category::SetUp => "Other tensors made before the first step, such as a dataset.",
            Category::Leaked => "Tensors from earlier steps that keep piling up.",
            Category::Gradients => "The .grad of each weight.",
            Category::Inputs => "The batch and its labels.",
            Category::Activations => {
                "Results of the forward pass that autograd keeps for backward."
            }
            Category::Temporaries => "Short-lived results, and outputs.",
            Category::Workspaces => "Scratch memory for cuDNN and cuBLAS.",
        }
    }
}

/// Bytes by [`Category`], in the order of [`Category::ALL`].
pub type Breakdown = [u64; Category::ALL.len()];

#[derive(Clone, Default)]
pub struct Profile {
    /// Before the block's own shape and age are considered.
    pub category: Category,
    /// Its blocks pile up, bounded or not.
    pub grows: bool,
    pub leaks: bool,
    /// It makes autograd nodes that no backward call runs.
    pub unused_graph: bool,
    pub convolves: bool,
    pub old_holder: Option<Holder>,
    pub young_holder: Option<Holder>,
}

pub fn profiles(
    catalog: &Catalog,
    survey: &Survey,
    unused: impl Fn(SiteId) -> bool,
) -> Vec<Profile> {
    let sightings = holders::sightings(catalog);
    let retained = holders::of_hidden_retained_graph(catalog, survey);
    let ids = (0..survey.sites.len() as u32).map(SiteId);
    ids.map(|id| {
        let (site, used) = (catalog.tables().site(id), &survey.sites[id.index()]);
        let seen = sightings.get(&id).map_or(&[][..], Vec::as_slice);
        let has_role = |role| seen.iter().any(|one| one.holder.role == role);
        let in_graph = seen.iter().any(|one| one.held.through_graph);
        // In `x[:8].detach().clone()`, the slice's node is counted at the clone, which has no graph.
        let is_detached = seen.iter().any(|one| one.holder.nodes == 0) && !in_graph;
        let never_freed = used.nodes_made > 0 && used.frees == 0 && !is_detached;
        let category = match site.phase {
            _ if has_role(Role::Parameter) || has_role(Role::Buffer) => Category::Parameters,
            Phase::Earlier if has_role(Role::Gradient) => Category::Gradients,
            Phase::Forward | Phase::Earlier if has_role(Role::OptimizerState) => {
                Category::OptimizerState
            }
            Phase::Backward | Phase::Optimizer => Category::Temporaries,
            Phase::DataLoader => Category::Inputs,
            Phase::Earlier => Category::SetUp,
            _ if seen.is_empty() && catalog.builds_model(site.stack) => Category::Parameters,
            _ if !used.after_inputs
                && !catalog.is_in_module(site.stack)
                && survey.step_count > 0
                && catalog.environment.origin == Origin::Hooks =>
            {
                Category::Inputs
            }
            _ if used.frees_in_backward > 0 || in_graph || never_freed => Category::Activations,
            _ => Category::Temporaries,
        };
        let old_holder = match (holders::of_old_blocks(seen), retained) {
            (seen, Some(holder))
                if used.nodes_made > 0 && seen.is_none_or(|one| !one.is_users()) =>
            {
                Some(Holder::new(holder, true))
            }
            (seen, _) => seen.map(Holder::from),
        };
        let young_holder = holders::of_young_blocks(seen).map(Holder::from);
        Profile {
            category,
            unused_graph: unused(id) && !is_detached,
            convolves: catalog.op(id).to_lowercase().contains("conv"),
            old_holder,
            young_holder,
            ..Profile::default()
        }
    })
    .collect()
}

impl Analysis {
    /// `step_block` is the first block of the step in progress.
    #[inline]
    pub(crate) fn category(&self, block: &Block, step_block: BlockId) -> Category {
        let (profile, tables) = (&self.profiles[block.site.index()], self.catalog.tables());
        let site = tables.site(block.site);
        let is_kept = || self.survey.histories[block.site.index()].kept.contains(&block.shape);
        // cuDNN's older interface gets its scratch memory as a tensor of bytes.
        let is_scratch = || match tables.shape(block.shape) {
            Shape { dims: None, .. } => self.catalog.environment.origin == Origin::Hooks,
            Shape { dims: Some(dims), dtype, .. } => {
                profile.convolves && dims.len() == 1 && *dtype == Dtype::UINT8
            }
        };
        match (profile.category, site.phase) {
            (Category::Parameters | Category::OptimizerState | Category::Gradients, _) => {
                profile.category
            }
            (_, Phase::Earlier) => Category::SetUp,
            // A request that failed.
            _ if block.shape == ShapeId::NONE => Category::Temporaries,
            _ if profile.leaks
                && block.id < step_block
                && block.id >= self.survey.first_step_block() =>
            {
                Category::Leaked
            }
            _ if site.device != Device::Cpu
                && is_scratch()
                && !self.catalog.is_loading(block.site) =>
            {
                Category::Workspaces
            }
            (_, Phase::Backward) if is_kept() => Category::Gradients,
            (_, Phase::Optimizer) if is_kept() => Category::OptimizerState,
            (_, Phase::Forward)
                if block.id < self.survey.first_step_block() && self.survey.step_count > 0 =>
            {
                Category::SetUp
            }
            (category, _) => category,
        }
    }
}
