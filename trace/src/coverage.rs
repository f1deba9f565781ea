//! How much of each large block its readers span. A view of one row is a read of one row.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::{BlockId, Position, SiteId, records};

/// Smaller blocks are left out.
pub(crate) const SMALLEST: u64 = 256 << 10;
const MOST_BLOCKS: usize = 32;

records! {
    /// All figures count elements.
    pub struct Coverage {
        /// Where the counts of `blocks` begin and end.
        pub start: Position,
        pub end: Position,
        /// Of the blocks made and freed since the last such fact. Each counts as read once at most.
        pub sites: Vec<SiteCoverage>,
        /// The largest that are alive.
        pub blocks: Vec<BlockCoverage>,
    }

    pub struct SiteCoverage {
        pub site: SiteId,
        pub made: u64,
        pub read: u64,
    }

    pub struct BlockCoverage {
        pub block: BlockId,
        pub elements: u64,
        pub read: u64,
    }
}

#[derive(Default)]
pub(crate) struct Tally {
    pub start: Position,
    sites: BTreeMap<SiteId, SiteCoverage>,
}

impl Tally {
    #[cold]
    pub fn freed(&mut self, site: SiteId, BlockCoverage { elements, read, .. }: BlockCoverage) {
        let sum = self.sites.entry(site).or_insert(SiteCoverage { site, made: 0, read: 0 });
        sum.made = sum.made.saturating_add(elements);
        sum.read = sum.read.saturating_add(read.min(elements));
    }

    pub fn take(&mut self, end: Position, mut blocks: Vec<BlockCoverage>) -> Coverage {
        blocks.sort_unstable_by_key(|one| (Reverse(one.elements), one.block));
        blocks.truncate(MOST_BLOCKS);
        let sites = std::mem::take(&mut self.sites).into_values().collect();
        Coverage { start: self.start, end, sites, blocks }
    }
}
