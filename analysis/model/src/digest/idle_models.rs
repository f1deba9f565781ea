//! Models and optimizers that are on the device at its worst moment, and take no part in it.

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_semantics::{Activity, is_library};
use whyoom_trace::{
    BlockId, Link, Part, Path, RemarkKind, Result, SiteId, TensorKind, open_enum, records,
};

use super::worst::{MOST_EVENTS, Worst};
use crate::{
    breakdown::Role,
    catalog::Frame,
    facts,
    group::Group,
    ledger::{self, Change},
    lifetimes::{DeviceLife, Idle},
    live_set::{Alive, MOST_GROUPS},
    needed::spans_training_step,
    stages::Stages,
    steps::StepKind,
};

/// A parameter has one name for each variable through which searches have met it.
const MOST_NAMES: usize = 4;
/// A rehearsal with one of these did not run all of the program.
const ENDED_EARLY: [RemarkKind; 4] =
    [RemarkKind::Settled, RemarkKind::Unsettled, RemarkKind::Limited, RemarkKind::OutOfTime];

open_enum! {
    /// How a model is known to be idle, the weakest first.
    pub enum Idleness {
        /// It runs at other times, and another model is running now.
        TakesTurns,
        /// Whole training steps pass without it, and the program may come back to it.
        Waits,
        /// It is never read again.
        Finished,
    }
}

records! {
    pub struct IdleModel {
        pub group: Group,
        /// The model or the optimizer itself, or a part such as `model.teacher`.
        pub variable: Path,
        /// The other paths that keep it alive. None are known for a part.
        pub others: Vec<Path>,
        pub is_part: bool,
        /// The last line to call it, in the function that has its variable.
        pub last_call: Option<Frame>,
        pub why: Idleness,
        /// The lines that made it have made one that is in use, as the trials of a sweep do.
        pub is_replaced: bool,
        /// What the run needs while it is in use. The peak cannot fall below that.
        pub peak_in_use: u64,
    }
}

/// What is known of the phase that the worst moment is in: a training step, or a call of a model.
struct PeakPhase<'a> {
    worst: &'a Worst<'a>,
    trains: bool,
    /// The program ran to its own end with nothing left out, so that "never" can be said.
    saw_the_end: bool,
    first_block: BlockId,
    /// The names of the modules that allocate in it, and of their outermost modules.
    running: FxHashSet<&'a str>,
    /// The names of the outermost modules that allocate anywhere in the run.
    ever_running: FxHashSet<&'a str>,
    /// Those of them that one call on the user's line runs, as it does this phase's. No `del` can
    /// come between the models of a library's pipeline.
    in_same_call: FxHashSet<&'a str>,
    /// The names of each parameter, such as `vae.decoder.conv_in.weight`.
    names: FxHashMap<BlockId, Vec<&'a str>>,
    unread: FxHashMap<BlockId, Vec<&'a Idle>>,
}

/// The largest first.
pub(super) fn find(worst: &Worst, life: &DeviceLife) -> Result<Vec<IdleModel>> {
    let Worst { stages, live, .. } = worst;
    let mut models: BTreeMap<&[Part], Vec<&Alive>> = BTreeMap::new();
    for alive in live.blocks.iter().filter(|alive| alive.role.is_state() && !alive.is_abandoned()) {
        root(alive).into_iter().for_each(|root| models.entry(root).or_default().push(alive));
    }
    if models.is_empty() || stages.steps.count == 0 {
        return Ok(Vec::new());
    }
    let phase = PeakPhase::new(worst, life)?;
    let in_use = models.values().flatten().filter(|alive| phase.idleness(alive).is_none());
    let sites_in_use: FxHashSet<SiteId> = in_use.map(|alive| alive.block.site).collect();
    let mut units = Vec::new();
    for (root, blocks) in &models {
        match phase.idleness_of_all(blocks) {
            Some(why) => units.push((*root, None, why, blocks.clone())),
            None => units.extend(phase.parts(blocks).into_iter().filter_map(|(name, part)| {
                Some((*root, Some(name), phase.idleness_of_all(&part)?, part))
            })),
        }
    }
    let bytes = |blocks: &[&Alive]| blocks.iter().map(|alive| alive.block.size).sum::<u64>();
    units.sort_by_key(|unit| Reverse(bytes(&unit.3)));
    units.truncate(MOST_GROUPS);
    let takes_turns = units.iter().any(|unit| unit.2 == Idleness::TakesTurns);
    let peak_in_turns = if takes_turns { phase.peak_in_turns(life)? } else { 0 };
    let describe = |(root, part, why, blocks): (&[Part], Option<&str>, Idleness, Vec<&Alive>)| {
        let largest = blocks.iter().max_by_key(|alive| alive.block.size)?;
        let attribute = part.map(|name| Part { link: Link::Attribute, name: name.into() });
        let others = largest.holder.iter().flat_map(|(holding, _)| &holding.holder.others);
        Some(IdleModel {
            group: Group {
                bytes: bytes(&blocks),
                blocks: blocks.len() as u64,
                ..largest.group(stages)
            },
            variable: Path { parts: root.iter().cloned().chain(attribute).collect() },
            others: others.filter(|_| part.is_none()).take(MOST_GROUPS).cloned().collect(),
            last_call: phase.last_call(largest, root),
            is_part: part.is_some(),
            why,
            is_replaced: stages.steps.later_set_ups > 0
                && part.is_none()
                && sites_in_use.contains(&largest.block.site),
            peak_in_use: match why {
                Idleness::TakesTurns => peak_in_turns,
                Idleness::Waits => life.steps.highest_evaluation.map_or(0, |step| step.peak),
                Idleness::Finished => phase.peak_until_last_read(life, &blocks),
            },
        })
    };
    Ok(units.into_iter().filter_map(describe).collect())
}

