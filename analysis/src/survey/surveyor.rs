//! Takes the survey, event by event.

use std::collections::VecDeque;

use whyoom_trace::{Block, BlockId, Device, Dtype, Note, Origin, Phase, Position, Result, SiteId};

use super::{
    DeviceSurvey, Failure, SiteHistory, SiteUse, StepStart, Survey,
    climb::Level,
    stepper::{Boundary, Stepper},
    steps::Peak,
};
use crate::{
    catalog::Catalog,
    digest::{Step, thin_evenly},
    ledger::{self, Change, Ledger},
    rhythm::{self, Rhythm},
};

/// Nodes that wait this long for a backward call count as never used.
const MOST_PENDING_NODES: usize = 1 << 18;
const MOST_STEP_STARTS: usize = 1 << 20;
const MOST_EVENTS_LISTED: usize = 1000;
const MOST_KEPT_SHAPES: usize = 256;
const MOST_TICKS: usize = 2000;

impl Survey {
    pub fn take(
        catalog: &Catalog,
        rhythm: &Rhythm,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Survey> {
        let mut surveyor = Surveyor::new(catalog, rhythm);
        let end = catalog.trace.end();
        let replayed = ledger::replay(
            &catalog.trace,
            0..end,
            #[inline(always)]
            |position, change, ledger| {
                surveyor.visit(position, change, ledger);
                if position % (1 << 20) == 0 {
                    progress(position);
                }
            },
        )?;
        surveyor.close_step(end);
        let mut survey = surveyor.survey;
        survey.devices.iter_mut().for_each(|one| one.end = replayed.ledger.totals(one.device));
        survey
            .devices
            .retain(|one| one.events > 0 || one.peak_reserved > 0 || one.failure_count > 0);
        survey.ticks = thin_evenly(&replayed.ticks, MOST_TICKS);
        Ok(survey)
    }
}

struct Surveyor<'a> {
    catalog: &'a Catalog,
    stepper: Stepper<'a>,
    survey: Survey,
    /// What all devices share of the step in progress.
    step: Option<Step>,
    step_block: BlockId,
    first_block: BlockId,
    start_halvings: u32,
    touched: Vec<SiteId>,
    inputs_are_over: bool,
    /// By shape: whether it has dimensions, and whether it is float64.
    shapes: Vec<(bool, bool)>,
    has_notes: bool,
    /// The backward call or optimizer step in progress, and its first block.
    scope: Option<(Phase, BlockId)>,
    collecting: bool,
    /// The count of nodes at each allocation that followed new ones, its site, and how many.
    pending_nodes: VecDeque<(u64, SiteId, u32)>,
    nodes_at_backward: u64,
}

impl<'a> Surveyor<'a> {
    fn new(catalog: &'a Catalog, rhythm: &'a Rhythm) -> Self {
        let tables = catalog.tables();
        let mut survey = Survey::default();
        for (index, site) in tables.sites.iter().enumerate() {
            let (device, is_in_module) =
                (slot(&mut survey.devices, site.device), catalog.is_in_module(site.stack));
            let op = catalog.op(SiteId(index as u32)).trim_start_matches("aten::");
            let is_factory = ["rand", "empty", "zeros", "ones", "full", "arange"]
                .iter()
                .any(|name| op.starts_with(name));
            let can_make_nodes =
                site.grad_enabled && site.phase != Phase::DataLoader && !is_factory;
            survey.sites.push(SiteUse {
                device,
                phase: site.phase,
                is_in_module,
                can_make_nodes,
                ..SiteUse::default()
            });
            let concatenates = ["cat", "concat", "concatenate", "vstack", "hstack"].contains(&op);
            survey.histories.push(SiteHistory { concatenates, ..SiteHistory::default() });
        }
        let has_notes = catalog.environment.origin == Origin::Hooks;
        let shapes = tables
            .shapes
            .iter()
            .map(|shape| (shape.dims.is_some() || !has_notes, shape.dtype == Dtype::FLOAT64));
        Surveyor {
            catalog,
            stepper: Stepper::new(catalog, rhythm),
            survey,
            step: None,
            step_block: BlockId(u64::MAX),
            first_block: BlockId(u64::MAX),
            start_halvings: 0,
            touched: Vec::new(),
            inputs_are_over: false,
            shapes: shapes.collect(),
            has_notes,
            scope: None,
            collecting: false,
            pending_nodes: VecDeque::new(),
            nodes_at_backward: 0,
        }
    }

