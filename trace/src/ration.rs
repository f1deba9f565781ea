//! Keeps a recording's facts within what a reader accepts, however long it runs.
//!
//! All facts of a kind are kept until that kind has used its share of the limits. Then only every
//! second one is kept, then every fourth, and so on. So a flood of marks still leaves room for the
//! searches.

use std::mem::{Discriminant, discriminant};

use rustc_hash::FxHashMap;

use crate::{
    Fact, Occasion, Omission, container,
    interner::TABLE_BYTES,
    limits,
    read_facts::{self, TableSizes},
};

/// The bytes for facts: the reader's limit, less the five tables and a margin.
const BYTES: usize = limits::FACT_BYTES - 5 * TABLE_BYTES - (4 << 20);
/// The share of the limits that one kind may use before it is thinned.
const FREE_SHARE: f64 = 1.0 / 8.0;
/// Each time that a kind has used this much more, half as many of it are kept.
const HALVING_SHARE: f64 = 1.0 / 256.0;
/// The share for all ordinary facts. The rest is saved for the searches at an OOM and at the end.
const USUAL_SHARE: f64 = 0.8;
/// The share for all facts together.
const TOTAL_SHARE: f64 = 0.99;

#[derive(Default)]
struct KindUsage {
    /// The share of the limits that this kind has used.
    spent: f64,
    seen: u64,
    /// The newest fact of this kind, if it was left out. It is written at the end of the file.
    newest: Option<Fact>,
}

/// What the facts so far have used of a reader's limits.
#[derive(Default)]
pub(crate) struct Ration {
    kinds: FxHashMap<Discriminant<Fact>, KindUsage>,
    spent: f64,
    has_omitted: bool,
}

/// The largest share that a fact takes of any of the limits. `None` for a fact that a reader would
/// refuse.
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
        let is_essential = match &fact {
            Fact::Search(search) => {
                matches!(search.occasion, Occasion::End | Occasion::OutOfMemory)
            }
            _ => false,
        };
        let kind = self.kinds.entry(discriminant(&fact)).or_default();
        let halvings = ((kind.spent - FREE_SHARE) / HALVING_SHARE).ceil() as u32;
        kind.seen += 1;
        let is_due = kind.seen.trailing_zeros() >= halvings;
        let room = if is_essential { TOTAL_SHARE } else { USUAL_SHARE } - self.spent;
        let cost = (is_due || is_essential).then(|| cost(&fact)).flatten();
        let Some(cost) = cost.filter(|&cost| cost <= room) else {
            kind.newest = Some(fact);
            return None;
        };
        (kind.spent, kind.newest) = (kind.spent + cost, None);
        self.spent += cost;
        Some(fact)
    }

    /// The newest fact of each kind where that was left out, as far as there is room.
    pub fn newest(&mut self) -> Vec<Fact> {
        let newest = self.kinds.values_mut().filter_map(|kind| kind.newest.take());
        let fits = |fact: &Fact| {
            let cost = cost(fact).filter(|cost| self.spent + cost <= TOTAL_SHARE);
            self.spent += cost.unwrap_or(0.0);
            cost.is_some()
        };
        newest.filter(fits).collect()
    }
}
