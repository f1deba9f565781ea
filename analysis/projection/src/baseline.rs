//! One device of a recorded run: its workload, and what the run itself has shown.

use std::rc::Rc;

use whyoom_model::{
    digest::{DeviceDigest, Digest, Oom, ratio},
    run::Run,
};
use whyoom_rules::Case;
use whyoom_trace::{Device, Fact, Position};

use crate::{
    allocator::{Settings, TieBreak},
    answers::{Assumption, Refusal, Room},
    blocks::{self, Extent, Recording},
    calls, corrections, gpus, inferred_calls,
    replay::{replay, sizes},
    scaling::Bound,
    shapes, steps,
    stored::{self, Snapshot},
    traits::Trait,
    unfinished,
    workload::Workload,
};

/// A smaller capacity than this is a budget for tensors, and no whole GPU.
const SMALLEST_GPU: u64 = 2 << 30;

pub struct Baseline {
    pub run: Rc<Run>,
    device: usize,
    pub workload: Rc<Workload>,
    pub extent: Extent,
    /// The batch size that the program needs room for. `None` if it is unknown.
    pub batch: Option<u64>,
    /// The program went from its usual batch size to larger ones, and `batch` is the largest.
    pub batch_grows: bool,
    /// The other batch sizes that scalings were measured at.
    pub compared_with: Vec<u64>,
    /// The run died early, and the workload has the state that it would have gone on to need.
    pub has_added_state: bool,
}

/// What a thinned trace needs, to give the same answers about its first device. The first has the
/// calls too, and the second is smaller.
pub fn pack(run: &Run) -> Vec<Fact> {
    let snapshot = snapshot(run, 0, run.digest.axes.batch_size);
    snapshot.map_or(Vec::new(), stored::pack)
}

/// A device's workload as it was recorded, from the trace's events or as a thinned trace stores it.
fn snapshot(run: &Run, index: usize, batch: Option<u64>) -> Result<Snapshot, Refusal> {
    let digest = &run.digest;
    let device = digest.devices.get(index).ok_or(Refusal::NoAllocations)?.device;
    let (batch, trains) = (batch.unwrap_or(1).max(1), digest.training_steps > 0);
    if let Some(mut stored) = stored::unpack(run.trace()).filter(|_| index == 0).transpose()? {
        let is_rescaled = stored.draft.batch != batch;
        steps::find_batches(&mut stored.draft, batch, trains);
        if is_rescaled {
            shapes::set_scalings(&mut stored.draft, digest);
            corrections::follow_dataflow(&mut stored.draft);
            stored.compared_with.clear();
        }
        corrections::keep_filters_fixed(&mut stored.draft);
        return Ok(stored);
    }
    let has_start = run.trace().spans().next().is_some_and(|span| span.start == 0);
    let life = run.stages.device(device).filter(|_| has_start).ok_or(Refusal::Thinned)?;
    let Recording { mut draft, ids, segment_addresses, extent } =
        blocks::read(run, device, &blocks::windows(run, life))?;
    steps::find_batches(&mut draft, batch, trains);
    shapes::set_scalings(&mut draft, digest);
    calls::add_recorded(&mut draft, run, &ids);
    calls::repeat_recorded(&mut draft);
    corrections::follow_dataflow(&mut draft);
    let mut compared_with = Vec::new();
    if let Some((window, size)) = steps::short_step(&run.stages, batch)?.filter(|_| index == 0) {
        let mut short = blocks::read(run, device, &[window])?.draft;
        short.blocks.retain(|block| block.origin.step == short.steps.len().checked_sub(1));
        corrections::compare_with(&mut draft, run, (run, &short.blocks), size);
        compared_with.push(size);
    }
    corrections::keep_filters_fixed(&mut draft);
    let mut snapshot =
        Snapshot { draft, extent, compared_with, tie_break: TieBreak::OldestSegment };
    snapshot.tie_break = tie_break(&snapshot, digest, index, segment_addresses);
    Ok(snapshot)
}