    #[inline(always)]
    fn visit(&mut self, position: Position, change: Change, ledger: &Ledger) {
        match change {
            Change::Alloc { block, nodes } => {
                if let Some(boundary) = self.stepper.visit(block.site, nodes) {
                    self.open_step(boundary, position - 1, Some(block), ledger);
                }
                self.alloc(position, block, ledger);
                self.count_nodes(block.site, nodes);
            }
            Change::Free(block) => self.free(block),
            Change::Note(note) => {
                if let Some(boundary) =
                    rhythm::site_of(&note).and_then(|site| self.stepper.visit(site, 0))
                {
                    self.open_step(boundary, position - 1, None, ledger);
                }
                self.note(position, note, ledger);
            }
            Change::Restart => self.restart(position, ledger),
        }
    }

    #[cold]
    fn restart(&mut self, position: Position, ledger: &Ledger) {
        self.survey.sites.iter_mut().for_each(|site| site.live = Level::default());
        ledger.blocks().into_iter().for_each(|block| self.alloc(position, block, ledger));
        ledger
            .segments
            .iter()
            .for_each(|&segment| self.note(position, Note::Reserve(segment), ledger));
    }

    #[inline]
    fn touch(&mut self, id: SiteId) -> &mut SiteUse {
        let site = &mut self.survey.sites[id.index()];
        if !std::mem::replace(&mut site.touched, true) {
            self.touched.push(id);
        }
        site
    }

    /// Whether a block counts as carried if it outlives its step. Workspaces do not.
    #[inline]
    fn may_be_carried(&self, block: &Block, phase: Phase) -> bool {
        matches!(phase, Phase::Forward | Phase::DataLoader)
            && block.id >= self.first_block
            && self.shapes[block.shape.index()].0
    }

    #[inline(always)]
    fn alloc(&mut self, position: Position, block: Block, ledger: &Ledger) {
        let inputs_are_over = self.inputs_are_over;
        let site = self.touch(block.site);
        site.live = Level { blocks: site.live.blocks + 1, bytes: site.live.bytes + block.size };
        site.most_live_bytes = site.most_live_bytes.max(site.live.bytes);
        site.allocations += 1;
        site.largest = site.largest.max((block.size, block.shape));
        site.in_this_step += 1;
        site.after_inputs |= inputs_are_over;
        let (phase, slot, is_in_module) = (site.phase, site.device, site.is_in_module);
        self.inputs_are_over |= is_in_module;
        if !self.has_notes {
            self.guess_scope(phase, block.id, ledger);
        }
        let (may_be_carried, is_float64) =
            (self.may_be_carried(&block, phase), self.shapes[block.shape.index()].1);
        let device = &mut self.survey.devices[slot];
        let totals = ledger.totals(device.device);
        device.events += 1;
        device.peak.raise(totals.allocated, position, phase);
        device.step_peak.raise(totals.allocated, position, phase);
        device.peak_requested = device.peak_requested.max(totals.requested);
        device.peak_without_carried =
            device.peak_without_carried.max(totals.allocated.saturating_sub(device.carried));
        if may_be_carried {
            device.young = device.young.saturating_add(block.size);
            device.float64_bytes.1 += block.size as f64;
            if is_float64 {
                device.float64_bytes.0 += block.size as f64;
                device.largest_float64 =
                    device.largest_float64.filter(|known| known.size >= block.size).or(Some(block));
            }
        }
    }

    #[inline]
    fn free(&mut self, block: Block) {
        let (in_backward, collecting) =
            (matches!(self.scope, Some((Phase::Backward, _))), self.collecting);
        let site = self.touch(block.site);
        site.live = Level { blocks: site.live.blocks - 1, bytes: site.live.bytes - block.size };
        site.frees += 1;
        site.frees_in_backward += u64::from(in_backward);
        if collecting {
            site.collected_bytes = site.collected_bytes.saturating_add(block.size);
        }
        let (phase, slot) = (site.phase, site.device);
        let may_be_carried = self.may_be_carried(&block, phase);
        let device = &mut self.survey.devices[slot];
        device.events += 1;
        if may_be_carried {
            let bytes =
                if block.id >= self.step_block { &mut device.young } else { &mut device.carried };
            *bytes = bytes.saturating_sub(block.size);
        }
    }

