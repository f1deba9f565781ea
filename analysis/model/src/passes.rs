//! The two passes over a trace's events: the first finds steps, and the second lifetimes.
//!
//! To follow a growing trace, each pass leaves copies of itself at a few recent positions, and goes
//! on from the last one. But what comes later can change what earlier events mean: a step turns out
//! to have begun, or a fact tells of a window of reads that is already over. The pass then goes
//! back to a copy from before that. So the result is always that of reading the trace afresh.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use whyoom_trace::{BlockId, Capability, Device, Ending, Position, Result};

use crate::{
    catalog::Catalog,
    facts,
    lifetimes::{self, Lifetimes},
    sites::Sites,
    steps::{self, Boundary, FirstStep, Steps},
};

/// The share of the time that finding steps takes. It is less than half, as it keeps no ledger.
const FIRST_PASS: f64 = 0.35;
/// Copies are kept at the ends of this many spans: the last one, and two more that a very long run
/// may still rewrite, and the one before those.
const SPAN_ENDS: usize = 4;
/// They are also kept where this many of the last readings ended.
const READING_ENDS: usize = 3;

/// Copies of a pass, by the position that each has reached.
#[derive(Default)]
struct Copies<P>(BTreeMap<Position, P>);

impl<P: Clone + Default> Copies<P> {
    /// Takes the latest copy on to `end`. Afterwards there are copies only at the sorted `stops`.
    fn advance(
        &mut self,
        stops: &[Position],
        end: Position,
        mut advance: impl FnMut(&mut P, Position) -> Result<()>,
    ) -> Result<P> {
        let latest = self.0.last_key_value().map(|(&at, pass)| (at, pass.clone()));
        let (from, mut pass) = latest.unwrap_or_default();
        for &stop in stops.iter().filter(|&&stop| from < stop && stop <= end) {
            advance(&mut pass, stop)?;
            self.0.insert(stop, pass.clone());
        }
        advance(&mut pass, end)?;
        self.0.retain(|at, _| stops.contains(at));
        Ok(pass)
    }
}

/// What the copies were made with.
struct Assumed {
    sites: Sites,
    capabilities: Vec<Capability>,
    devices: FxHashSet<Device>,
    boundaries: Vec<Boundary>,
    /// The start and the end of each listing of reads.
    listings: Vec<(Position, Position)>,
    dataflows: usize,
    failed_requests: usize,
    end: Position,
    ending: Option<Ending>,
}

impl Assumed {
    fn new(catalog: &Catalog, sites: &Sites, steps: &Steps) -> Self {
        Assumed {
            sites: sites.clone(),
            capabilities: catalog.environment.capabilities.clone(),
            devices: catalog.tables().sites.iter().map(|site| site.device).collect(),
            boundaries: steps.boundaries.clone(),
            listings: lifetimes::listings(catalog).iter().map(|it| (it.start, it.end)).collect(),
            dataflows: facts!(catalog, Dataflow).count(),
            failed_requests: facts!(catalog, FailedRequest).count(),
            end: catalog.trace.end(),
            ending: catalog.end.as_ref().map(|end| end.ending),
        }
    }

    /// Whether the old sites still mean the same, and no new one is on a new device.
    fn holds(&self, catalog: &Catalog, sites: &Sites) -> bool {
        sites.extends(&self.sites)
            && catalog.environment.capabilities == self.capabilities
            && catalog.tables().sites.iter().all(|site| self.devices.contains(&site.device))
    }

