//! Each device's totals, peaks and failures, over the run and step by step.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;
use whyoom_trace::{Block, Capability, Device, Dtype, Note, Phase, Position};

use super::{
    autograd::StepNodes,
    clock::Clock,
    failures::{Failure, Failures},
    step_log::{Peak, Step, StepLog},
};
use crate::{
    catalog::Catalog,
    facts,
    ledger::{Ledger, Totals},
    numbers::LARGEST_REQUEST,
    sites::Sites,
    steps::Boundary,
};

/// What the replay has measured of one device.
#[derive(Clone, Default)]
pub struct DeviceLife {
    pub device: Device,
    pub events: u64,
    pub peak: Peak,
    pub peak_requested: u64,
    pub peak_reserved: u64,
    pub end: Totals,
    /// The peak there would be if each step freed what its forward pass made.
    pub peak_without_carried: u64,
    pub steps: StepLog,
    pub failures: Failures,
    /// The most bytes that were freed and could not be reused yet, because another stream had them.
    pub peak_awaiting: u64,
    awaiting: u64,
    /// The bytes that forward passes allocate over the whole run, and the part that is float64.
    pub forward_bytes: f64,
    pub float64_bytes: f64,
    pub largest_float64: Option<Block>,
    allocated: u64,
    reserved: u64,
    step_peak: Peak,
    step_reserved: u64,
    step_start_bytes: u64,
    /// The live bytes that this step's forward pass made.
    young: u64,
    /// The live bytes that earlier steps' forward passes made.
    carried: u64,
}

#[derive(Clone, Copy)]
struct ShapeTraits {
    is_tensor: bool,
    is_float64: bool,
}

#[derive(Clone, Default)]
pub struct Devices {
    all: Vec<DeviceLife>,
    /// By site: its device's index in `all`, and its phase.
    sites: Vec<(u16, Phase)>,
    shapes: Vec<ShapeTraits>,
    step: Option<Boundary>,
    /// The positions of the failed requests that were for tensors.
    failed_tensors: FxHashSet<Position>,
}

impl Devices {
    pub fn catch_up(&mut self, catalog: &Catalog, meanings: &Sites) {
        let tables = catalog.tables();
        for id in catalog.site_ids().skip(self.sites.len()) {
            let slot = slot(&mut self.all, tables.site(id).device);
            self.sites.push((slot as u16, meanings[id].phase));
        }
        self.shapes.extend(tables.shapes.iter().skip(self.shapes.len()).map(|shape| ShapeTraits {
            is_tensor: shape.dims.is_some() || !catalog.has(Capability::Shapes),
            is_float64: shape.dtype == Dtype::FLOAT64,
        }));
        // A request for a tensor of bytes may be cuDNN's workspace, so it is not counted as a
        // tensor.
        self.failed_tensors = facts!(catalog, FailedRequest)
            .filter(|request| tables.shape(request.shape).dtype != Dtype::UINT8)
            .map(|request| request.position)
            .collect();
    }

    /// Whether a block is carried over if it outlives its step: a tensor from a step's forward pass
    /// or its loader. A workspace is not, since it is meant to stay.
    #[inline(always)]
    fn may_be_carried(&self, block: &Block, phase: Phase, clock: &Clock) -> bool {
        matches!(phase, Phase::Forward | Phase::DataLoader)
            && block.id >= clock.first_step_block
            && self.shapes[block.shape.index()].is_tensor
    }

    /// Returns whether the allocation sets a new peak for its device.
    #[inline(always)]
    pub fn alloc(
        &mut self,
        position: Position,
        block: &Block,
        clock: &Clock,
        ledger: &Ledger,
    ) -> bool {
        let (slot, phase) = self.sites[block.site.index()];
        let may_be_carried = self.may_be_carried(block, phase, clock);
        let device = &mut self.all[usize::from(slot)];
        let Totals { allocated, requested, .. } = ledger.totals(device.device);
        let is_peak = allocated > device.peak.bytes;
        (device.allocated, device.events) = (allocated, device.events + 1);
        device.failures.alloc(block, ledger);
        device.peak.raise(allocated, position, phase);
        device.step_peak.raise(allocated, position, phase);
        device.peak_requested = device.peak_requested.max(requested);
        device.peak_without_carried =
            device.peak_without_carried.max(allocated.saturating_sub(device.carried));
        if may_be_carried {
            device.young = device.young.saturating_add(block.size);
            device.forward_bytes += block.size as f64;
            if self.shapes[block.shape.index()].is_float64 {
                device.float64_bytes += block.size as f64;
                device.largest_float64 = device
                    .largest_float64
                    .filter(|known| known.size >= block.size)
                    .or(Some(*block));
            }
        }
        is_peak
    }