    #[inline]
    fn count_nodes(&mut self, id: SiteId, nodes: u32) {
        let site = &mut self.survey.sites[id.index()];
        if nodes == 0 || site.phase == Phase::Backward {
            return;
        }
        if site.can_make_nodes {
            site.nodes_made = site.nodes_made.saturating_add(nodes.into());
            (site.after_inputs, self.inputs_are_over) = (true, true);
        }
        self.survey.nodes_made = self.survey.nodes_made.saturating_add(nodes.into());
        if let Some(step) = &mut self.step {
            step.nodes_made = step.nodes_made.saturating_add(nodes.into());
        }
        if self.pending_nodes.len() == MOST_PENDING_NODES {
            self.pending_nodes.pop_front();
        }
        self.pending_nodes.push_back((self.survey.nodes_made, id, nodes));
    }

    /// Marks as used the nodes made between the oldest and the newest that a backward call ran.
    fn use_nodes(&mut self, (newest, oldest): (u64, u64)) {
        // Bounds the work of one call, on a trace whose ranges never match.
        const MOST_SKIPPED: usize = 1 << 12;
        let number = |age: u64| self.nodes_at_backward.saturating_sub(age);
        let from = self.pending_nodes.partition_point(|&(made, ..)| made < number(oldest));
        let to = self
            .pending_nodes
            .partition_point(|&(made, _, nodes)| made - u64::from(nodes) < number(newest))
            .max(from);
        if from.min(self.pending_nodes.len() - to) <= MOST_SKIPPED.max(to - from) {
            for (_, site, nodes) in self.pending_nodes.drain(from..to) {
                self.survey.sites[site.index()].nodes_used += u64::from(nodes);
            }
        }
    }

    #[inline(never)]
    fn note(&mut self, position: Position, note: Note, ledger: &Ledger) {
        match note {
            Note::Reserve(segment) => {
                let slot = slot(&mut self.survey.devices, segment.device);
                let device = &mut self.survey.devices[slot];
                device.step_reserved =
                    device.step_reserved.max(ledger.totals(segment.device).reserved);
                device.peak_reserved = device.peak_reserved.max(device.step_reserved);
            }
            Note::Release { site, .. } => {
                let (history, step) =
                    (&mut self.survey.histories[site.index()], Some(self.survey.step_count));
                history.releasing_steps +=
                    u64::from(std::mem::replace(&mut history.last_releasing_step, step) != step);
            }
            Note::OutOfMemory { site, requested, device_free } => {
                let device = &mut self.survey.devices[self.survey.sites[site.index()].device];
                device.failure_count += 1;
                device.failures.truncate(MOST_EVENTS_LISTED - 1);
                device.failures.push(Failure {
                    position,
                    site,
                    allocated: ledger.totals(device.device).allocated,
                    requested: requested.min(1 << 60),
                    device_free,
                });
            }
            Note::BackwardStart { site, nodes, options } => {
                self.count_nodes(site, nodes);
                self.nodes_at_backward = self.survey.nodes_made;
                self.survey.last_work = position;
                let history = &mut self.survey.histories[site.index()];
                (history.backwards, history.backward_options) = (history.backwards + 1, options);
                // What `autograd.grad(create_graph=True)` leaves behind is a graph, and no `.grad`.
                let leaves_graph = options.create_graph && !options.accumulates;
                self.open_scope(
                    Phase::Backward,
                    if leaves_graph { BlockId(u64::MAX) } else { ledger.next_block },
                );
            }
            Note::BackwardEnd { nodes_run, ages } => {
                self.survey.most_nodes_run = self.survey.most_nodes_run.max(nodes_run.into());
                self.step.iter_mut().for_each(|step| {
                    step.nodes_run = step.nodes_run.saturating_add(nodes_run.into())
                });
                self.use_nodes(ages.unwrap_or((0, u64::from(nodes_run) * 2)));
                self.close_scope(ledger);
            }
            Note::OptimizerStart { .. } => self.open_scope(Phase::Optimizer, ledger.next_block),
            Note::OptimizerEnd => self.close_scope(ledger),
            Note::CollectionStart { .. } => {
                self.collecting = true;
                self.survey.collection_count += 1;
                if self.survey.collections.len() < MOST_EVENTS_LISTED {
                    self.survey.collections.push(position);
                }
            }
            Note::CollectionEnd => self.collecting = false,
        }
    }

    /// Imports have no notes of backward calls and optimizer steps, but their sites have phases.
    fn guess_scope(&mut self, phase: Phase, block: BlockId, ledger: &Ledger) {
        if self.scope.is_none_or(|(open, _)| open != phase) {
            self.close_scope(ledger);
            if matches!(phase, Phase::Backward | Phase::Optimizer) {
                self.open_scope(phase, block);
            }
        }
    }

