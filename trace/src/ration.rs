//! Keeps a recording's facts within what a reader accepts, however long it runs.
//!
//! Each kind of fact is kept whole until it has had its share of the limits. Then only every second
//! one is kept, then every fourth, so that a flood of marks leaves room for the searches.

use std::mem::{Discriminant, discriminant};

use rustc_hash::FxHashMap;

use crate::{
    Fact, Occasion, Omission, container,
    interner::TABLE_BYTES,
    limits,
    read_facts::{self, TableSizes},
};

/// What the tables leave, less a margin.
const BYTES: usize = limits::FACT_BYTES - 5 * TABLE_BYTES - (4 << 20);
/// Shares of the limits: what one kind may use freely, and what each further halving lasts for.
const FREE_SHARE: f64 = 1.0 / 8.0;
const HALVING_SHARE: f64 = 1.0 / 256.0;
/// The rest is for the searches at an OOM and at the end.
const USUAL_SHARE: f64 = 0.8;
const WHOLE: f64 = 0.99;

#[derive(Default)]
struct Kind {
    spent: f64,
    seen: u64,
    /// The newest, if it was left out. The file ends with these.
    newest: Option<Fact>,
}

#[derive(Default)]
pub(crate) struct Ration {
    kinds: FxHashMap<Discriminant<Fact>, Kind>,
    spent: f64,
    has_omitted: bool,
}

/// The share of the nearest limit that a fact takes. `None` for one that a reader would refuse.
fn cost(fact: &Fact) -> Option<f64> {
    let bytes = container::encode(fact).len() + 4;
    let shares = [
        (bytes, BYTES),
        (read_facts::entries(fact), limits::FACT_ENTRIES),
        (read_facts::listed_blocks(fact), limits::LISTED_BLOCKS),
    ];
    (bytes <= limits::FACT_SECTION_BYTES && read_facts::is_sound(fact, TableSizes::ANY))
        .then(|| shares.iter().map(|&(own, all)| own as f64 / all as f64).fold(0.0, f64::max))
}

impl Ration {
    pub fn thin(&mut self, facts: Vec<Fact>) -> Vec<Fact> {
        let count = facts.len();
        let mut kept: Vec<Fact> = facts.into_iter().filter_map(|fact| self.admit(fact)).collect();
        if kept.len() < count && !std::mem::replace(&mut self.has_omitted, true) {
            kept.push(Fact::Omitted(Omission::Facts));
        }
        kept
    }

    fn admit(&mut self, fact: Fact) -> Option<Fact> {
        if matches!(fact, Fact::Tables(_) | Fact::Omitted(_)) {
            return Some(fact);
        }
        let is_decisive = matches!(&fact, Fact::Search(search) if matches!(search.occasion, Occasion::End | Occasion::OutOfMemory));
        let kind = self.kinds.entry(discriminant(&fact)).or_default();
        let halvings = ((kind.spent - FREE_SHARE) / HALVING_SHARE).ceil() as u32;
        kind.seen += 1;
        let is_due = kind.seen.trailing_zeros() >= halvings;
        let room = if is_decisive { WHOLE } else { USUAL_SHARE } - self.spent;
        let cost = (is_due || is_decisive).then(|| cost(&fact)).flatten();
        let Some(cost) = cost.filter(|&cost| cost <= room) else {
            kind.newest = Some(fact);
            return None;
        };
        (kind.spent, kind.newest) = (kind.spent + cost, None);
        self.spent += cost;
        Some(fact)
    }

    /// The last of each kind that was left out, as far as there is room.
    pub fn newest(&mut self) -> Vec<Fact> {
        let newest = self.kinds.values_mut().filter_map(|kind| kind.newest.take());
        let fits = |fact: &Fact| {
            let cost = cost(fact).filter(|cost| self.spent + cost <= WHOLE);
            self.spent += cost.unwrap_or(0.0);
            cost.is_some()
        };
        newest.filter(fits).collect()
    }
}
