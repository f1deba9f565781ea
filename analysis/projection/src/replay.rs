//! Replays a workload at some batch size, through the allocator's model.

use std::collections::BTreeSet;

use whyoom_model::digest::{Breakdown, Role};
use whyoom_trace::{Phase, limits};

use crate::{
    allocator::{Allocator, Settings},
    scaling::{Bound, MOST_REDUCTION_SCRATCH},
    workload::{Action, Block, Workload},
};

#[derive(Clone, Default)]
pub struct Peak {
    pub allocated: u64,
    pub reserved: u64,
    pub breakdown: Breakdown,
    pub phase: Phase,
    /// Allocated bytes after each action.
    pub curve: Vec<u64>,
}

/// Each block's bytes at that batch size.
pub fn sizes(workload: &Workload, batch: u64, bound: Bound) -> Vec<u64> {
    let size = |block: &Block| {
        let step = workload.step(&block.origin);
        let recorded = if step.keeps_batch { workload.batch } else { step.batch };
        let factor = block.scaling.factor(batch as f64 / recorded as f64, bound);
        let may_appear = !block.scaling.is_scratch || factor > 1.0 || workload.has_longer_inputs;
        let unseen = if bound == Bound::High && may_appear { block.unseen } else { 0.0 };
        let most = if block.scaling.is_scratch {
            block.bytes.max(MOST_REDUCTION_SCRATCH)
        } else {
            f64::MAX
        };
        let bytes = most.min((block.bytes + unseen) * factor);
        (bytes.round() as u64).min(limits::SIZE)
    };
    workload.blocks.iter().map(size).collect()
}

/// `None` if it runs out of `room`. With no `settings`, the sizes are simply added up.
pub fn replay(
    workload: &Workload,
    sizes: &[u64],
    settings: Option<&Settings>,
    room: u64,
) -> Option<Peak> {
    let mut allocator = settings.map(|settings| Allocator::new(settings, room));
    // Each block's handle, and its size as the allocator counts it.
    let mut taken = vec![(0, 0); sizes.len()];
    let (mut peak, mut breakdown, mut total) = (Peak::default(), Breakdown::default(), 0u64);
    let mut awaiting = BTreeSet::<usize>::new();
    let role = |block: &Block| if workload.is_leaked(block) { Role::Leaked } else { block.role };
    peak.curve.reserve(workload.actions.len());
    for &action in &workload.actions {
        match action {
            Action::Allocate(id) if sizes[id as usize] > 0 => {
                let block = &workload.blocks[id as usize];
                let (mut size, mut handle) = (sizes[id as usize], 0);
                if let Some(allocator) = &mut allocator {
                    handle = allocator.allocate(size, block.stream).or_else(|| {
                        // Before it gives up, PyTorch waits for every stream.
                        std::mem::take(&mut awaiting)
                            .iter()
                            .for_each(|&id| allocator.free(taken[id].0));
                        allocator.allocate(size, block.stream)
                    })?;
                    size = allocator.size(handle);
                }
                taken[id as usize] = (handle, size);
                total = total.checked_add(size).filter(|&total| total <= room)?;
                breakdown[role(block)] += size;
                peak.reserved =
                    peak.reserved.max(allocator.as_ref().map_or(total, |it| it.reserved));
                if total > peak.allocated {
                    (peak.allocated, peak.breakdown, peak.phase) =
                        (total, breakdown, block.origin.phase);
                }
            }
            Action::Free(id) if sizes[id as usize] > 0 => {
                let (block, (handle, size)) = (&workload.blocks[id as usize], taken[id as usize]);
                if block.reusable > 0 {
                    awaiting.insert(id as usize);
                } else {
                    allocator.iter_mut().for_each(|allocator| allocator.free(handle));
                }
                total -= size;
                breakdown[role(block)] -= size;
            }
            Action::StreamIsDone(id) if awaiting.remove(&(id as usize)) => {
                allocator.iter_mut().for_each(|allocator| allocator.free(taken[id as usize].0));
            }
            Action::EmptyCache => allocator.iter_mut().for_each(Allocator::empty_cache),
            _ => {}
        }
        peak.curve.push(total);
    }
    Some(peak)
}
