//! One device's digest.

use rustc_hash::FxHashSet;
use whyoom_semantics::Activity;
use whyoom_trace::{Device, Ending, Phase, Position, Result};

use super::{coverage, kept, matrices, models, unusual, worst::Worst};
use crate::{
    digest::{
        DeviceDigest, EmptyCache, Float64, Frame, Group, Moment, Oom, Reading, Role, Step,
        StepKind, UnusedGraph, Waste, thin_evenly,
    },
    facts,
    lifetimes::DeviceLife,
    live_set::{Alive, LiveSet},
    needed,
    stages::Stages,
};

const MOST_READINGS: usize = 500;
const MOST_OOMS_LISTED: usize = 50;

/// `decoding` has the runs of steps that extend a key-value cache.
pub fn digest(stages: &Stages, life: &DeviceLife, decoding: &[(u64, u64)]) -> Result<DeviceDigest> {
    let (device, steps) = (life.device, &life.steps);
    let peak = LiveSet::at(stages, device, life.peak.position)?;
    let worst = Worst::of(stages, life)?;
    let gpu = facts!(stages.catalog, Gpu).rfind(|gpu| gpu.device == device);
    let readings = readings(stages, device);
    let at_failure = life
        .failures
        .listed
        .last()
        .and_then(|failure| readings.iter().rfind(|one| one.position <= failure.position));
    let usual = unusual::usual(stages, life)?;
    let first_step = steps.first.first().filter(|_| steps.first.len() > 1);
    let first_step_peak =
        first_step.map(|step| LiveSet::at(stages, device, step.peak_at)).transpose()?;
    let is_carried = |alive: &Alive| {
        let made_forward =
            matches!(stages.sites[alive.block.site].phase, Phase::Forward | Phase::DataLoader);
        alive.is_old
            && alive.role.is_per_step()
            && made_forward
            && !stages.roles.sites[alive.block.site.index()].grows
            && stages.lifetimes.reads.sites[alive.block.site.index()].read == 0
    };
    let growths = stages.growths.iter().filter(|found| found.device == device);
    Ok(DeviceDigest {
        device,
        gpu: gpu.map(|gpu| gpu.name.clone()).unwrap_or_default(),
        is_virtual: gpu.is_some_and(|gpu| gpu.is_virtual),
        generation: facts!(stages.catalog, Generation)
            .find(|it| it.device == device)
            .map(|it| it.major),
        capacity: gpu.map(|gpu| gpu.capacity),
        allowance: facts!(stages.catalog, Allowance)
            .rfind(|it| it.device == device)
            .map(|it| it.bytes),
        peak_awaiting: life.peak_awaiting,
        peak_without_trial: peak_without_trial(stages, life, &peak),
        workspaces_refused: life.failures.workspaces_refused,
        peak_allocated: life.peak.bytes,
        peak_requested: life.peak_requested,
        peak_reserved: life.peak_reserved,
        allocated_at_end: life.end.allocated,
        reserved_at_end: life.end.reserved,
        outside: at_failure.or(readings.iter().max_by_key(|one| one.outside())).copied(),
        least_outside: readings.iter().map(Reading::outside).min(),
        readings: thin_evenly(&readings, MOST_READINGS),
        steps: steps.buckets.iter().map(|&step| with_inference_kind(step, decoding)).collect(),
        peak: peak.moment(),
        needed: needed::at_peak(stages, life, &peak),
        peak_without_carried: life.peak_without_carried,
        left_by_steps: left_by_steps(stages, life)?,
        first_step_peak: first_step_peak.map(|live| live.moment().breakdown),
        unusual: usual
            .as_ref()
            .map(|usual| unusual::unusual(stages, life, usual, decoding))
            .transpose()?
            .flatten(),
        usual,
        oom: oom(&worst, life),
        growths: growths.map(|found| found.growth.clone()).collect(),
        carried: worst.live.by_holder(is_carried),
        loaded: copies_of_parameters(stages, &peak),
        unused_graph: unused_graph(stages, life, &peak)?,
        float64: life.largest_float64.map(|block| Float64 {
            largest: Alive::young(stages, block).group(stages),
            share: life.float64_bytes / life.forward_bytes.max(1.0),
        }),
        empty_cache: empty_cache(stages, device),
        waste: waste(&worst)?,
        cache: models::cache(&worst),
        kept: if stages.catalog.is_moment() { kept::by_variable(&worst) } else { Vec::new() },
        overview: None,
    })
}

