//! Coverage: how many of a large block's elements operators are given to read. An operator that
//! gets a view of one row counts as reading that row only.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::{BlockId, Position, SiteId, records};

/// Coverage is not counted for smaller blocks, which are many and matter little.
pub(crate) const SMALLEST: u64 = 256 << 10;
/// How many live blocks one [`Coverage`] lists.
const MOST_BLOCKS: usize = 32;

records! {
    /// All figures count elements.
    pub struct Coverage {
        /// The stretch of the run whose reads `blocks` counts.
        pub start: Position,
        pub end: Position,
        /// Sums over the blocks that were allocated and freed since the last `Coverage`. A block
        /// that was read several times counts no more than its own size.
        pub sites: Vec<SiteCoverage>,
        /// The largest live blocks.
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

/// Collects the next [`Coverage`].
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