    /// The first position at which the second pass would have gone differently, had it known `now`.
    fn first_change(&self, now: &Assumed, catalog: &Catalog) -> Position {
        let same = self.boundaries.iter().zip(&now.boundaries).take_while(|(old, new)| old == new);
        let same = same.count();
        let steps = [self, now].into_iter().filter_map(|it| it.boundaries.get(same));
        let new_listing = match now.listings.strip_prefix(&self.listings[..]) {
            Some([]) => None,
            Some(&[(start, end), ..]) if self.ending.is_none() => {
                let extends_window = self.listings.last().is_some_and(|last| last.0 == start);
                Some(if extends_window { end } else { start })
            }
            _ => Some(0),
        };
        let failures = facts!(catalog, FailedRequest).skip(self.failed_requests);
        let has_finished = [self.ending, now.ending].contains(&Some(Ending::Finished));
        // A listing at the very end of a finished run says that nothing is ever read again.
        let ending =
            (has_finished && (self.ending, self.end) != (now.ending, now.end)).then_some(self.end);
        (steps.map(|boundary| boundary.time.position + 1))
            .chain(new_listing)
            .chain(failures.map(|request| request.position))
            .chain(ending)
            .min()
            .unwrap_or(Position::MAX)
    }

    /// The second pass must not have reached this block, if it is to take in the new dataflow.
    fn first_needed_block(&self, catalog: &Catalog) -> BlockId {
        let new = facts!(catalog, Dataflow).skip(self.dataflows);
        new.filter_map(lifetimes::first_needed).min().unwrap_or(BlockId(u64::MAX))
    }
}

#[derive(Default)]
pub struct Passes {
    /// The trace may grow, so that copies are worth keeping.
    follows: bool,
    steps: Copies<steps::Pass>,
    lifetimes: Copies<lifetimes::Pass>,
    assumed: Option<Assumed>,
    reading_ends: Vec<Position>,
    /// How many events the second pass replayed in the last reading.
    pub replayed: u64,
}

impl Passes {
    pub fn following() -> Self {
        Passes { follows: true, ..Passes::default() }
    }

    /// The trace's events after `position` are no longer what they were.
    pub fn forget_after(&mut self, position: Position) {
        self.steps.0.retain(|&at, _| at <= position);
        self.lifetimes.0.retain(|&at, _| at <= position);
    }

    /// Only a thinned trace has `first_steps`. `progress` gets the share of the work that is done.
    pub fn read(
        &mut self,
        catalog: &Catalog,
        sites: &Sites,
        first_steps: Option<&[FirstStep]>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<(Steps, Lifetimes)> {
        let end = catalog.trace.end();
        let share = |done: Position| done as f64 / end.max(1) as f64;
        let assumed = self.assumed.take().filter(|assumed| assumed.holds(catalog, sites));
        if assumed.is_none() {
            (self.steps, self.lifetimes) = Default::default();
        }
        let mut stops: Vec<Position> = catalog.trace.spans().map(|span| span.end).collect();
        stops.drain(..stops.len().saturating_sub(if self.follows { SPAN_ENDS } else { 0 }));
        let pass = self.steps.advance(&stops, end, |pass, until| {
            pass.advance(catalog, sites, until, &mut |done| progress(FIRST_PASS * share(done)))
        })?;
        let (settled, mut steps) = (pass.settled(), pass.finish(catalog, sites));
        if let Some(first_steps) = first_steps {
            steps = steps.renumbered(first_steps);
        }
        if self.follows {
            let now = Assumed::new(catalog, sites, &steps);
            if let Some(assumed) = assumed {
                let (position, block) =
                    (assumed.first_change(&now, catalog), assumed.first_needed_block(catalog));
                self.lifetimes.0.retain(|&at, pass| at < position && pass.next_block() < block);
            }
            self.assumed = Some(now);
            self.reading_ends.retain(|&at| at != end);
            self.reading_ends.insert(0, end);
            self.reading_ends.truncate(READING_ENDS);
            stops.extend(self.reading_ends.iter().chain([&settled]));
            stops.sort_unstable();
        }
        self.replayed = end.saturating_sub(self.lifetimes.0.keys().last().copied().unwrap_or(0));
        let pass = self.lifetimes.advance(&stops, end, |pass, until| {
            pass.advance(catalog, sites, &steps, until, &mut |done| {
                progress(FIRST_PASS + (1.0 - FIRST_PASS) * share(done))
            })
        })?;
        let lifetimes = pass.finish(catalog, sites, &steps)?;
        Ok((steps, lifetimes))
    }
}
