//! The needed peak, which is the peak had each block been freed at its last read, and the blocks
//! that were dead at the real peak.

use rustc_hash::FxHashMap;
use whyoom_semantics::Activity;
use whyoom_trace::{BlockId, records};

use crate::{
    breakdown::Role,
    evidence::Evidence,
    group::Group,
    growth::Usage,
    lifetimes::{DeviceLife, Idle},
    live_set::{Alive, LiveSet, MOST_GROUPS},
    stages::Stages,
    steps::StepKind,
};

/// How many steps are searched for one that trains, which bounds the work for each block.
const MOST_STEPS_SEARCHED: usize = 1 << 10;

records! {
    /// The peak had every block been freed at its last read.
    pub struct Needed {
        pub bytes: u64,
        /// Inferred if reads were watched only in other steps than the peak's.
        pub evidence: Evidence,
        /// The bytes that were alive at the real peak and never read again.
        pub dead_bytes: u64,
        /// The largest groups of those bytes, by holder.
        pub dead: Vec<Dead>,
    }

    /// Blocks of one holder that were dead at the peak.
    pub struct Dead {
        pub group: Group,
        /// The last step that may have read any of the blocks. `None` is the set-up.
        pub since: Option<u64>,
        /// The last step that may have read the block that has been dead the longest.
        pub earliest: Option<u64>,
        /// The blocks were made before the peak's step.
        pub is_old: bool,
    }
}

/// `None` if no whole step was watched, or if kernels ran whose reads cannot be seen.
pub fn at_peak(stages: &Stages, life: &DeviceLife, peak: &LiveSet) -> Option<Needed> {
    if stages.sites.any_under(Activity::RunsHiddenKernels) {
        return None;
    }
    let reads = &stages.lifetimes.reads;
    // Each window's needed peak, once the blocks that were still dead at its end are taken off.
    let watched = reads.windows.iter().filter_map(|window| {
        let mut highs = window.highs.get(&life.device)?.clone();
        let ours = window
            .alive
            .iter()
            .filter(|idle| stages.catalog.tables().site(idle.block.site).device == life.device);
        for idle in ours.filter(|idle| is_dead(stages, idle)) {
            highs.lower(idle.since.0, idle.block.size);
        }
        Some(highs.top).filter(|&top| top > 0)
    });
    let watched = watched.max()?;
    let newest = peak.blocks.last()?.block.id;
    let window = reads
        .windows
        .iter()
        .find(|window| window.start < peak.position && peak.position <= window.end);
    let freed = reads.freed_after_peak.get(&life.device).into_iter().flatten();
    let seen = freed
        .chain(window.iter().flat_map(|window| &window.alive))
        .filter(|idle| idle.since <= newest);
    // For each block that was dead at the peak: the first allocation after its last read.
    let mut since: FxHashMap<BlockId, BlockId> =
        seen.filter(|idle| is_dead(stages, idle)).map(|idle| (idle.block.id, idle.since)).collect();
    // If the peak was not watched, or the run died there, nothing shows which blocks would have
    // been read later. They are then judged by what became of their sites' other blocks.
    let shows_later_reads = window.is_some() && life.failures.count == 0;
    let is_assumed_dead = |alive: &&Alive| {
        alive.is_abandoned() || (!shows_later_reads && is_probably_dead(stages, alive))
    };
    for alive in peak.blocks.iter().filter(is_assumed_dead) {
        since.entry(alive.block.id).or_insert(BlockId(alive.block.id.0 + 1));
    }
    let dead_blocks =
        peak.blocks.iter().filter_map(|alive| Some((alive, *since.get(&alive.block.id)?)));
    let dead_bytes: u64 = dead_blocks.clone().map(|(alive, _)| alive.block.size).sum();
    let mut last_reads = FxHashMap::default();
    for (alive, since) in dead_blocks {
        let (first, last) = last_reads.entry(key(alive)).or_insert((since, since));
        (*first, *last) = (since.min(*first), since.max(*last));
    }
    let groups = peak.groups(|alive| since.contains_key(&alive.block.id), 2 * MOST_GROUPS, key);
    let step_before = |block: BlockId| stages.steps.index_of(BlockId(block.0.saturating_sub(1)));
    let dead = groups.into_iter().map(|(key, group)| Dead {
        earliest: step_before(last_reads[&key].0),
        since: step_before(last_reads[&key].1),
        is_old: key.is_old,
        group,
    });
    Some(Needed {
        bytes: watched.max(life.peak.bytes.saturating_sub(dead_bytes)),
        evidence: if window.is_some() { Evidence::Measured } else { Evidence::Inferred },
        dead_bytes,
        dead: dead.collect(),
    })
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct GroupKey<'a> {
    path: Option<&'a whyoom_trace::Path>,
    is_old: bool,
    /// `None` for all the roles that a step allocates for itself, since one graph holds them
    /// together.
    role: Option<Role>,
}

fn key<'a>(alive: &Alive<'a>) -> GroupKey<'a> {
    GroupKey {
        path: alive.path(),
        is_old: alive.is_old,
        role: Some(alive.role).filter(|role| !role.is_per_step()),
    }
}

/// Whether a block that went unread for a while was really finished with.
///
/// A model's state may be unread throughout validation, so it is dead only once a training step has
/// passed without it. A replay buffer's items may be unread for longer than any window, so none is
/// dead as long as the buffer as a whole is in use.
pub(crate) fn is_dead(stages: &Stages, idle: &Idle) -> bool {
    let role = stages.first_role(&idle.block);
    if role == Role::Workspaces || role == Role::Unknown {
        return false;
    }
    if role.is_state() {
        return !idle.is_open && spans_training_step(stages, idle);
    }
    let is_in_use = |found: &crate::growth::FoundGrowth| {
        matches!(found.growth.usage, Usage::Repeated | Usage::InEvaluation)
            && found.sites.contains(&idle.block.site)
    };
    // Other set-up data from its site has been read, so its own turn may still come.
    let waits = idle.is_open
        && role == Role::SetUp
        && stages.lifetimes.reads.sites[idle.block.site.index()].read > 0;
    let grows = stages.roles.sites[idle.block.site.index()].grows;
    !(waits || (grows && stages.growths.iter().any(is_in_use)))
}

/// Whether a whole training step passed while the block went unread.
pub(crate) fn spans_training_step(stages: &Stages, idle: &Idle) -> bool {
    let until_end = stages.steps.up_to(idle.until);
    let unread = until_end.get(stages.steps.up_to(idle.since).len()..).unwrap_or_default();
    // The last of these steps was not over yet, and could still have read the block.
    let mut whole_steps = unread.iter().rev().skip(1).take(MOST_STEPS_SEARCHED);
    whole_steps.any(|step| step.kind == Some(StepKind::Training))
}

/// Whether a block is left from an earlier step, and no watched block of its site was ever read
/// after its own step.
fn is_probably_dead(stages: &Stages, alive: &Alive) -> bool {
    let reads = stages.lifetimes.reads.sites[alive.block.site.index()];
    let may_be_dead = alive.role.is_per_step()
        || matches!(alive.role, Role::Leaked | Role::SetUp | Role::Gradients);
    alive.is_old && may_be_dead && reads.unread > 0 && reads.read == 0
}