/// Versions differ, so the trace decides: the rule that reproduces it is the one in use.
fn tie_break(snapshot: &Snapshot, digest: &Digest, device: usize, addresses: Vec<u64>) -> TieBreak {
    let mut version =
        digest.environment.torch.split('.').map(|part| part.parse::<u32>().unwrap_or(0));
    let mut rules = [TieBreak::OldestSegment, TieBreak::LowestAddress(addresses)];
    if (version.next(), version.next()) < (Some(2), Some(12)) {
        rules.reverse();
    }
    let [likely, other] = rules;
    let recorded = &digest.devices[device];
    if !snapshot.extent.is_whole_run || !recorded.has_caching_allocator() {
        return likely;
    }
    let workload = snapshot.draft.clone().finish();
    let sizes = sizes(&workload, workload.batch, Bound::Best);
    let reproduces = |tie_break: &TieBreak| {
        let settings = Settings::parse(&digest.environment.allocator_settings, tie_break.clone());
        let peak = replay(&workload, &sizes, Some(&settings), u64::MAX).unwrap_or_default();
        (peak.allocated, peak.reserved) == (recorded.peak_allocated, recorded.peak_reserved)
    };
    if !reproduces(&likely) && reproduces(&other) { other } else { likely }
}

fn died_in_unusual_step(device: &DeviceDigest) -> bool {
    let (oom, unusual) = (device.oom.as_ref(), device.unusual.as_ref());
    oom.zip(unusual).is_some_and(|(oom, unusual)| oom.moment.step == Some(unusual.step.index))
}

/// A trace that has the demand of a second rehearsal also stores that one's workload, which is whole.
fn oom_that_ends_workload(device: &DeviceDigest) -> Option<&Oom> {
    device.oom.as_ref().filter(|oom| oom.ended_the_work() && device.demand_without_limit.is_none())
}

impl Baseline {
    /// Each run comes with its batch size, if the user gave one. The largest is projected from,
    /// and the others tell how each of its allocations scales.
    pub fn new(runs: &[(Rc<Run>, Option<u64>)], wanted: Option<Device>) -> Result<Self, Refusal> {
        let with_batch = |(run, batch): &(Rc<Run>, Option<u64>)| {
            (run.clone(), batch.or(run.digest.axes.batch_size).filter(|&size| size > 0))
        };
        let mut runs: Vec<_> = runs.iter().map(with_batch).collect();
        runs.sort_by_key(|&(_, batch)| std::cmp::Reverse(batch));
        let ((run, batch), others) = runs.split_first().ok_or(Refusal::NoAllocations)?;
        let known: Vec<Device> = run.digest.devices.iter().map(|one| one.device).collect();
        let index = match wanted.filter(|_| !known.is_empty()) {
            Some(wanted) => known
                .iter()
                .position(|&it| it == wanted)
                .ok_or(Refusal::UnknownDevice { wanted, known })?,
            None => 0,
        };
        let Snapshot { mut draft, mut extent, mut compared_with, tie_break } =
            snapshot(run, index, *batch)?;
        let device = &run.digest.devices[index];
        for (other, size) in others
            .iter()
            .filter(|(other, size)| size != batch && !other.is_thinned && !run.is_thinned)
        {
            // A run on another kind of device has other kernels, and shows nothing about this one.
            let same = other.digest.devices.iter().position(|one| one.device == device.device);
            if let Some((same, size)) = same.zip(*size) {
                let blocks = snapshot(other, same, Some(size))?.draft.blocks;
                corrections::compare_with(&mut draft, run, (other, &blocks), size);
                compared_with.push(size);
            }
        }
        inferred_calls::add_forward(&mut draft);
        shapes::pin_other_batches(&mut draft);
        let has_added_state = oom_that_ends_workload(device).is_some_and(|oom| {
            unfinished::complete(&mut draft, &run.digest, oom, died_in_unusual_step(device))
        });
        extent.is_whole_run &= !has_added_state;
        inferred_calls::add_backward(&mut draft);
        if !device.device.is_host() {
            corrections::allow_for_reductions(&mut draft);
        }
        let settings = &run.digest.environment.allocator_settings;
        draft.allocator =
            device.has_caching_allocator().then(|| Settings::parse(settings, tie_break));
        // What operators' results do not show may grow with any change.
        let unseen = device.own_peak.map(|own| own.saturating_sub(device.peak_allocated));
        draft.errors.extend(unseen.map(|bytes| ratio(bytes, device.peak_allocated)));
        // A program that catches the error has found the batch size that it can afford.
        let adapts = device.oom.as_ref().is_some_and(|oom| !oom.ended_the_work());
        let larger = steps::larger_batch(&draft).filter(|_| !adapts);
        draft.batch = larger.unwrap_or(draft.batch);
        extent.is_whole_run &= larger.is_none(); // Its smaller steps are rescaled.
        let workload = Rc::new(draft.finish());
        Ok(Baseline {
            run: run.clone(),
            device: index,
            workload,
            extent,
            batch: batch.map(|usual| larger.unwrap_or(usual)),
            batch_grows: larger.is_some(),
            compared_with,
            has_added_state,
        })
    }