fn waste(worst: &Worst) -> Result<Waste> {
    let grows = |alive: &Alive| worst.stages.roles.sites[alive.block.site.index()].leaks;
    Ok(Waste {
        attention: matrices::attention(worst)?,
        broadcast: matrices::broadcast(worst),
        partly_read: coverage::result(worst),
        dataset: coverage::dataset(worst),
        unoptimized: models::unoptimized(worst),
        checkpointing: models::checkpointing(worst),
        abandoned: worst.live.by_holder(|alive| alive.is_abandoned() && !grows(alive)),
    })
}

/// At the last step's start, and at the end. A function that has returned has freed all that its
/// steps left, so the end counts only if the parameters are still there.
fn left_by_steps(stages: &Stages, life: &DeviceLife) -> Result<Option<u64>> {
    let Some(last) = life.steps.last.filter(|_| stages.steps.training > 0) else { return Ok(None) };
    let is_left = |alive: &&Alive| {
        !alive.role.is_state()
            && alive.role != Role::Gradients
            && !stages.steps.is_set_up(alive.block.id)
    };
    let mut most = None;
    for position in [last.start, last.end].into_iter().skip(usize::from(last.index == 0)) {
        let live = LiveSet::at(stages, life.device, position)?;
        if live.blocks.iter().any(|alive| alive.role == Role::Parameters) {
            most = most
                .max(Some(live.blocks.iter().filter(is_left).map(|alive| alive.block.size).sum()));
        }
    }
    Ok(most)
}

fn with_inference_kind(step: Step, decoding: &[(u64, u64)]) -> Step {
    Step { kind: unusual::inference_kind(step.index, decoding).unwrap_or(step.kind), ..step }
}

fn readings(stages: &Stages, device: Device) -> Vec<Reading> {
    let ours = facts!(stages.catalog, Driver).filter(|read| read.device == device);
    ours.map(|read| Reading {
        position: read.position,
        used: read.used,
        reserved: read.reserved,
        // NVML's list leaves out other containers and graphics, so theirs is all that is not ours.
        other_processes: match read.this_process {
            Some(ours) => (ours >= read.reserved).then(|| read.used.saturating_sub(ours)),
            None => read.other_processes,
        },
    })
    .collect()
}

/// A dataset is loaded from a file too, but its tensors are not the size of a parameter.
fn copies_of_parameters(stages: &Stages, peak: &LiveSet) -> Vec<Group> {
    let requested = |alive: &Alive| stages.catalog.tables().shape(alive.block.shape).requested;
    let sizes: FxHashSet<u64> =
        peak.blocks.iter().filter(|alive| alive.role == Role::Parameters).map(requested).collect();
    peak.by_holder(|alive| {
        alive.role == Role::SetUp
            && stages.sites[alive.block.site].context.is_under(Activity::LoadsCheckpoint)
            && sizes.contains(&requested(alive))
    })
}

/// The addresses of the segments in private pools, by the listing that is nearest to `position`.
fn private_segments(stages: &Stages, device: Device, position: Position) -> FxHashSet<u64> {
    let all = facts!(stages.catalog, Pool).filter(|pool| pool.device == device);
    let nearest = all.clone().map(|pool| pool.position).min_by_key(|at| at.abs_diff(position));
    all.filter(|pool| Some(pool.position) == nearest && pool.pool != 0)
        .map(|pool| pool.address)
        .collect()
}

/// With `cudnn.benchmark`, a convolution's first call takes the largest workspace that is free.
/// A peak of 5.3 GiB in step 1, of which 5 are that, and of 0.4 in all later steps, gives 0.4.
fn peak_without_trial(stages: &Stages, life: &DeviceLife, peak: &LiveSet) -> Option<u64> {
    let is_trial = |alive: &&Alive| {
        alive.role == Role::Workspaces && stages.sites[alive.block.site].operator.convolves
    };
    let workspace = peak.blocks.iter().filter(is_trial).map(|alive| alive.block.size).max()?;
    let all = life.steps.first.iter().chain(&life.steps.buckets);
    let later = all.filter(|step| step.start >= peak.position).map(|step| step.peak).max()?;
    let is_first = stages.steps.index_at(peak.position) <= Some(0);
    (is_first && later + workspace / 2 < life.peak.bytes)
        .then(|| later.max(life.peak.bytes - workspace))
}

