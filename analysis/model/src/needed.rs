//! The needed peak, and what was dead at the real one.

use rustc_hash::FxHashMap;
use whyoom_semantics::Activity;
use whyoom_trace::{BlockId, records};

use crate::{
    breakdown::Role,
    evidence::Evidence,
    group::Group,
    growth::Usage,
    lifetimes::{DeviceLife, Idle},
    live_set::{Alive, LARGEST, LiveSet},
    stages::Stages,
    steps::StepKind,
};

records! {
    /// The peak had every block been freed at its last read.
    pub struct Needed {
        pub bytes: u64,
        /// Inferred if reads were watched in other steps than the peak's.
        pub evidence: Evidence,
        /// What was alive at the real peak and never read again, and its largest holders.
        pub dead_bytes: u64,
        pub dead: Vec<Dead>,
    }

    pub struct Dead {
        pub group: Group,
        /// The last step that may have read any of it. `None` is the set-up.
        pub since: Option<u64>,
        /// The same, for the block that has been dead the longest.
        pub earliest: Option<u64>,
        /// It was made before the peak's step.
        pub is_old: bool,
    }
}

/// `None` if no whole step was watched, or if kernels ran whose reads cannot be seen.
pub fn at_peak(stages: &Stages, life: &DeviceLife, peak: &LiveSet) -> Option<Needed> {
    if stages.sites.any_under(Activity::RunsHiddenKernels) {
        return None;
    }
    let reads = &stages.lifetimes.reads;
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
    let mut since: FxHashMap<BlockId, BlockId> =
        seen.filter(|idle| is_dead(stages, idle)).map(|idle| (idle.block.id, idle.since)).collect();
    // A run that died shows no future for its last step's blocks, but their like had one.
    let has_future = window.is_some() && life.failures.count == 0;
    let alike =
        |alive: &&Alive| alive.is_abandoned() || (!has_future && is_like_the_dead(stages, alive));
    for alive in peak.blocks.iter().filter(alike) {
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
    let groups = peak.groups(|alive| since.contains_key(&alive.block.id), 2 * LARGEST, key);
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
struct Key<'a> {
    path: Option<&'a whyoom_trace::Path>,
    is_old: bool,
    /// `None` for all that a step makes for itself, which a graph holds together.
    role: Option<Role>,
}

fn key<'a>(alive: &Alive<'a>) -> Key<'a> {
    Key {
        path: alive.path(),
        is_old: alive.is_old,
        role: Some(alive.role).filter(|role| !role.is_per_step()),
    }
}

/// A model's state waits through validation, and is dead only once training has gone on without it.
/// A replay buffer's items wait for longer than any window, so the buffer is judged as a whole.
pub(crate) fn is_dead(stages: &Stages, idle: &Idle) -> bool {
    let role = stages.first_role(&idle.block);
    if role == Role::Workspaces || role == Role::Unknown {
        return false;
    }
    if role.is_state() {
        let between = &stages.steps.up_to(idle.until)
            [stages.steps.up_to(idle.since).len().min(stages.steps.up_to(idle.until).len())..];
        return !idle.is_open
            && between
                .iter()
                .rev()
                .skip(1)
                .take(1 << 10)
                .any(|step| step.kind == Some(StepKind::Training));
    }
    let is_in_use = |found: &crate::growth::Found| {
        matches!(found.growth.usage, Usage::Repeated | Usage::InEvaluation)
            && found.sites.contains(&idle.block.site)
    };
    let waits = idle.is_open
        && role == Role::SetUp
        && stages.lifetimes.reads.sites[idle.block.site.index()].read > 0;
    let grows = stages.roles.sites[idle.block.site.index()].grows;
    !(waits || (grows && stages.growths.iter().any(is_in_use)))
}

/// Where the peak itself was not watched: no watched block of its site was read after its own step.
fn is_like_the_dead(stages: &Stages, alive: &Alive) -> bool {
    let reads = stages.lifetimes.reads.sites[alive.block.site.index()];
    let may_be_dead = alive.role.is_per_step()
        || matches!(alive.role, Role::Leaked | Role::SetUp | Role::Gradients);
    alive.is_old && may_be_dead && reads.unread > 0 && reads.read == 0
}