    pub fn device(&self) -> &DeviceDigest {
        &self.run.digest.devices[self.device]
    }

    fn fatal_oom(&self) -> Option<&Oom> {
        oom_that_ends_workload(self.device())
    }

    pub fn is_lower_bound(&self) -> bool {
        self.why_lower_bound().is_some()
    }

    /// The workload leaves steps out that may be higher. Or the run died in an unusual step, or
    /// before the second step's end, by when a training loop has its state.
    pub fn why_lower_bound(&self) -> Option<Assumption> {
        if self.extent.is_cut {
            return Some(Assumption::WorkloadIsCut);
        }
        let died_early =
            |oom: &Oom| oom.moment.step <= Some(1) || died_in_unusual_step(self.device());
        (self.fatal_oom().is_some_and(died_early) || self.has_unseen_work())
            .then_some(Assumption::DiedEarly)
    }

    /// Whether the run died before work that nothing in the trace gives a measure of: the training
    /// that its optimizer is for, or a model that it had loaded and not yet called.
    pub fn has_unseen_work(&self) -> bool {
        let digest = &self.run.digest;
        let has_uncalled_model = self.workload.weights().any(|(_, it)| it.is(Trait::IsUncalled));
        self.fatal_oom().is_some()
            && digest.training_steps == 0
            && (has_uncalled_model || !digest.optimizers.is_empty())
    }

    /// On the named GPU, with that capacity, or both. With neither, as it was recorded.
    pub fn room(&self, gpu: Option<&str>, capacity: Option<u64>) -> Option<Room> {
        let case = Case::new(&self.run.digest, self.device(), capacity);
        // What the process holds beyond any context, as NCCL does, it would hold on any card.
        let own = self.device().outside.and_then(|reading| reading.own());
        let libraries = own.unwrap_or(0).saturating_sub(gpus::LARGE_CONTEXT);
        let is_on_host = self.device().device.is_host();
        let (capacity, outside, is_assumed) = match gpu.and_then(gpus::named) {
            Some(gpu) => (capacity.unwrap_or(gpu.capacity), gpu.context + libraries, true),
            None if case.allowance().is_some() => (case.allowance()?, 0, false),
            None if is_on_host && case.capacity >= Some(SMALLEST_GPU) => {
                (case.capacity?, gpus::CONTEXT, true)
            }
            None => (case.capacity?, case.outside(), false),
        };
        Some(Room { capacity, outside, is_assumed })
    }

    /// The room that PyTorch had in the recorded run, if it is known.
    fn room_had(&self) -> Option<u64> {
        let device = self.device();
        device.capacity.map(|capacity| capacity.saturating_sub(device.outside_at(Position::MAX)))
    }

    /// The batch size of the step that the run died in, if it had at least this much room.
    pub fn batch_that_failed(&self, room: u64) -> Option<u64> {
        let last = self.fatal_oom().and(self.workload.steps.last()).filter(|it| !it.keeps_batch);
        let has_died = self.device().oom.as_ref().is_some_and(Oom::ended_the_work);
        let failed = has_died && Some(room) <= self.room_had();
        failed.then(|| last.map_or(self.workload.batch, |step| step.batch))
    }

    /// The largest batch size of the training steps that the run finished.
    pub fn largest_batch_run(&self) -> Option<u64> {
        let (steps, died) = (&self.workload.steps, self.fatal_oom().is_some());
        let failed = steps.last().filter(|_| died).map_or(u64::MAX, |step| step.batch);
        let finished = steps.iter().filter(|step| !step.keeps_batch && step.batch < failed);
        finished.map(|step| step.batch).max()
    }

    /// The same, if the run did so within this much room.
    pub fn batch_that_fitted(&self, room: u64) -> Option<u64> {
        let device = self.device();
        // A card that spilled, or that a rehearsal let grow, gave more room than it has.
        let had_more = device.spilled.is_some() || device.ran_out_before.is_some();
        let room_had = self.room_had()?;
        let used = if had_more { device.peak_reserved } else { room_had.min(device.peak_reserved) };
        // An error that was caught, or that came in evaluation, may belong to any training batch.
        let last = self.workload.steps.last().filter(|_| self.fatal_oom().is_some());
        let is_explained =
            self.device().oom.is_none() || last.is_some_and(|step| !step.keeps_batch);
        self.largest_batch_run().filter(|_| used <= room && is_explained)
    }
}
