//! Finds the loops whose rounds are a run's steps, from the order of its call sites alone.
//!
//! Where two successive stacks part, they are in the same function. If the later one is at an
//! earlier instruction, that function has looped. The training loop is the busiest loop around
//! the commonest `backward()` call. Loops that call a model outside it, or rarely, evaluate.

use rustc_hash::FxHashMap;
use whyoom_trace::{Note, Phase, Result, Site, SiteId, StackId, Tables};

use crate::catalog::Catalog;

/// More evaluation loops than this are noise.
const MOST_LOOPS: usize = 8;
/// Only the busiest jumps are weighed, which bounds the work on any trace.
const MOST_CANDIDATES: usize = 256;

/// A jump back, between two frames of one call. It spans the body of a loop.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Debug)]
pub struct Jump {
    pub to: StackId,
    pub from: StackId,
}

impl Jump {
    /// The jump between two successive stacks, if there is one.
    pub fn between(tables: &Tables, earlier: StackId, later: StackId) -> Option<Jump> {
        let outermost_first = |stack| tables.ancestry(stack).collect::<Vec<_>>().into_iter().rev();
        let (from, to) =
            outermost_first(earlier).zip(outermost_first(later)).find(|(a, b)| a != b)?;
        let (source, target) = (tables.frame(from), tables.frame(to));
        let same_function = (source.file, source.function) == (target.file, target.function);
        (same_function && target.order < source.order).then_some(Jump { to, from })
    }