fn oom(worst: &Worst, life: &DeviceLife) -> Option<Oom> {
    let (Worst { stages, live, .. }, failure) = (worst, life.failures.listed.last()?);
    let moment = Moment { phase: stages.sites[failure.site].phase, ..live.moment() };
    let private = private_segments(stages, life.device, failure.position);
    let (pooled, main): (Vec<_>, Vec<_>) =
        live.free_blocks().into_iter().partition(|(segment, _)| private.contains(&segment.address));
    let [pooled, main] = [pooled, main]
        .map(|segments| segments.into_iter().flat_map(|(_, free)| free).map(|(_, size)| size));
    Some(Oom {
        count: life.failures.count,
        fatal: stages.catalog.ended(Ending::OutOfMemory),
        is_last: stages.lifetimes.autograd.tally.last_work < failure.position,
        requested: failure.requested,
        device_free: failure.device_free,
        largest_free_block: main.max().unwrap_or(0),
        free_in_private_pools: pooled.sum(),
        place: stages.place(failure.site),
        shape: stages.catalog.tables().shape(worst.failed?.shape).clone(),
        to_come: models::to_come(worst, &moment),
        moment,
        positions: life
            .failures
            .listed
            .iter()
            .take(MOST_OOMS_LISTED)
            .map(|failure| failure.position)
            .collect(),
    })
}

/// At the peak, or at the peak of the steps that do not train if they hold more there.
fn unused_graph(stages: &Stages, life: &DeviceLife, peak: &LiveSet) -> Result<Option<UnusedGraph>> {
    if !stages.roles.sites.iter().any(|site| site.unused_graph) {
        return Ok(None);
    }
    let evaluation = life
        .steps
        .highest_evaluation
        .map(|step| LiveSet::at(stages, life.device, step.peak_at))
        .transpose()?;
    let steps = life.steps.buckets.iter().chain(&life.steps.samples[1].steps);
    let training = steps
        .filter(|step| step.kind == StepKind::Training && step.backwards > 0 && step.count == 1);
    let training_peak = training.map(|step| step.peak).max().unwrap_or(0);
    let is_unused = |alive: &Alive| {
        stages.roles.sites[alive.block.site.index()].unused_graph && !alive.role.is_state()
    };
    let trained = stages.trained_lines();
    let measure = |live: &LiveSet| {
        let (_, all) = live.groups(is_unused, 1, |_| ()).pop()?;
        let named = live.by_holder(is_unused).into_iter().filter_map(|group| group.holder);
        let is_trained = |frame: &&Frame| trained.contains(&(frame.file.to_string(), frame.line));
        let shared_line = all.place.outside_model().filter(is_trained).cloned();
        let mut callers =
            all.place.frames.iter().skip(all.place.in_model).filter(|_| shared_line.is_some());
        Some(UnusedGraph {
            own_line: callers.find(|frame| !is_trained(frame)).cloned(),
            shared_line,
            group: Group { holder: named.min_by_key(|holder| holder.writes.is_empty()), ..all },
            step: stages.steps.index_at(live.position).unwrap_or(0),
            allocated: live.allocated(),
            largest_block: live
                .blocks
                .iter()
                .filter(|alive| is_unused(alive))
                .map(|alive| alive.block.size)
                .max()?,
            training_peak,
        })
    };
    Ok(evaluation.iter().chain([peak]).filter_map(measure).max_by_key(|unused| unused.group.bytes))
}

fn empty_cache(stages: &Stages, device: Device) -> Option<EmptyCache> {
    let steps =
        |site: whyoom_trace::SiteId| stages.lifetimes.sites.histories[site.index()].releasing_steps;
    let calls = stages.catalog.site_ids().filter(|&site| {
        steps(site) > 0
            && stages.sites[site].context.is_under(Activity::EmptiesCache)
            && stages.catalog.tables().site(site).device == device
    });
    calls
        .max_by_key(|&site| steps(site))
        .map(|site| EmptyCache { place: stages.place(site), steps: steps(site) })
}
