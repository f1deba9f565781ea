//! What a rehearsal's Python asks the recorder, and tells it.

use pyo3::prelude::*;
use whyoom_trace::Device;

use super::{state::with_state, thread::THREAD};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    [
        wrap_pyfunction!(progress, module),
        wrap_pyfunction!(set_unwritten_bytes, module),
        wrap_pyfunction!(hide_host_work, module),
    ]
    .into_iter()
    .try_for_each(|function| module.add_function(function?))
}

/// How far the program has come.
#[pyclass(frozen, get_all)]
pub struct Progress {
    /// Calls of an outermost model.
    calls: u64,
    backwards: u64,
    /// How many training steps there are to one step of the optimizer.
    steps_per_update: u64,
    /// The bytes of the tensors that are alive, on the host and on all GPUs.
    allocated: u64,
    has_settled: bool,
}

/// For a DataLoader that is about to give a batch. `None` if nothing is being recorded.
#[pyfunction]
fn progress(batches_vary: bool) -> Option<Progress> {
    with_state(|state| {
        let (limit, journal) = (&mut state.step_limit, &state.journal);
        let (calls, backwards) = state.schedule.calls_and_backwards();
        let gpus = journal.segments().ordinals().into_iter().map(Device::Cuda);
        Progress {
            calls,
            backwards,
            steps_per_update: limit.backwards() / limit.updates().max(1),
            allocated: gpus.chain([Device::Cpu]).map(|device| journal.allocated(device)).sum(),
            has_settled: limit.settling.as_mut().is_some_and(|it| it.may_end_epoch(batches_vary)),
        }
    })
}

/// The bytes of weights on the host that a real run would have written, and this one has not.
#[pyfunction]
fn set_unwritten_bytes(bytes: u64) {
    with_state(|state| state.unwritten.set(bytes));
}

/// While this is on, the thread's work on the host is the rehearsal's own, and is not recorded.
#[pyfunction]
fn hide_host_work(is_on: bool) {
    THREAD.with(|thread| thread.is_rehearsals.set(is_on));
}
