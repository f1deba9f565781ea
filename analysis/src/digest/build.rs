//! Makes the digest, from the survey and a closer look at a few moments.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use whyoom_trace::{
    BlockId, Device, Ending, Fact, NamedTensor, Phase, Result, Role, Shape, SiteId,
};

use super::{
    DeviceDigest, Digest, Growth, Mark, Oom, Reading, Share, Step, UnusedGraph, Unusual, Usual,
    moment::{Alive, Snapshot},
    thin_evenly,
};
use crate::{
    Analysis,
    categories::Category,
    findings,
    ledger::{self, Change},
    rhythm,
    survey::DeviceSurvey,
};

const MOST_READINGS: usize = 500;
const MOST_MARKS: usize = 200;
const MOST_INPUTS: usize = 3;
/// A step that rises this many times higher than most is worth a comparison.
const UNUSUAL_RISE: f64 = 1.3;
/// Fewer steps than this have no usual one.
const FEWEST_STEPS: u64 = 5;

impl Analysis {
    /// Also marks the sites that leak, which the digest's moments then show.
    pub(crate) fn make_digest(&mut self) -> Result<Digest> {
        // A device that failed matters most, and a GPU more than the host.
        self.survey.devices.sort_by_key(|one| {
            Reverse((one.failure_count > 0, one.device != Device::Cpu, one.peak.bytes))
        });
        let mut devices = Vec::new();
        for index in 0..self.survey.devices.len() {
            let DeviceSurvey { device, peak, failure_count, .. } = self.survey.devices[index];
            let usual = self.survey.devices[index].steps.main_samples().quantile(0.5);
            let usual_peak = usual.map_or(peak.bytes, |step| step.peak);
            let (growths, sites): (Vec<Growth>, Vec<_>) =
                self.growths(device, index == 0).into_iter().unzip();
            for (growth, sites) in growths.iter().zip(sites) {
                let leaks = findings::is_leak(
                    growth,
                    usual_peak,
                    (failure_count > 0).then_some(peak.bytes),
                );
                for site in sites {
                    (self.profiles[site.index()].grows, self.profiles[site.index()].leaks) =
                        (true, leaks);
                }
            }
            devices.push(self.device_digest(&self.survey.devices[index], growths)?);
        }
        let (catalog, survey) = (&self.catalog, &self.survey);
        let marks = catalog.facts(|fact| match fact {
            Fact::Mark { position, label } => {
                Some(Mark { position: *position, label: label.clone() })
            }
            _ => None,
        });
        let mut input_dims: Vec<Vec<u64>> = catalog
            .tensors(Role::Input)
            .take(MOST_INPUTS)
            .map(|input| input.dims.clone())
            .collect();
        input_dims.dedup();
        Ok(Digest {
            environment: whyoom_trace::Environment {
                private: Vec::new(),
                ..catalog.environment.clone()
            },
            ending: catalog.ending.clone().filter(|_| catalog.trace.intact),
            events: survey.devices.iter().map(|device| device.events).sum(),
            end: catalog.trace.end(),
            ticks: survey.ticks.clone(),
            rank: catalog
                .facts(|fact| if let Fact::Rank(rank) = fact { Some(*rank) } else { None })
                .last(),
            batch_size: self.find_batch_size()?,
            input_dims,
            optimizers: catalog
                .facts(
                    |fact| if let Fact::Optimizer(name) = fact { Some(name.clone()) } else { None },
                )
                .take(4)
                .collect(),
            marks: marks.take(MOST_MARKS).collect(),
            peak_resident: catalog
                .facts(
                    |fact| {
                        if let Fact::Resident { bytes, .. } = fact { Some(*bytes) } else { None }
                    },
                )
                .max(),
            steps: survey.step_count,
            training_steps: survey.training_steps,
            epochs: survey.epochs,
            steps_per_epoch: (survey.epochs > 1)
                .then(|| survey.last_epoch_start as f64 / (survey.epochs - 1) as f64),
            optimizer_steps: survey.optimizer_steps,
            collection_count: survey.collection_count,
            collections: survey.collections.clone(),
            autograd: self.autograd(),
            devices,
            excerpts: None,
        })
    }

