//! What is alive at one position, each block with its role and holder.

use std::{cmp::Reverse, collections::BTreeMap};

use whyoom_trace::{Block, Device, Phase, Position, Result, Segment, SiteId, TensorKind, records};

use crate::{
    breakdown::{Breakdown, Role},
    evidence::Evidence,
    group::Group,
    holders::Holding,
    ledger,
    modules::{Module, Tally},
    owners::Owners,
    stages::Stages,
};

/// How many of its largest sites, holders and modules a [`Moment`] keeps.
pub const MOST_GROUPS: usize = 8;

records! {
    /// What is alive at one position.
    pub struct Moment {
        pub position: Position,
        /// `None` during a set-up.
        pub step: Option<u64>,
        pub epoch: u64,
        /// The phase of the newest block.
        pub phase: Phase,
        pub allocated: u64,
        pub reserved: u64,
        pub breakdown: Breakdown,
        pub parameters: ParameterKinds,
        /// The largest groups of blocks by site, and by holder.
        pub sites: Vec<Group>,
        pub holders: Vec<Group>,
        /// The largest groups of saved activations, by top-level module.
        pub modules: Vec<Group>,
    }

    /// The bytes of [`Role::Parameters`] by kind. A block that no search saw is in none of the
    /// kinds.
    #[derive(Copy)]
    pub struct ParameterKinds {
        pub trainable: u64,
        pub frozen: u64,
        pub sharded: u64,
        pub quantised: u64,
        pub buffers: u64,
    }
}

/// A live block, with what is known about it.
#[derive(Clone, Copy)]
pub struct Alive<'a> {
    pub block: Block,
    pub role: Role,
    /// Made before the step in progress.
    pub is_old: bool,
    pub holder: Option<(Holding<'a>, Evidence)>,
}

impl<'a> Alive<'a> {
    /// A block as it is when just allocated. Its holder is not looked up.
    pub fn young(stages: &Stages, block: Block) -> Self {
        Alive { block, role: stages.first_role(&block), is_old: false, holder: None }
    }

    pub fn path(&self) -> Option<&'a whyoom_trace::Path> {
        self.holder.map(|(holding, _)| &holding.holder.path)
    }

    /// Whether a search saw that only an exception's traceback keeps this block alive.
    pub fn is_abandoned(&self) -> bool {
        self.holder.is_some_and(|(holding, evidence)| {
            holding.is_traceback() && evidence == Evidence::Measured
        })
    }

    /// A group of this one block.
    pub fn group(&self, stages: &Stages) -> Group {
        Group {
            bytes: self.block.size,
            blocks: 1,
            role: self.role,
            place: stages.place(self.block.site),
            shape: stages.catalog.tables().shape(self.block.shape).clone(),
            holder: self.holder.map(|(holding, evidence)| holding.describe(evidence)),
        }
    }
}

pub struct LiveSet<'a> {
    stages: &'a Stages,
    pub position: Position,
    /// Oldest first.
    pub blocks: Vec<Alive<'a>>,
    pub segments: Vec<Segment>,
}

#[derive(Clone, Copy)]
struct Sum<'a> {
    bytes: u64,
    blocks: u64,
    largest: Alive<'a>,
}

impl<'a> LiveSet<'a> {
    pub fn at(stages: &'a Stages, device: Device, position: Position) -> Result<Self> {
        let Stages { catalog, steps, .. } = stages;
        let (ledger, first_young) =
            (ledger::ledger_at(&catalog.trace, position)?, steps.first_young(position));
        let blocks = ledger.blocks_on(device);
        let holders = stages.holders.at(catalog, steps, position, &blocks);
        let alive = |(block, holder): (Block, Option<(Holding<'a>, Evidence)>)| {
            let role = stages.role(&block, first_young);
            // One site in backward or in the optimizer makes both lasting blocks and temporaries. A
            // holder that was seen with the lasting ones says nothing about the temporaries, nor
            // about a workspace.
            let is_passing =
                role == Role::Temporaries && stages.sites[block.site].phase != Phase::Forward;
            let is_unrelated = |evidence| {
                evidence == Evidence::Inferred && (is_passing || role == Role::Workspaces)
            };
            Alive {
                block,
                role,
                is_old: block.id < first_young,
                holder: holder.filter(|one| !is_unrelated(one.1)),
            }
        };
        let segments =
            ledger.segments.iter().filter(|segment| segment.device == device).copied().collect();
        Ok(LiveSet {
            stages,
            position,
            blocks: blocks.into_iter().zip(holders).map(alive).collect(),
            segments,
        })
    }

    pub fn allocated(&self) -> u64 {
        self.blocks.iter().map(|alive| alive.block.size).sum()
    }

    /// The module of each block.
    pub fn modules(&self) -> Vec<Option<Module>> {
        let mut owners = Owners::new(self.stages);
        self.blocks.iter().map(|alive| owners.add(&alive.block)).collect()
    }

    /// Each block's module, role and size, as a [`Tally`] takes them.
    pub fn sizes_by_module(&self) -> Vec<(Option<Module>, Role, u64)> {
        let blocks = self.modules().into_iter().zip(&self.blocks);
        blocks.map(|(module, alive)| (module, alive.role, alive.block.size)).collect()
    }

    pub fn by_module(&self) -> Tally<'a> {
        Tally::new(&self.stages.modules.tree, self.sizes_by_module())
    }

