//! The points at which the recorder runs its Python half.
//!
//! These are native functions, so they add no frame to a traceback, and they turn torch.compile's
//! frame hook off first, so that it never sees the recorder's code.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use pyo3::{
    exceptions::PyKeyboardInterrupt,
    intern,
    prelude::*,
    types::{PyDict, PyTuple},
};
use whyoom_trace::{BackwardOptions, Occasion};

use super::{
    events::{self, Backward},
    nodes::TALLY,
    state::{fail, is_recording, with_state},
    stream,
};

pub struct Prober {
    /// `whyoom._probe.Probe`.
    pub probe: Py<PyAny>,
    pub set_eval_frame: Py<PyAny>,
}

static PROBER: Mutex<Option<Arc<Prober>>> = Mutex::new(None);

// Backward frees saved tensors and sets gradients without the GIL, so a search must not read those
// while one runs. Both of these change only under the GIL.
static SEARCHING: AtomicBool = AtomicBool::new(false);
static BACKWARDS_RUNNING: AtomicUsize = AtomicUsize::new(0);

/// During a search, a "no" holds until its end.
#[pyfunction]
pub fn backward_is_running() -> bool {
    BACKWARDS_RUNNING.load(Relaxed) > 0
}

fn wait_for_search(py: Python<'_>) {
    /// Longer than any search, in case a signal handler inside one waits for this thread.
    const PATIENCE: Duration = Duration::from_secs(20);
    let start = Instant::now();
    while SEARCHING.load(Relaxed) && is_recording() && start.elapsed() < PATIENCE {
        py.detach(|| std::thread::sleep(Duration::from_millis(1)));
    }
}

pub fn set(prober: Option<Prober>) {
    let old = std::mem::replace(
        &mut *PROBER.lock().unwrap_or_else(PoisonError::into_inner),
        prober.map(Arc::new),
    );
    drop(old);
}

/// Searches for holders. `detail` is a backward call's roots, or a collection's generation.
pub fn search(
    py: Python<'_>,
    occasion: Occasion,
    detail: Option<Bound<'_, PyAny>>,
) -> PyResult<()> {
    probe(py, &format!("{occasion:?}"), detail)
}

/// An error comes back only if it is the program's own, such as Ctrl-C's.
fn probe(py: Python<'_>, task: &str, detail: Option<Bound<'_, PyAny>>) -> PyResult<()> {
    let prober = PROBER.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let Some(prober) = prober.filter(|_| is_recording() && !SEARCHING.swap(true, Relaxed)) else {
        return Ok(());
    };
    let outcome = prober.set_eval_frame.call1(py, (py.None(),)).and_then(|hook| {
        let bug = prober.probe.call1(py, (task, detail));
        prober.set_eval_frame.call1(py, (hook,))?;
        bug?.extract::<Option<String>>(py)
    });
    SEARCHING.store(false, Relaxed);
    if let Some(bug) = outcome? {
        fail(&format!("it hit a bug of its own ({bug})"));
    }
    Ok(())
}

pub fn at_safe_point(py: Python<'_>) -> PyResult<()> {
    let due = with_state(|state| (state.schedule.take_inputs_are_due(), state.schedule.take_due()));
    let (inputs, occasion) = due.unwrap_or_default();
    if inputs {
        probe(py, "Inputs", None)?;
    }
    occasion.map_or(Ok(()), |occasion| search(py, occasion, None))
}

/// Stands in for the autograd engine's `run_backward`.
#[pyclass(frozen)]
pub struct BackwardHook(Py<PyAny>);

#[pymethods]
impl BackwardHook {
    #[new]
    fn new(run_backward: Py<PyAny>) -> Self {
        BackwardHook(run_backward)
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__(
        &self,
        arguments: &Bound<'_, PyTuple>,
        keywords: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        let py = arguments.py();
        // The fallback's events arrive later, in batches, so a note would be out of order there.
        let has_hooks = with_state(|state| state.has_hooks) == Some(true);
        let _backward = if has_hooks { note_backward(arguments, keywords)? } else { None };
        wait_for_search(py);
        BACKWARDS_RUNNING.fetch_add(1, Relaxed);
        let result = self.0.call(py, arguments, keywords);
        BACKWARDS_RUNNING.fetch_sub(1, Relaxed);
        result
    }
}

fn note_backward(
    arguments: &Bound<'_, PyTuple>,
    keywords: Option<&Bound<'_, PyDict>>,
) -> PyResult<Option<Backward>> {
    let py = arguments.py();
    let is_set = |value: Option<Bound<'_, PyAny>>| {
        value.is_some_and(|value| value.is_truthy().unwrap_or(false))
    };
    let options = BackwardOptions {
        retain_graph: is_set(arguments.get_item(2).ok()),
        create_graph: is_set(arguments.get_item(3).ok()),
        accumulates: is_set(
            keywords.and_then(|all| all.get_item(intern!(py, "accumulate_grad")).ok()?),
        ),
    };
    let roots = arguments.get_item(0).ok();
    let root = roots.as_ref().filter(|_| TALLY.needs_root()).and_then(sequence_number);
    let backward = Backward::start(options, root);
    if backward.as_ref().is_some_and(|backward| backward.sampled) {
        search(py, Occasion::Backward, roots)?;
    } else if with_state(|state| state.schedule.is_due()) == Some(true) {
        // Pending calls run only on the main thread, which may be waiting for this one.
        at_safe_point(py)?;
    }
    Ok(backward)
}

fn sequence_number(roots: &Bound<'_, PyAny>) -> Option<i64> {
    let node = roots.get_item(0).ok()?.getattr("grad_fn").ok()?;
    node.call_method0("_sequence_nr").ok()?.extract().ok()
}

/// For `gc.callbacks`.
#[pyfunction]
pub fn on_collection(py: Python<'_>, phase: &str, details: &Bound<'_, PyAny>) -> PyResult<()> {
    if phase != "start" {
        events::collection_ends();
        return Ok(());
    }
    let generation = details.get_item(intern!(py, "generation"))?;
    if events::collection_starts(generation.extract()?) {
        // Python drops what a collector's callback raises, so Ctrl-C is sent again.
        return search(py, Occasion::Collection, Some(generation)).or_else(|error| {
            match error.is_instance_of::<PyKeyboardInterrupt>(py) {
                true => py.import("_thread")?.call_method0("interrupt_main").map(drop),
                false => Err(error),
            }
        });
    }
    Ok(())
}

/// For `torch._C._cuda_attach_out_of_memory_observer`. The program's frames are still intact.
#[pyfunction]
#[pyo3(signature = (device, *_sizes))]
pub fn on_out_of_memory(py: Python<'_>, device: u8, _sizes: &Bound<'_, PyTuple>) -> PyResult<()> {
    search(py, Occasion::OutOfMemory, None)?;
    py.detach(|| stream::sample_failing_device(device));
    Ok(())
}