/// The path to a block's model or optimizer: `pipe.vae` for `pipe.vae.parameters()`.
fn root<'a>(alive: &Alive<'a>) -> Option<&'a [Part]> {
    let holder = alive.holder?.0.holder;
    let (last, root) = holder.path.parts.split_last()?;
    let is_whole = holder.kind == TensorKind::OptimizerState
        || (holder.kind.is_parameter() && last.link == Link::Call);
    is_whole.then_some(root)
}

fn outermost(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

impl<'a> PeakPhase<'a> {
    fn new(worst: &'a Worst<'a>, life: &DeviceLife) -> Result<Self> {
        let Worst { stages, live, failed } = worst;
        let Stages { catalog, steps, lifetimes, .. } = stages;
        let step = steps.at(live.position);
        let trains = step.is_some_and(|step| step.kind == Some(StepKind::Training));
        let mut blocks = worst.blocks_of_model_call()?;
        if let Some(step) = step.filter(|_| trains) {
            let start = step.time.position;
            let next = steps.boundaries.iter().map(|it| it.time.position).find(|&at| at > start);
            let end = next.unwrap_or(catalog.trace.end()).min(start.saturating_add(MOST_EVENTS));
            blocks.clear();
            ledger::replay(&catalog.trace, start..end, |_, change, _| {
                if let Change::Alloc { block, .. } = change {
                    blocks.push(block);
                }
            })?;
        }
        let sites: FxHashSet<SiteId> = blocks.iter().chain(failed).map(|it| it.site).collect();
        let modules = sites.into_iter().map(|site| catalog.module(site));
        let mut names: FxHashMap<BlockId, Vec<&str>> = FxHashMap::default();
        for (block, name) in catalog.parameters().filter_map(|it| Some((it.block?, &*it.name))) {
            let known = names.entry(block).or_default();
            known.extend((known.len() < MOST_NAMES).then_some(name));
        }
        let mut unread: FxHashMap<BlockId, Vec<&Idle>> = FxHashMap::default();
        if !stages.sites.any_under(Activity::RunsHiddenKernels) {
            let freed = lifetimes.reads.freed_after_peak.get(&life.device).into_iter().flatten();
            for idle in lifetimes.reads.windows.iter().flat_map(|it| &it.alive).chain(freed) {
                unread.entry(idle.block.id).or_default().push(idle);
            }
        }
        let in_model = catalog.site_ids().filter(|&site| stages.sites[site].context.in_model());
        let users_line = |site: SiteId| {
            let mut frames = catalog.tables().ancestry(catalog.tables().site(site).stack);
            frames.find(|&frame| !catalog.is_library(frame))
        };
        let peaks_line = worst.last_block().filter(|_| !trains).and_then(|it| users_line(it.site));
        let same =
            in_model.clone().filter(|&site| peaks_line.is_some() && users_line(site) == peaks_line);
        let in_same_call = same.map(|site| outermost(catalog.module(site))).collect();
        let newest = live.blocks.last().map(|alive| alive.block.id).unwrap_or_default();
        Ok(PeakPhase {
            worst,
            trains,
            saw_the_end: facts!(catalog, ShortLoop).next().is_none()
                && !facts!(catalog, Remark).any(|it| ENDED_EARLY.contains(&it.kind)),
            first_block: blocks.first().map_or(newest, |block| block.id),
            running: modules
                .flat_map(|name| [name, outermost(name)])
                .filter(|name| !name.is_empty())
                .collect(),
            ever_running: in_model.map(|site| outermost(catalog.module(site))).collect(),
            in_same_call,
            names,
            unread,
        })
    }

    fn names(&self, alive: &Alive) -> impl Iterator<Item = &'a str> {
        self.names.get(&alive.block.id).into_iter().flatten().copied()
    }

    /// `None` for a block that is in use, or may be.
    fn idleness(&self, alive: &Alive) -> Option<Idleness> {
        let Worst { stages, failed, .. } = self.worst;
        let mut unread = self.unread.get(&alive.block.id).into_iter().flatten();
        let module = |name: &'a str| name.rsplit_once('.').map_or(name, |(module, _)| module);
        let is_own_turn = self.names(alive).any(|name| self.running.contains(outermost(name)));
        let has_turns = self.names(alive).any(|name| self.ever_running.contains(outermost(name)));
        // A training step may need each of its models, unless it is the first and they ran before it.
        let is_anothers_turn = !self.running.is_empty()
            && (!self.trains || (failed.is_some() && stages.steps.training <= 1));
        if self.names(alive).any(|name| self.running.contains(module(name))) {
            None
        } else if self.names(alive).any(|name| self.in_same_call.contains(outermost(name))) {
            (is_anothers_turn && !is_own_turn).then_some(Idleness::TakesTurns)
        } else if self.saw_the_end
            && unread.clone().any(|idle| !idle.is_open && idle.since <= self.first_block)
        {
            Some(Idleness::Finished)
        } else if self.trains && unread.any(|idle| self.waits(idle)) {
            Some(Idleness::Waits)
        } else {
            (is_anothers_turn && has_turns && !is_own_turn).then_some(Idleness::TakesTurns)
        }
    }

    /// Under gradient accumulation most steps pass without the optimizer, which is not idle for that.
    fn waits(&self, idle: &Idle) -> bool {
        let stages = self.worst.stages;
        stages.first_role(&idle.block) == Role::Parameters && spans_training_step(stages, idle)
    }

    /// The weakest idleness among the blocks.
    fn idleness_of_all(&self, blocks: &[&Alive]) -> Option<Idleness> {
        blocks.iter().map(|alive| self.idleness(alive)).min().flatten()
    }

    /// A model's parameters by its direct, named children.
    fn parts<'b>(&self, blocks: &[&'b Alive<'b>]) -> BTreeMap<&'a str, Vec<&'b Alive<'b>>> {
        let mut parts: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &alive in blocks {
            let name: Vec<&str> = self.names(alive).next().unwrap_or("").split('.').collect();
            if let [_, child, _, ..] = name[..]
                && child.parse::<u32>().is_err()
            {
                parts.entry(child).or_default().push(alive);
            }
        }
        parts
    }

    fn last_call(&self, alive: &Alive, root: &[Part]) -> Option<Frame> {
        let catalog = &self.worst.stages.catalog;
        let is_its = |site: &SiteId| {
            self.names(alive).any(|name| outermost(name) == outermost(catalog.module(*site)))
        };
        let function =
            root.first().filter(|it| it.link == Link::Call).map_or("<module>", |it| &it.name);
        let stack = catalog.stack(catalog.site_ids().filter(is_its).last()?);
        stack.into_iter().find(|frame| &*frame.function == function && !is_library(&frame.file))
    }

    /// The most that is needed from the set-up to the last step that read any of the blocks.
    fn peak_until_last_read(&self, life: &DeviceLife, blocks: &[&Alive]) -> u64 {
        let unread = blocks.iter().filter_map(|alive| self.unread.get(&alive.block.id)).flatten();
        let since = unread.filter(|idle| !idle.is_open).map(|idle| idle.since.0).max();
        let last = self.worst.stages.steps.index_of(BlockId(since.unwrap_or(0).saturating_sub(1)));
        let steps = life.steps.buckets.iter().filter(|step| Some(step.index) <= last);
        let set_up = life.steps.first.first().map_or(0, |step| step.at_start);
        steps.map(|step| step.peak).fold(set_up, u64::max)
    }

    /// The peak there would be with only the running model's weights on the device.
    fn peak_in_turns(&self, life: &DeviceLife) -> Result<u64> {
        let Worst { stages, live, .. } = self.worst;
        let (mut all, mut by_model) = (0, FxHashMap::<&str, u64>::default());
        for alive in live.blocks.iter().filter(|alive| alive.role == Role::Parameters) {
            let models: FxHashSet<&str> = self.names(alive).map(outermost).collect();
            all += if models.is_empty() { 0 } else { alive.block.size };
            models.into_iter().for_each(|it| *by_model.entry(it).or_default() += alive.block.size);
        }
        let mut peak = by_model.values().copied().max().unwrap_or(0);
        let catalog = &stages.catalog;
        let events = 0..catalog.trace.end().min(MOST_EVENTS);
        ledger::replay(&catalog.trace, events, |_, change, ledger| {
            if let Change::Alloc { block, .. } = change
                && let Some(own) = by_model.get(outermost(catalog.module(block.site)))
            {
                peak = peak.max((ledger.totals(life.device).allocated + own).saturating_sub(all));
            }
        })?;
        Ok(peak)
    }
}
