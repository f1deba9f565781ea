//! Replays a plan at its projected sizes.

use std::collections::BTreeSet;

use whyoom_model::digest::{Breakdown, Role};
use whyoom_trace::Phase;

use crate::{
    allocator::{Allocator, Settings},
    plan::Action,
};

/// A planned block at its projected size. One of no bytes is skipped.
pub struct Request {
    pub bytes: u64,
    pub stream: u64,
    pub phase: Phase,
    pub role: Role,
    /// Once freed, it waits for another stream.
    pub awaits: bool,
}

#[derive(Clone, Default)]
pub struct Outcome {
    pub allocated: u64,
    pub reserved: u64,
    /// The largest block.
    pub largest: u64,
    pub breakdown: Breakdown,
    pub phase: Phase,
    /// Allocated bytes after each action.
    pub curve: Vec<u64>,
}

/// Replays `actions` through the allocator, or with no `settings`, simply adds sizes up.
/// `None` if it runs out of `capacity`.
pub fn simulate(
    requests: &[Request],
    actions: &[Action],
    settings: Option<&Settings>,
    capacity: u64,
) -> Option<Outcome> {
    let mut allocator = settings.map(|settings| Allocator::new(settings, capacity));
    let mut taken = vec![(0, 0); requests.len()];
    let (mut outcome, mut breakdown, mut total) = (Outcome::default(), Breakdown::default(), 0u64);
    let mut awaiting = BTreeSet::<u32>::new();
    outcome.curve.reserve(actions.len());
    for &action in actions {
        match action {
            Action::Allocate(index) if requests[index as usize].bytes > 0 => {
                let block = &requests[index as usize];
                let (mut size, mut handle) = (block.bytes, 0);
                if let Some(allocator) = &mut allocator {
                    handle = allocator.allocate(size, block.stream).or_else(|| {
                        // Before it gives up, PyTorch waits for every stream.
                        for index in std::mem::take(&mut awaiting) {
                            allocator.free(taken[index as usize].0);
                        }
                        allocator.allocate(size, block.stream)
                    })?;
                    size = allocator.size(handle);
                }
                taken[index as usize] = (handle, size);
                total = total.checked_add(size).filter(|&total| total <= capacity)?;
                breakdown[block.role] += size;
                outcome.largest = outcome.largest.max(size);
                outcome.reserved = outcome
                    .reserved
                    .max(allocator.as_ref().map_or(total, |allocator| allocator.reserved));
                if total > outcome.allocated {
                    (outcome.allocated, outcome.breakdown, outcome.phase) =
                        (total, breakdown, block.phase);
                }
            }
            Action::Free(index) if requests[index as usize].bytes > 0 => {
                let (handle, size) = taken[index as usize];
                if requests[index as usize].awaits {
                    awaiting.insert(index);
                } else {
                    allocator.iter_mut().for_each(|allocator| allocator.free(handle));
                }
                total -= size;
                breakdown[requests[index as usize].role] -= size;
            }
            Action::StreamIsDone(index) if awaiting.remove(&index) => {
                allocator.iter_mut().for_each(|allocator| allocator.free(taken[index as usize].0));
            }
            Action::EmptyCache => allocator.iter_mut().for_each(Allocator::empty_cache),
            _ => {}
        }
        outcome.curve.push(total);
    }
    Some(outcome)
}