    fn device_digest(&self, survey: &DeviceSurvey, growths: Vec<Growth>) -> Result<DeviceDigest> {
        let (device, steps) = (survey.device, &survey.steps);
        let peak = self.snapshot(device, survey.peak.position)?;
        let gpu = self.catalog.facts(|fact| match fact {
            Fact::Gpu { device: its, name, capacity } if *its == device => {
                Some((name.clone(), *capacity))
            }
            _ => None,
        });
        let (gpu, capacity) = gpu.last().unzip();
        let readings = self.readings(device);
        let at_failure = survey
            .failures
            .last()
            .and_then(|failure| readings.iter().rfind(|one| one.position <= failure.position));
        let usual = self.usual(survey)?;
        let first_step_peak = steps
            .first
            .first()
            .filter(|_| steps.first.len() > 1)
            .map(|step| self.snapshot(device, step.peak_at));
        let is_carried = |alive: &&Alive| {
            let transient = matches!(
                alive.category,
                Category::Activations | Category::Temporaries | Category::Inputs
            );
            let made_forward =
                matches!(self.catalog.phase(alive.block.site), Phase::Forward | Phase::DataLoader);
            alive.is_old
                && transient
                && made_forward
                && !self.profiles[alive.block.site.index()].grows
        };
        let is_loaded = |alive: &&Alive| {
            alive.category == Category::SetUp && self.catalog.is_loading(alive.block.site)
        };
        let float64 = survey.largest_float64.map(|block| Alive {
            block,
            category: Category::Temporaries,
            is_old: false,
        });
        Ok(DeviceDigest {
            device,
            gpu: gpu.unwrap_or_default(),
            capacity,
            peak_allocated: survey.peak.bytes,
            peak_requested: survey.peak_requested,
            peak_reserved: survey.peak_reserved,
            allocated_at_end: survey.end.allocated,
            reserved_at_end: survey.end.reserved,
            outside: at_failure.or(readings.iter().max_by_key(|one| one.outside())).copied(),
            least_outside: readings.iter().map(Reading::outside).min(),
            readings: thin_evenly(&readings, MOST_READINGS),
            steps: steps.buckets.clone(),
            peak: self.moment(&peak),
            peak_without_carried: survey.peak_without_carried,
            first_step_peak: first_step_peak
                .transpose()?
                .map(|snapshot| self.moment(&snapshot).breakdown),
            unusual: usual.as_ref().map(|usual| self.unusual(survey, usual)).transpose()?.flatten(),
            usual,
            oom: self.oom(survey)?,
            growths,
            carried: self.by_holder(peak.blocks.iter().filter(is_carried)),
            loaded: self.by_holder(self.copies_of_parameters(&peak, is_loaded).into_iter()),
            unused_graph: self.unused_graph(survey, &peak)?,
            float64: float64.map(|alive| {
                (self.share(&alive), survey.float64_bytes.0 / survey.float64_bytes.1.max(1.0))
            }),
            empty_cache: self.empty_cache(device),
            overview: None,
        })
    }

    fn readings(&self, device: Device) -> Vec<Reading> {
        let readings = self.catalog.facts(|fact| match fact {
            Fact::Driver(read) if read.device == device => Some(Reading {
                position: read.position,
                used: read.used,
                reserved: read.reserved,
                other_processes: read.other_processes,
            }),
            _ => None,
        });
        readings.collect()
    }