    /// Whether a stack is in the loop's body.
    pub fn spans(&self, tables: &Tables, stack: StackId) -> bool {
        let (first, last) = (tables.frame(self.to), tables.frame(self.from));
        let level = tables.ancestry(stack).find(|&at| tables.caller(at) == tables.caller(self.to));
        level.map(|at| tables.frame(at)).is_some_and(|frame| {
            (frame.file, frame.function) == (first.file, first.function)
                && (first.order..=last.order).contains(&frame.order)
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Loop {
    pub body: Jump,
    /// A jump back across this stack ends a round. Jumps of inner loops do not cross it.
    pub pivot: StackId,
    pub trains: bool,
}

#[derive(Clone, Debug)]
pub enum Rhythm {
    /// Evaluation loops come first, since they may lie inside the training loop.
    Loops(Vec<Loop>),
    /// A loop of one statement makes no visible jump, so each return to this site is a step.
    Site { site: SiteId, every_time: bool },
    /// No step repeats. The one step starts with the first model call or autograd node.
    Once,
}

#[derive(Clone, Copy, Default)]
struct Visits {
    count: u64,
    /// Visits that did not directly follow another of the same site.
    returns: u64,
    backwards: u64,
}

/// Follows the succession of sites in each thread. Threads are told by their outermost function.
pub struct Succession {
    /// By site. Backward's own sites follow no loop of the program's.
    threads: Vec<Option<u8>>,
    last: [SiteId; 256],
}

impl Succession {
    pub fn new(tables: &Tables) -> Self {
        let mut roots = FxHashMap::default();
        let threads = tables.sites.iter().map(|site| {
            let root = tables.frame(tables.ancestry(site.stack).last()?);
            let next = roots.len().min(255) as u8;
            // A sampler allocates once more after the last batch, which starts no step.
            let follows =
                !shuffles(tables, site) && !matches!(site.phase, Phase::Backward | Phase::Earlier);
            follows.then(|| *roots.entry((root.file, root.function)).or_insert(next))
        });
        Succession { threads: threads.collect(), last: [SiteId::NONE; 256] }
    }

    /// The site before this one in its thread.
    #[inline]
    pub fn follow(&mut self, site: SiteId) -> Option<SiteId> {
        Some(std::mem::replace(&mut self.last[usize::from(self.threads[site.index()]?)], site))
    }
}

/// Whether a site is a DataLoader's sampler, which allocates indexes and no batch.
pub fn shuffles(tables: &Tables, site: &Site) -> bool {
    site.phase == Phase::DataLoader
        && tables.text(tables.frame(site.stack).file).ends_with("sampler.py")
}

/// The site at which a note shows the program to be. A release may be the allocator's own doing.
#[inline]
pub fn site_of(note: &Note) -> Option<SiteId> {
    note.site().filter(|_| !matches!(note, Note::Release { .. }))
}

/// The first pass over a trace.
pub fn find(catalog: &Catalog, progress: &mut dyn FnMut(u64)) -> Result<Rhythm> {
    let tables = catalog.tables();
    let mut succession = Succession::new(tables);
    let mut visits = vec![Visits::default(); tables.sites.len()];
    // A site nearly always follows the same site, so only changes go to the map.
    let mut usual = vec![(SiteId::NONE, 0u64); tables.sites.len()];
    let mut pairs: FxHashMap<(SiteId, SiteId), u64> = FxHashMap::default();
    for (index, span) in catalog.trace.spans().enumerate() {
        catalog.trace.span(index)?.sites(|site, note| {
            if note.is_none_or(|note| site_of(note).is_some())
                && let Some(before) = succession.follow(site)
            {
                let visits = &mut visits[site.index()];
                visits.count += 1;
                visits.backwards += u64::from(matches!(note, Some(Note::BackwardStart { .. })));
                if before != site {
                    visits.returns += 1;
                    let usual = &mut usual[site.index()];
                    if usual.0 != before {
                        *pairs.entry((usual.0, site)).or_default() += usual.1;
                        *usual = (before, 0);
                    }
                    usual.1 += 1;
                }
            }
        })?;
        progress(span.end);
    }
    let pending = usual
        .iter()
        .enumerate()
        .map(|(site, &(before, count))| ((before, SiteId(site as u32)), count));
    let mut jumps: FxHashMap<Jump, u64> = FxHashMap::default();
    for ((before, site), count) in pairs.into_iter().chain(pending).filter(|&(_, count)| count > 0)
    {
        if let Some(jump) =
            Jump::between(tables, tables.site(before).stack, tables.site(site).stack)
        {
            *jumps.entry(jump).or_default() += count;
        }
    }
    let mut jumps: Vec<(Jump, u64)> = jumps.into_iter().collect();
    jumps.sort_unstable_by_key(|&(jump, count)| (std::cmp::Reverse(count), jump));
    Ok(Chooser::new(catalog, visits).choose(&jumps))
}

struct Chooser<'a> {
    catalog: &'a Catalog,
    visits: Vec<Visits>,
    /// The sites that do the program's work: those in a model, or failing that, any but set-up.
    workers: Vec<SiteId>,
    has_models: bool,
}

impl<'a> Chooser<'a> {
    fn new(catalog: &'a Catalog, visits: Vec<Visits>) -> Self {
        let stack = |site: &SiteId| catalog.tables().site(*site).stack;
        let visited =
            (0..visits.len() as u32).map(SiteId).filter(|site| visits[site.index()].count > 0);
        let (in_model, others): (Vec<_>, Vec<_>) = visited
            .filter(|site| !catalog.builds_model(stack(site)))
            .partition(|site| catalog.is_in_module(stack(site)));
        let has_models = in_model.iter().any(|site| visits[site.index()].count >= 2);
        let workers = if has_models { in_model } else { others };
        Chooser { catalog, visits, workers, has_models }
    }

    fn choose(&self, jumps: &[(Jump, u64)]) -> Rhythm {
        let tables = self.catalog.tables();
        let anchor = self.anchor();
        let around = |anchor: StackId| jumps.iter().find(|(jump, _)| jump.spans(tables, anchor));
        let training =
            anchor.and_then(|pivot| Some(Loop { body: around(pivot)?.0, pivot, trains: true }));
        let rounds = anchor.and_then(around).map_or(0, |&(_, count)| count + 1);
        let candidates = jumps.iter().filter(|(jump, _)| {
            !self.catalog.is_in_module(jump.to)
                && !self.catalog.builds_model(jump.to)
                && anchor.is_none_or(|anchor| !jump.spans(tables, anchor))
        });
        let mut loops = self.evaluation_loops(candidates.take(MOST_CANDIDATES), training, rounds);
        loops.extend(training);
        match self.recurring_site() {
            _ if training.is_some() => Rhythm::Loops(loops),
            // One backward call with no loop around it: what loops before it is part of its step.
            _ if anchor.is_some() => Rhythm::Once,
            _ if !loops.is_empty() => Rhythm::Loops(loops),
            recurring => recurring.unwrap_or(Rhythm::Once),
        }
    }

    /// The commonest `backward()` call. Imports have none, but may have optimizer steps.
    fn anchor(&self) -> Option<StackId> {
        let sites = &self.catalog.tables().sites;
        let commonest = |count: &dyn Fn(usize) -> u64| {
            (0..sites.len()).rev().filter(|&site| count(site) > 0).max_by_key(|&site| count(site))
        };
        let optimizer = |site: usize| {
            if sites[site].phase == Phase::Optimizer { self.visits[site].count } else { 0 }
        };
        commonest(&|site| self.visits[site].backwards)
            .or_else(|| commonest(&optimizer))
            .map(|site| sites[site].stack)
    }

    fn evaluation_loops<'j>(
        &self,
        candidates: impl Iterator<Item = &'j (Jump, u64)>,
        training: Option<Loop>,
        training_rounds: u64,
    ) -> Vec<Loop> {
        let tables = self.catalog.tables();
        let work = |jump: &Jump| -> u64 {
            let inside =
                self.workers.iter().filter(|&&site| jump.spans(tables, tables.site(site).stack));
            inside.map(|site| self.visits[site.index()].count).sum()
        };
        // A loop inside the training step that runs on most steps, say over time, is part of it.
        let is_part_of_training = |jump: &Jump, count: u64| {
            let rounds = self
                .visits
                .iter()
                .zip(&tables.sites)
                .filter(|(_, site)| tables.ancestry(site.stack).any(|at| at == jump.from));
            let entries = rounds
                .map(|(visits, _)| visits.returns)
                .filter(|&returns| returns > 0)
                .min()
                .unwrap_or(0)
                .saturating_sub(count);
            training.is_some_and(|training| training.body.spans(tables, jump.to))
                && (entries == 0 || 2 * entries >= training_rounds)
        };
        let mut weighed: Vec<(Jump, u64, u64)> = candidates
            .filter(|&&(jump, count)| !is_part_of_training(&jump, count))
            .map(|&(jump, count)| (jump, count, work(&jump)))
            .filter(|&(_, count, work)| {
                work > 0 && (self.has_models || (training.is_none() && count >= 2))
            })
            .collect();
        // Prefer the batches to the epochs around them: of loops with nearly the same work, the
        // one with more rounds.
        let all = weighed.clone();
        weighed.retain(|&(outer, count, work)| {
            !all.iter().any(|&(inner, more, its)| {
                more > count
                    && 5 * its >= 4 * work
                    && outer.spans(tables, inner.to)
                    && outer.spans(tables, inner.from)
            })
        });
        weighed.sort_by_key(|&(_, _, work)| std::cmp::Reverse(work));
        let mut loops: Vec<Loop> = Vec::new();
        for (body, ..) in weighed {
            if loops.len() < MOST_LOOPS - 1
                && !loops.iter().any(|chosen| chosen.body.spans(tables, body.to))
            {
                loops.push(Loop { body, pivot: body.from, trains: false });
            }
        }
        loops
    }

    /// The first of the sites that recur as often as most do.
    fn recurring_site(&self) -> Option<Rhythm> {
        const FEWEST_ROUNDS: u64 = 3;
        let visits = |site: &SiteId| self.visits[site.index()];
        let mut returns: Vec<u64> = self.workers.iter().map(|site| visits(site).returns).collect();
        returns.sort_unstable();
        let usual = *returns.get(returns.len() / 2)?;
        if usual >= FEWEST_ROUNDS {
            let site = *self.workers.iter().find(|site| visits(site).returns == usual)?;
            return Some(Rhythm::Site { site, every_time: false });
        }
        let site = *self.workers.iter().max_by_key(|site| visits(site).count)?;
        let alone = !self.has_models || self.workers.len() == 1;
        (alone && visits(&site).count >= FEWEST_ROUNDS)
            .then_some(Rhythm::Site { site, every_time: true })
    }
}