    #[inline(always)]
    pub fn free(&mut self, block: &Block, clock: &Clock) {
        let (slot, phase) = self.sites[block.site.index()];
        let may_be_carried = self.may_be_carried(block, phase, clock);
        let device = &mut self.all[usize::from(slot)];
        (device.allocated, device.events) =
            (device.allocated.saturating_sub(block.size), device.events + 1);
        if may_be_carried {
            let bytes =
                if block.id >= clock.first_young { &mut device.young } else { &mut device.carried };
            *bytes = bytes.saturating_sub(block.size);
        }
    }

    pub fn note(&mut self, meanings: &Sites, position: Position, note: &Note, ledger: &Ledger) {
        match *note {
            Note::Reserve(segment) | Note::Release { segment, .. } => {
                let slot = slot(&mut self.all, segment.device);
                let device = &mut self.all[slot];
                device.reserved = ledger.totals(segment.device).reserved;
                device.step_reserved = device.step_reserved.max(device.reserved);
                device.peak_reserved = device.peak_reserved.max(device.reserved);
            }
            Note::OutOfMemory { site, requested, device_free } => {
                let device = &mut self.all[usize::from(self.sites[site.index()].0)];
                let (allocated, requested) = (device.allocated, requested.min(LARGEST_REQUEST));
                let is_workspace = meanings[site].operator.convolves
                    && !device.device.is_host()
                    && !self.failed_tensors.contains(&position);
                let failure = Failure { position, site, allocated, requested, device_free };
                device.failures.add(failure, is_workspace);
            }
            _ => {
                let Some(block) = note.awaiting() else { return };
                let slot = slot(&mut self.all, block.device);
                let device = &mut self.all[slot];
                device.awaiting = match block.is_done {
                    true => device.awaiting.saturating_sub(block.size),
                    false => (device.awaiting + block.size).min(device.reserved),
                };
                device.peak_awaiting = device.peak_awaiting.max(device.awaiting);
            }
        }
    }

    /// Takes in the blocks and segments of a checkpoint. They were allocated at no known time, so
    /// they do not count as events.
    #[cold]
    pub fn restart(
        &mut self,
        meanings: &Sites,
        position: Position,
        clock: &Clock,
        ledger: &Ledger,
    ) {
        for block in ledger.blocks() {
            self.alloc(position, &block, clock, ledger);
            self.all[usize::from(self.sites[block.site.index()].0)].events -= 1;
        }
        ledger
            .segments
            .iter()
            .for_each(|&segment| self.note(meanings, position, &Note::Reserve(segment), ledger));
    }

    /// Ends the step in progress at `end`, and starts the one at `next`.
    pub fn next_step(&mut self, next: Option<Boundary>, end: Position, nodes: StepNodes) {
        let ended = std::mem::replace(&mut self.step, next);
        for device in &mut self.all {
            if let Some(Boundary { time, index, epoch, kind: Some(kind) }) = ended {
                device.steps.add(Step {
                    index,
                    count: next.map_or(1, |next| next.index.saturating_sub(index).max(1)),
                    epoch: epoch.into(),
                    kind,
                    start: time.position,
                    end,
                    at_start: device.step_start_bytes,
                    peak: device.step_peak.bytes,
                    peak_at: device.step_peak.position,
                    peak_phase: device.step_peak.phase,
                    reserved: device.step_reserved,
                    backwards: nodes.backwards,
                    nodes_made: nodes.made,
                    nodes_run: nodes.run,
                });
            }
            (device.step_start_bytes, device.step_reserved) = (device.allocated, device.reserved);
            device.step_peak =
                Peak { bytes: device.allocated, position: end + 1, phase: Phase::Forward };
            device.carried = device.carried.saturating_add(std::mem::take(&mut device.young));
        }
    }

    pub fn finish(mut self, ledger: &Ledger, has_finished: bool) -> Vec<DeviceLife> {
        for device in &mut self.all {
            device.end = ledger.totals(device.device);
            device.failures.finish(ledger, has_finished);
        }
        self.all
            .retain(|one| one.events + one.peak.bytes + one.peak_reserved + one.failures.count > 0);
        self.all.sort_by_key(|one| {
            Reverse((one.failures.count > 0, !one.device.is_host(), one.peak.bytes))
        });
        self.all
    }
}

/// The device's index in `devices`, to which it is added if it is new.
fn slot(devices: &mut Vec<DeviceLife>, device: Device) -> usize {
    devices.iter().position(|known| known.device == device).unwrap_or_else(|| {
        devices.push(DeviceLife { device, ..DeviceLife::default() });
        devices.len() - 1
    })
}