    /// A dataset is loaded from a file too, but its tensors are not the size of a parameter.
    fn copies_of_parameters<'a>(
        &self,
        peak: &'a Snapshot,
        is_loaded: impl Fn(&&Alive) -> bool,
    ) -> Vec<&'a Alive> {
        let requested = |alive: &Alive| self.catalog.tables().shape(alive.block.shape).requested;
        let parameters = peak.blocks.iter().filter(|alive| alive.category == Category::Parameters);
        let sizes: rustc_hash::FxHashSet<u64> = parameters.map(requested).collect();
        peak.blocks
            .iter()
            .filter(is_loaded)
            .filter(|alive| sizes.contains(&requested(alive)))
            .collect()
    }

    fn usual(&self, survey: &DeviceSurvey) -> Result<Option<Usual>> {
        let samples = survey.steps.main_samples();
        let (Some(step), Some(high)) = (samples.quantile(0.5), samples.quantile(0.8)) else {
            return Ok(None);
        };
        let inputs = self.inputs(survey.device, &step)?;
        let others = [samples.quantile(0.2), samples.quantile(1.0)].into_iter().flatten();
        let others: Result<Vec<_>> = others
            .filter(|other| other.rise() != step.rise())
            .map(|other| self.inputs(survey.device, &other))
            .collect();
        let inputs_vary = others?.iter().any(|other| *other != inputs && !other.is_empty());
        Ok(Some(Usual { step, high_rise: high.rise(), inputs, inputs_vary }))
    }

    /// The largest block that each site makes in a step.
    fn largest_blocks(&self, device: Device, step: &Step) -> Result<BTreeMap<SiteId, Alive>> {
        let mut largest: BTreeMap<SiteId, Alive> = BTreeMap::new();
        ledger::replay(&self.catalog.trace, step.start..step.end, |_, change, ledger| {
            if let Change::Alloc { block, .. } = change
                && ledger.device(&block) == device
                && largest.get(&block.site).is_none_or(|known| known.block.size < block.size)
            {
                largest.insert(
                    block.site,
                    Alive { block, category: self.category(&block, BlockId(0)), is_old: false },
                );
            }
        })?;
        Ok(largest)
    }

    /// The shapes of a step's inputs: the model's own, then the largest.
    fn inputs(&self, device: Device, step: &Step) -> Result<Vec<String>> {
        let tables = self.catalog.tables();
        let is_input = |alive: &Alive| {
            alive.category == Category::Inputs
                && !rhythm::shuffles(tables, tables.site(alive.block.site))
        };
        let blocks = self.largest_blocks(device, step)?.into_values().filter(is_input);
        let ranked = blocks.filter_map(|Alive { block, .. }| {
            let shape = tables.shape(block.shape);
            let dims =
                self.unflattened(block.site, shape.dims.as_ref().filter(|dims| !dims.is_empty())?);
            let is_the_models = self.catalog.tensors(Role::Input).any(|input| input.dims == dims);
            Some((
                Reverse((is_the_models, block.size)),
                Shape { dims: Some(dims), ..*shape }.to_string(),
            ))
        });
        let ranked: BTreeSet<_> = ranked.collect();
        Ok(ranked.into_iter().take(MOST_INPUTS).map(|(_, shape)| shape).collect())
    }

    /// `torch.stack` allocates a batch with its first two dimensions as one.
    fn unflattened(&self, site: SiteId, dims: &[u64]) -> Vec<u64> {
        let split = |input: &NamedTensor| match (&input.dims[..], dims) {
            (&[batch, second, ref rest @ ..], &[both, ref ours @ ..])
                if rest.len() == ours.len() && both > batch =>
            {
                let by = |part: u64| both.checked_div(part).filter(|_| both % part == 0);
                let pair = by(second).map(|batch| [batch, second]).filter(|pair| pair[0] <= batch);
                Some([&pair.or(by(batch).map(|second| [batch, second]))?, ours].concat())
            }
            _ => None,
        };
        let mut stacked =
            self.catalog.tensors(Role::Input).filter(|_| self.catalog.op(site) == "aten::stack");
        stacked.find_map(split).unwrap_or_else(|| dims.to_vec())
    }

    fn unusual(&self, survey: &DeviceSurvey, usual: &Usual) -> Result<Option<Unusual>> {
        let steps = &survey.steps;
        // A step that died did not get as high as it wanted to.
        let failed = survey
            .failures
            .last()
            .zip(steps.last)
            .filter(|(failure, last)| failure.position > last.start);
        let failed = failed.map(|(failure, last)| Step {
            peak: last.peak.max(failure.allocated + failure.requested),
            ..last
        });
        let excess = |step: &Step| step.peak.saturating_sub(usual.expected_peak(step));
        let candidates = [steps.highest, failed, steps.steepest].into_iter().flatten();
        let Some(step) = candidates.filter(|step| excess(step) > 0).max_by_key(excess) else {
            return Ok(None);
        };
        if steps.main_samples().seen < FEWEST_STEPS
            || (step.rise() as f64) < UNUSUAL_RISE * usual.high_rise as f64
        {
            return Ok(None);
        }
        let high = self.snapshot(survey.device, step.peak_at)?;
        let (now, before) = (
            self.largest_blocks(survey.device, &step)?,
            self.largest_blocks(survey.device, &usual.step)?,
        );
        // Backward only repeats the shapes that the forward pass chose.
        let forward = now.iter().filter(|(site, _)| self.catalog.phase(**site) != Phase::Backward);
        let changes = forward.map(|(site, alive)| {
            (self.share(alive), before.get(site).map(|alive| self.share(alive)).unwrap_or_default())
        });
        let mut changes: Vec<_> =
            changes.filter(|(now, usually)| now.bytes > usually.bytes).collect();
        changes.sort_by_key(|(now, usually)| Reverse(now.bytes - usually.bytes));
        changes.truncate(4);
        let halfway = (step.rise() + usual.high_rise) / 2;
        let like_it = steps.samples.iter().map(|samples| {
            samples.steps.iter().filter(|other| other.rise() >= halfway).count() as u64
                * samples.seen
                / samples.steps.len().max(1) as u64
        });
        let inputs = self.inputs(survey.device, &step)?;
        Ok(Some(Unusual {
            step,
            moment: self.moment(&high),
            inputs,
            like_it: like_it.sum::<u64>().max(1),
            changes,
        }))
    }

    fn oom(&self, survey: &DeviceSurvey) -> Result<Option<Oom>> {
        let Some(failure) = survey.failures.last() else { return Ok(None) };
        let snapshot = self.snapshot(survey.device, failure.position)?;
        let free = snapshot.free_blocks().into_iter().flat_map(|(_, free)| free);
        Ok(Some(Oom {
            count: survey.failure_count,
            fatal: self.catalog.ending == Some(Ending::OutOfMemory),
            is_last: self.survey.last_work < failure.position,
            requested: failure.requested,
            device_free: failure.device_free,
            largest_free_block: free.map(|(_, size)| size).max().unwrap_or(0),
            place: self.catalog.place(failure.site),
            moment: super::Moment {
                phase: self.catalog.phase(failure.site),
                ..self.moment(&snapshot)
            },
            positions: survey.failures.iter().take(50).map(|failure| failure.position).collect(),
        }))
    }

    /// At the peak, or at the peak of the steps without a backward call if they hold more there.
    fn unused_graph(&self, survey: &DeviceSurvey, peak: &Snapshot) -> Result<Option<UnusedGraph>> {
        if !self.profiles.iter().any(|profile| profile.unused_graph) {
            return Ok(None);
        }
        let evaluation = survey
            .steps
            .highest_without_backward
            .map(|step| self.snapshot(survey.device, step.peak_at))
            .transpose()?;
        let training = survey
            .steps
            .buckets
            .iter()
            .chain(&survey.steps.samples[1].steps)
            .filter(|step| step.backwards > 0 && step.count == 1);
        let training_peak = training.map(|step| step.peak).max().unwrap_or(0);
        let measure = |snapshot: &Snapshot| {
            let unused: Vec<&Alive> = snapshot
                .blocks
                .iter()
                .filter(|alive| self.profiles[alive.block.site.index()].unused_graph)
                .collect();
            let (_, all) = self.shares(unused.iter().copied(), 1, |_| ()).pop()?;
            let named =
                self.by_holder(unused.iter().copied()).into_iter().filter_map(|share| share.holder);
            Some(UnusedGraph {
                share: Share { holder: named.min_by_key(|holder| holder.writes.is_empty()), ..all },
                step: self.survey.step_at(snapshot.position).map_or(0, |start| start.index),
                allocated: snapshot.blocks.iter().map(|alive| alive.block.size).sum(),
                largest_block: unused.iter().map(|alive| alive.block.size).max()?,
                training_peak,
            })
        };
        Ok(evaluation
            .iter()
            .chain([peak])
            .filter_map(measure)
            .max_by_key(|unused| unused.share.bytes))
    }

    fn empty_cache(&self, device: Device) -> Option<(super::Place, u64)> {
        let calls = self
            .survey
            .histories
            .iter()
            .enumerate()
            .map(|(site, history)| (SiteId(site as u32), history.releasing_steps));
        let calls = calls.filter(|&(site, steps)| {
            steps > 0
                && self.empties_cache(site)
                && self.catalog.tables().site(site).device == device
        });
        calls.max_by_key(|&(_, steps)| steps).map(|(site, steps)| (self.catalog.place(site), steps))
    }

    /// Whether a release from this site is the program's doing, and not the allocator's retry.
    pub(crate) fn empties_cache(&self, site: SiteId) -> bool {
        self.catalog.function(self.catalog.tables().site(site).stack) == "empty_cache"
    }
}