    /// Sums the `chosen` blocks by `key`, and returns the `most` largest sums, largest first.
    pub fn groups<K: Ord>(
        &self,
        chosen: impl Fn(&Alive) -> bool,
        most: usize,
        key: impl Fn(&Alive<'a>) -> K,
    ) -> Vec<(K, Group)> {
        let mut groups: BTreeMap<K, BTreeMap<SiteId, Sum>> = BTreeMap::new();
        for alive in self.blocks.iter().filter(|alive| chosen(alive)) {
            let sites = groups.entry(key(alive)).or_default();
            let sum = sites.entry(alive.block.site).or_insert(Sum {
                bytes: 0,
                blocks: 0,
                largest: *alive,
            });
            (sum.bytes, sum.blocks) = (sum.bytes + alive.block.size, sum.blocks + 1);
            if alive.block.size > sum.largest.block.size {
                sum.largest = *alive;
            }
        }
        let sums = groups.into_iter().filter_map(|(key, sites)| {
            let largest = sites.values().rev().max_by_key(|sum| sum.bytes)?.largest;
            let total = |part: fn(&Sum) -> u64| sites.values().map(part).sum();
            Some((
                key,
                Sum { bytes: total(|sum| sum.bytes), blocks: total(|sum| sum.blocks), largest },
            ))
        });
        let mut sums: Vec<(K, Sum)> = sums.collect();
        sums.sort_by_key(|(_, sum)| Reverse(sum.bytes));
        let group = |sum: Sum| Group {
            bytes: sum.bytes,
            blocks: sum.blocks,
            ..sum.largest.group(self.stages)
        };
        sums.into_iter().take(most).map(|(key, sum)| (key, group(sum))).collect()
    }

    /// The largest holders of the `chosen` blocks.
    pub fn by_holder(&self, chosen: impl Fn(&Alive) -> bool) -> Vec<Group> {
        self.groups(chosen, MOST_GROUPS, Alive::path).into_iter().map(|(_, group)| group).collect()
    }

    pub fn moment(&self) -> Moment {
        let Stages { catalog, sites, steps, .. } = self.stages;
        let mut breakdown = Breakdown::default();
        self.blocks.iter().for_each(|alive| breakdown[alive.role] += alive.block.size);
        let modules = self.groups(
            |alive| alive.role == Role::Activations,
            MOST_GROUPS,
            |alive| catalog.outer_module(alive.block.site),
        );
        let modules =
            modules.into_iter().filter(|(name, _)| !name.is_empty()).map(|(name, mut group)| {
                group.place.module = name.into();
                group
            });
        let by_site = self.groups(|_| true, MOST_GROUPS, |alive| (alive.block.site, alive.role));
        Moment {
            position: self.position,
            step: steps.index_at(self.position),
            epoch: steps.at(self.position).map_or(0, |step| step.epoch.into()),
            phase: self
                .blocks
                .last()
                .map(|newest| sites[newest.block.site].phase)
                .unwrap_or_default(),
            allocated: self.allocated(),
            reserved: self.segments.iter().map(|segment| segment.size).sum(),
            breakdown,
            parameters: self.parameter_kinds(),
            sites: by_site.into_iter().map(|(_, group)| group).collect(),
            holders: self.by_holder(|alive| alive.holder.is_some()),
            modules: modules.collect(),
        }
    }

    fn parameter_kinds(&self) -> ParameterKinds {
        let mut kinds = ParameterKinds::default();
        for alive in self.blocks.iter().filter(|alive| alive.role == Role::Parameters) {
            *match self.stages.holders.kinds.get(&alive.block.id) {
                Some(TensorKind::Parameter) => &mut kinds.trainable,
                Some(TensorKind::FrozenParameter) => &mut kinds.frozen,
                Some(TensorKind::ShardedParameter) => &mut kinds.sharded,
                Some(TensorKind::QuantisedParameter) => &mut kinds.quantised,
                Some(TensorKind::Buffer) => &mut kinds.buffers,
                _ => continue,
            } += alive.block.size;
        }
        kinds
    }

    /// Each segment's free ranges, as address and size. Neighbouring pieces of an expandable
    /// segment count as one segment.
    pub fn free_blocks(&self) -> Vec<(Segment, Vec<(u64, u64)>)> {
        let mut used: Vec<(u64, u64)> =
            self.blocks.iter().map(|alive| (alive.block.address, alive.block.size)).collect();
        used.sort_unstable();
        let mut joined: Vec<Segment> = Vec::new();
        for &segment in &self.segments {
            match joined.last_mut() {
                Some(last) if segment.expandable && last.address + last.size == segment.address => {
                    last.size += segment.size
                }
                _ => joined.push(segment),
            }
        }
        let gaps = |segment: Segment| {
            let (mut next, end, mut free) =
                (segment.address, segment.address + segment.size, Vec::new());
            let inside = used[used.partition_point(|&(at, _)| at < next)..]
                .iter()
                .take_while(|&&(at, _)| at < end);
            for &(address, size) in inside.chain([&(end, 0)]) {
                if address > next {
                    free.push((next, address - next));
                }
                next = address.saturating_add(size);
            }
            (segment, free)
        };
        joined.into_iter().map(gaps).collect()
    }
}
