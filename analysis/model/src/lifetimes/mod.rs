//! The third stage: sizes, peaks and lifetimes.
//!
//! The trace is replayed once. Each event goes to several watchers, one for each file here, which
//! know nothing of each other.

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

use whyoom_trace::{Ending, Position, Result, Tick};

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
use crate::{
    catalog::Catalog,
    ledger::{self, Change},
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

/// The second pass over a trace. `progress` gets the position that it has reached.
pub fn measure(
    catalog: &Catalog,
    sites: &Sites,
    steps: &Steps,
    progress: &mut dyn FnMut(Position),
) -> Result<Lifetimes> {
    let (mut clock, mut devices) =
        (Clock::new(catalog, sites, steps), Devices::new(catalog, sites));
    let (mut uses, mut autograd) = (SiteUses::new(catalog, sites), Autograd::new(catalog, sites));
    let (mut fates, mut reads) = (FateWatcher::new(sites), ReadWatcher::new(catalog, steps));
    let mut flow = FlowWatcher::new(catalog);
    let end = catalog.trace.end();
    let replayed = ledger::replay(
        &catalog.trace,
        0..end,
        #[inline(always)]
        |position, change, ledger| {
            while let Some(boundary) = clock.crosses_boundary(position) {
                devices.next_step(Some(boundary), boundary.time.position, autograd.take_step());
                uses.next_step(boundary);
            }
            match change {
                Change::Alloc { block, nodes } => {
                    let scope_ended = clock.alloc(&block);
                    fates.alloc(&block, &clock, scope_ended);
                    let is_peak = devices.alloc(position, &block, &clock, ledger);
                    autograd.count_nodes(block.site, nodes);
                    uses.alloc(&block, nodes);
                    reads.alloc(&block, is_peak, ledger);
                    flow.alloc(&block);
                }
                Change::Free { block, idle } => {
                    let fate = fates.free(&block, &clock);
                    devices.free(&block, &clock);
                    uses.free(&block, fate, &clock, catalog.tables());
                    reads.free(&block, idle, &clock, ledger);
                }
                Change::Note(note) => {
                    clock.note(position, &note, ledger);
                    devices.note(position, &note, ledger);
                    autograd.note(&note);
                    uses.note(&note);
                }
                Change::Restart => {
                    fates.restart(ledger);
                    devices.restart(position, &clock, ledger);
                    uses.restart(ledger);
                }
            }
            reads.reached(position, &clock, ledger);
            if position % EVENTS_PER_PROGRESS == 0 {
                progress(position);
            }
        },
    )?;
    devices.next_step(None, end, autograd.take_step());
    Ok(Lifetimes {
        devices: devices.finish(&replayed.ledger, catalog.ended(Ending::Finished)),
        sites: uses.finish(),
        fates: fates.finish(&clock),
        autograd: autograd.finish(clock.tally),
        reads: reads.finish(),
        flow: flow.finish(),
        ticks: thin_evenly(&replayed.ticks, MOST_TICKS),
    })
}
