//! The third stage: sizes, peaks and lifetimes.
//!
//! The trace is replayed once. Each event goes to several watchers, one for each file here, which
//! know nothing of each other. If the trace has grown since, each watcher's `catch_up` takes in the
//! new sites and facts before the replay goes on.

mod autograd;
mod clock;
mod devices;
mod failures;
mod fates;
mod flow;
mod highs;
mod reads;
mod site_uses;
mod step_log;
mod trend;

use std::{collections::BTreeMap, rc::Rc};

use whyoom_trace::{BlockId, Checkpoint, Ending, Position, Result, Tick};

pub use self::{
    autograd::Autograd,
    devices::DeviceLife,
    fates::{Fate, Fates},
    flow::{Call, Flow},
    reads::{Idle, Reads},
    site_uses::SiteUses,
    step_log::{Step, merge_steps},
    trend::{Rise, Trend},
};
use self::{
    clock::Clock, devices::Devices, fates::FateWatcher, flow::FlowWatcher, reads::ReadWatcher,
};
pub(crate) use self::{flow::first_needed, reads::listings};
use crate::{
    catalog::Catalog,
    ledger::{self, Change, Ledger},
    numbers::thin_evenly,
    sites::Sites,
    steps::Steps,
};

const MOST_TICKS: usize = 2000;
/// Progress is reported once in this many events.
const EVENTS_PER_PROGRESS: u64 = 1 << 20;

pub struct Lifetimes {
    /// The most important first: a device that ran out, then GPUs before the host, then by peak.
    pub devices: Vec<DeviceLife>,
    pub sites: SiteUses,
    pub autograd: Autograd,
    pub fates: Fates,
    pub reads: Reads,
    pub flow: Flow,
    pub ticks: Vec<Tick>,
}

/// The second pass over a trace, as far as it has come.
#[derive(Clone, Default)]
pub struct Pass {
    /// `None` before the first span.
    stopped: Option<Checkpoint>,
    /// By the start of their span.
    ticks: BTreeMap<Position, Rc<[Tick]>>,
    clock: Clock,
    devices: Devices,
    uses: SiteUses,
    autograd: Autograd,
    fates: FateWatcher,
    reads: ReadWatcher,
    flow: FlowWatcher,
}

impl Pass {
    /// Goes on to `until`. `progress` gets some of the positions that it reaches.
    pub fn advance(
        &mut self,
        catalog: &Catalog,
        sites: &Sites,
        steps: &Steps,
        until: Position,
        progress: &mut dyn FnMut(Position),
    ) -> Result<()> {
        let Pass { stopped, ticks, clock, devices, uses, autograd, fates, reads, flow } = self;
        let context = reads::Context { catalog, steps, listings: &reads::listings(catalog) };
        clock.catch_up(catalog, steps);
        devices.catch_up(catalog, sites);
        uses.catch_up(catalog, sites);
        autograd.catch_up(catalog, sites);
        reads.catch_up(context);
        flow.catch_up(catalog, stopped.as_ref());
        let replayed = ledger::resume(
            &catalog.trace,
            stopped.as_ref(),
            until,
            #[inline(always)]
            |position, change, ledger| {
                while let Some(boundary) = clock.crosses_boundary(steps, position) {
                    devices.next_step(Some(boundary), boundary.time.position, autograd.take_step());
                    uses.next_step(&boundary);
                }
                match change {
                    Change::Alloc { block, nodes } => {
                        let scope_ended = clock.alloc(sites, &block);
                        fates.alloc(&block, clock, scope_ended);
                        let is_peak = devices.alloc(position, &block, clock, ledger);
                        autograd.count_nodes(block.site, nodes);
                        uses.alloc(&block, nodes);
                        reads.alloc(&block, is_peak, ledger);
                        flow.alloc(&block);
                    }
                    Change::Free { block, idle } => {
                        let fate = fates.free(sites, &block, clock);
                        devices.free(&block, clock);
                        uses.free(&block, fate, clock, catalog.tables());
                        reads.free(steps, &block, idle, clock, ledger);
                    }
                    Change::Note(note) => {
                        clock.note(position, &note, ledger);
                        devices.note(sites, position, &note, ledger);
                        autograd.note(&note);
                        uses.note(&note);
                    }
                    Change::Restart => {
                        fates.restart(ledger);
                        devices.restart(sites, position, clock, ledger);
                        uses.restart(ledger);
                        flow.restart(ledger);
                    }
                }
                reads.reached(context, position, clock, ledger);
                if position % EVENTS_PER_PROGRESS == 0 {
                    progress(position);
                }
            },
        )?;
        if !replayed.ticks.is_empty() {
            *stopped = Some(replayed.ledger.checkpoint(replayed.reached));
            ticks.extend(replayed.ticks.into_iter().map(|(start, ticks)| (start, ticks.into())));
        }
        Ok(())
    }

    /// The id of the next block that it will meet.
    pub fn next_block(&self) -> BlockId {
        self.stopped.as_ref().map_or(BlockId(0), |stopped| stopped.next_block)
    }

    /// The lifetimes, if the run were to end here.
    pub fn finish(self, catalog: &Catalog, sites: &Sites, steps: &Steps) -> Result<Lifetimes> {
        let Pass { stopped, ticks, clock, mut devices, uses, mut autograd, fates, reads, flow } =
            self;
        let ledger = Ledger::at(catalog.tables(), &stopped.unwrap_or_default())?;
        let ticks: Vec<Tick> = ticks.values().flat_map(|ticks| ticks.iter().copied()).collect();
        devices.next_step(None, catalog.trace.end(), autograd.take_step());
        Ok(Lifetimes {
            devices: devices.finish(&ledger, catalog.ended(Ending::Finished)),
            sites: uses.finish(),
            fates: fates.finish(&clock),
            autograd: autograd.finish(catalog, sites, clock.tally),
            reads: reads.finish(catalog, steps),
            flow: flow.finish(catalog),
            ticks: thin_evenly(&ticks, MOST_TICKS),
        })
    }
}