    fn open_scope(&mut self, phase: Phase, block: BlockId) {
        self.scope = Some((phase, block));
        if phase == Phase::Backward {
            self.survey.backwards += 1;
            self.step.iter_mut().for_each(|step| step.backwards += 1);
        } else {
            self.survey.optimizer_steps += 1;
        }
    }

    /// What a backward call or optimizer step leaves behind is gradients, or the optimizer's state.
    fn close_scope(&mut self, ledger: &Ledger) {
        const MOST_LOOKED_AT: usize = 1 << 20;
        let Some((phase, first)) = self.scope.take() else { return };
        // Later calls leave the same things, so they are only sampled.
        let calls = if phase == Phase::Backward {
            self.survey.backwards
        } else {
            self.survey.optimizer_steps
        };
        if calls > 64 && calls % 61 != 0 {
            return;
        }
        for block in (first.0..ledger.next_block.0)
            .take(MOST_LOOKED_AT)
            .filter_map(|id| ledger.get(BlockId(id)))
        {
            let kept = &mut self.survey.histories[block.site.index()].kept;
            if self.catalog.phase(block.site) == phase
                && kept.len() < MOST_KEPT_SHAPES
                && !kept.contains(&block.shape)
            {
                kept.push(block.shape);
            }
        }
    }

    /// `first` is the allocation that starts the step, which the ledger already has.
    #[cold]
    fn open_step(
        &mut self,
        boundary: Boundary,
        position: Position,
        first: Option<Block>,
        ledger: &Ledger,
    ) {
        self.close_step(position);
        self.observe_sites();
        let survey = &mut self.survey;
        if boundary.trains && (boundary.new_epoch || survey.epochs == 0) {
            (survey.epochs, survey.last_epoch_start) = (survey.epochs + 1, survey.step_count);
        }
        survey.training_steps += u64::from(boundary.trains);
        let (index, epoch) = (survey.step_count, survey.epochs.saturating_sub(1));
        self.step = Some(Step {
            index,
            count: 1,
            epoch,
            trains: boundary.trains,
            start: position,
            ..Step::default()
        });
        self.step_block = first.map_or(ledger.next_block, |block| block.id);
        self.first_block = self.first_block.min(self.step_block);
        self.inputs_are_over = false;
        survey.step_count += 1;
        survey.last_work = position;
        if index.trailing_zeros() >= self.start_halvings {
            survey.starts.push(StepStart { position, block: self.step_block, index });
        }
        if survey.starts.len() >= MOST_STEP_STARTS {
            survey.starts = survey.starts.iter().copied().step_by(2).collect();
            self.start_halvings += 1;
        }
        for device in &mut survey.devices {
            let totals = ledger.totals(device.device);
            let newest = first
                .filter(|block| ledger.device(block) == device.device)
                .map_or(0, |block| block.size);
            device.step_start_bytes = totals.allocated - newest;
            device.step_peak = Peak {
                bytes: device.step_start_bytes,
                position: position + 1,
                phase: Phase::Forward,
            };
            device.step_reserved = totals.reserved;
            device.carried = device.carried.saturating_add(std::mem::take(&mut device.young));
        }
    }

    fn close_step(&mut self, end: Position) {
        let Some(step) = self.step.take() else { return };
        for device in &mut self.survey.devices {
            let Peak { bytes: peak, position: peak_at, phase: peak_phase } = device.step_peak;
            let (at_start, reserved) = (device.step_start_bytes, device.step_reserved);
            device.steps.add(Step { end, at_start, peak, peak_at, peak_phase, reserved, ..step });
        }
    }

    /// Between steps: what each site that changed has left alive.
    fn observe_sites(&mut self) {
        let finished = self.survey.step_count.checked_sub(1);
        for id in self.touched.drain(..) {
            let (site, history) =
                (&mut self.survey.sites[id.index()], &mut self.survey.histories[id.index()]);
            let allocations = std::mem::take(&mut site.in_this_step);
            site.touched = false;
            history.climbs.observe(finished.unwrap_or(0), site.live, history.concatenates);
            if finished.is_some() && allocations > 0 {
                history.most_per_step = history.most_per_step.max(allocations);
                history.first_step = history.first_step.or(finished);
            }
        }
    }
}

fn slot(devices: &mut Vec<DeviceSurvey>, device: Device) -> usize {
    devices.iter().position(|known| known.device == device).unwrap_or_else(|| {
        devices.push(DeviceSurvey { device, ..DeviceSurvey::default() });
        devices.len() - 1
    })
}
