//! What is alive at one position, grouped by site, by holder and by module.

use std::{cmp::Reverse, collections::BTreeMap};

use whyoom_trace::{Block, BlockId, Device, Phase, Position, Result, Segment, SiteId};

use super::{Moment, Share};
use crate::{Analysis, categories::Category, ledger};

/// How many sites, holders and modules a digest keeps of a moment.
const LARGEST: usize = 8;

#[derive(Clone, Copy)]
pub struct Alive {
    pub block: Block,
    pub category: Category,
    /// Made before the step in progress.
    pub is_old: bool,
}

pub struct Snapshot {
    pub position: Position,
    /// Oldest first.
    pub blocks: Vec<Alive>,
    pub segments: Vec<Segment>,
}

impl Analysis {
    pub(crate) fn snapshot(&self, device: Device, position: Position) -> Result<Snapshot> {
        let ledger = ledger::ledger_at(&self.catalog.trace, position)?;
        let step_block = self.survey.step_at(position).map_or(BlockId(0), |start| start.block);
        let alive = |block| Alive {
            block,
            category: self.category(&block, step_block),
            is_old: block.id < step_block,
        };
        let segments =
            ledger.segments.iter().filter(|segment| segment.device == device).copied().collect();
        Ok(Snapshot {
            position,
            blocks: ledger.blocks_on(device).into_iter().map(alive).collect(),
            segments,
        })
    }

    pub(crate) fn holder_of(&self, alive: &Alive) -> Option<&super::Holder> {
        let profile = &self.profiles[alive.block.site.index()];
        // A site in backward makes gradients and temporaries alike, and only the first have a holder.
        let in_passing = alive.category == Category::Temporaries
            && self.catalog.phase(alive.block.site) != Phase::Forward;
        let holder = if alive.is_old { &profile.old_holder } else { &profile.young_holder };
        holder.as_ref().filter(|_| !in_passing && alive.category != Category::Workspaces)
    }

    /// Sums blocks by `key`, largest sum first. Each sum is described by its largest site.
    pub(crate) fn shares<'a, K: Ord>(
        &self,
        blocks: impl Iterator<Item = &'a Alive>,
        most: usize,
        key: impl Fn(&Alive) -> K,
    ) -> Vec<(K, Share)> {
        type Part = (u64, u64, Alive);
        let mut groups: BTreeMap<K, BTreeMap<SiteId, Part>> = BTreeMap::new();
        for alive in blocks {
            let (bytes, count, largest) = groups
                .entry(key(alive))
                .or_default()
                .entry(alive.block.site)
                .or_insert((0, 0, *alive));
            (*bytes, *count) = (*bytes + alive.block.size, *count + 1);
            if alive.block.size > largest.block.size {
                *largest = *alive;
            }
        }
        let mut sums: Vec<(K, Part)> = (groups.into_iter())
            .filter_map(|(key, sites)| {
                let (bytes, count) =
                    sites.values().fold((0, 0), |sum, part| (sum.0 + part.0, sum.1 + part.1));
                Some((key, (bytes, count, sites.values().rev().max_by_key(|part| part.0)?.2)))
            })
            .collect();
        sums.sort_by_key(|(_, part)| Reverse(part.0));
        sums.into_iter()
            .take(most)
            .map(|(key, (bytes, blocks, alive))| {
                (key, Share { bytes, blocks, ..self.share(&alive) })
            })
            .collect()
    }

    pub(crate) fn share(&self, alive: &Alive) -> Share {
        Share {
            bytes: alive.block.size,
            blocks: 1,
            category: alive.category,
            place: self.catalog.place(alive.block.site),
            shape: self.catalog.tables().shape(alive.block.shape).to_string(),
            holder: self.holder_of(alive).cloned(),
        }
    }

    /// The largest holders of `blocks`.
    pub(crate) fn by_holder<'a>(&self, blocks: impl Iterator<Item = &'a Alive>) -> Vec<Share> {
        without_keys(self.shares(blocks, LARGEST, |alive| {
            self.holder_of(alive).map(|holder| holder.path.as_str())
        }))
    }

    pub(crate) fn moment(&self, snapshot: &Snapshot) -> Moment {
        let (blocks, position) = (&snapshot.blocks, snapshot.position);
        let mut breakdown = [0; Category::ALL.len()];
        blocks.iter().for_each(|alive| breakdown[alive.category as usize] += alive.block.size);
        let activations = blocks.iter().filter(|alive| alive.category == Category::Activations);
        let modules =
            self.shares(activations, LARGEST, |alive| self.catalog.outer_module(alive.block.site));
        let modules =
            modules.into_iter().filter(|(name, _)| !name.is_empty()).map(|(name, mut share)| {
                share.place.module = name.to_owned();
                share
            });
        let surveyed = self.survey.devices.first().map(|device| &device.steps.buckets);
        let steps = self
            .digest
            .devices
            .first()
            .map(|device| &device.steps)
            .or(surveyed)
            .map_or(&[][..], Vec::as_slice);
        let newest = blocks.last().map(|alive| self.catalog.phase(alive.block.site));
        Moment {
            position,
            step: self.survey.step_at(position).map(|start| start.index),
            epoch: steps.iter().rfind(|step| step.start < position).map_or(0, |step| step.epoch),
            phase: newest.unwrap_or_default(),
            allocated: breakdown.iter().sum(),
            reserved: snapshot.segments.iter().map(|segment| segment.size).sum(),
            breakdown,
            sites: without_keys(
                self.shares(blocks.iter(), LARGEST, |alive| (alive.block.site, alive.category)),
            ),
            holders: self.by_holder(blocks.iter().filter(|alive| self.holder_of(alive).is_some())),
            modules: modules.collect(),
        }
    }
}

pub fn without_keys<K>(shares: Vec<(K, Share)>) -> Vec<Share> {
    shares.into_iter().map(|(_, share)| share).collect()
}

impl Snapshot {
    /// Each segment's free ranges, as address and size. Neighbouring mappings count as one.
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
