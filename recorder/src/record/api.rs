//! Starting and stopping, as the Python package calls them.

use std::{
    fs::OpenOptions,
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use pyo3::{exceptions::PyRuntimeError, prelude::*};
use whyoom_trace::{Ending, Environment, Fact, Occasion, Origin, Writer};

use super::{
    begin, end, facts,
    probes::{self, Prober},
    scopes::THREAD,
    stream::Stream,
    with_state,
};
use crate::sys::{frames, hooks};

/// With the id of the process that started it: its threads do not exist in a forked child.
static STREAM: Mutex<Option<(u32, Stream)>> = Mutex::new(None);

fn stream() -> MutexGuard<'static, Option<(u32, Stream)>> {
    let mut stream = STREAM.lock().unwrap_or_else(PoisonError::into_inner);
    std::mem::forget(stream.take_if(|(process, _)| *process != std::process::id()));
    stream
}

fn runtime_error(error: impl ToString) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<probes::BackwardHook>()?;
    [
        wrap_pyfunction!(prepare_frames, module),
        wrap_pyfunction!(fast_locals, module),
        wrap_pyfunction!(install_hooks, module),
        wrap_pyfunction!(attach_to_cuda_allocator, module),
        wrap_pyfunction!(rehearse, module),
        wrap_pyfunction!(start, module),
        wrap_pyfunction!(stop, module),
        wrap_pyfunction!(is_library, module),
        wrap_pyfunction!(probes::backward_is_running, module),
        wrap_pyfunction!(probes::on_collection, module),
        wrap_pyfunction!(probes::on_out_of_memory, module),
    ]
    .into_iter()
    .try_for_each(|function| module.add_function(function?))?;
    facts::register(module)
}

#[pyfunction]
fn prepare_frames(module_call: &Bound<'_, PyAny>, lookup: &Bound<'_, PyAny>) -> PyResult<()> {
    frames::prepare(module_call, |name| lookup.call1((name,)).ok()?.extract().ok())
        .map_err(runtime_error)
}

#[pyfunction]
fn fast_locals<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Vec<Option<Bound<'py, PyAny>>>> {
    frames::fast_locals(frame)
}

#[pyfunction]
fn install_hooks(libraries: PathBuf, cuda: bool) -> PyResult<()> {
    hooks::install(&libraries, cuda).map_err(runtime_error)
}

#[pyfunction]
fn attach_to_cuda_allocator() -> PyResult<()> {
    hooks::attach_to_cuda_allocator().map_err(runtime_error)
}

#[pyfunction]
fn is_library(file: &Bound<'_, pyo3::types::PyString>) -> bool {
    whyoom_trace::is_library(&file.to_string_lossy())
}

/// What the hooks saw of an allocation: its shape, its innermost function and line, and whether
/// it was freed.
type Rehearsed = (String, String, u32, bool);

/// Records one call in memory, so that Python can check the hooks against what it knows.
#[pyfunction]
fn rehearse(action: &Bound<'_, PyAny>) -> PyResult<Vec<Rehearsed>> {
    begin(Origin::Hooks);
    let outcome = action.call0();
    let journal = end().ok_or_else(|| runtime_error("the rehearsal failed"))?.journal;
    outcome?;
    let alive: Vec<_> = journal.blocks().map(|block| block.id).collect();
    let trace = journal.finish(Writer::deflate(0), Ending::Finished).map_err(runtime_error)?;
    let (tables, mut seen) = (&trace.tables, Vec::new());
    let collect = |_, event| {
        if let whyoom_trace::Event::Alloc { block, .. } = event {
            let frame = tables.frame(tables.site(block.site).stack);
            let (shape, function) =
                (tables.shape(block.shape).to_string(), tables.text(frame.function));
            seen.push((shape, function.to_owned(), frame.line, !alive.contains(&block.id)));
        }
        Ok(())
    };
    trace.span(0).and_then(|span| span.events(u64::MAX, collect)).map_err(runtime_error)?;
    Ok(seen)
}

/// `environment` is an [`Environment`] as JSON.
#[pyfunction]
fn start(
    path: PathBuf,
    environment: &str,
    probe: Py<PyAny>,
    set_eval_frame: Py<PyAny>,
) -> PyResult<()> {
    let environment: Environment = serde_json::from_str(environment).map_err(runtime_error)?;
    let file = OpenOptions::new().write(true).create(true).truncate(true).open(path)?;
    let has_hooks = environment.origin == Origin::Hooks;
    probes::set(Some(Prober { probe, set_eval_frame }));
    THREAD.with(|thread| thread.nodes_seen.set(Some(hooks::nodes_made())));
    hooks::watch_scopes(has_hooks);
    hooks::watch_ops(has_hooks);
    begin(environment.origin);
    with_state(|state| {
        state.sites.watching_ops = has_hooks;
        state.journal.fact(Fact::Environment(Environment {
            whyoom: env!("CARGO_PKG_VERSION").into(),
            ..environment
        }));
    });
    let started = Stream::start(file).inspect_err(|_| drop(end()))?;
    *stream() = Some((std::process::id(), started));
    Ok(())
}

/// `ending` is an [`Ending`] as JSON.
#[pyfunction]
fn stop(py: Python<'_>, ending: &str) -> PyResult<()> {
    let ending = serde_json::from_str(ending).map_err(runtime_error)?;
    let last_look = probes::look(py, Occasion::End, None);
    let stream = stream().take();
    py.detach(|| {
        if let Some((_, stream)) = stream {
            stream.finish(ending);
        }
        end();
    });
    hooks::watch_scopes(false);
    hooks::watch_ops(false);
    probes::set(None);
    last_look
}

pub fn sample_failing_device(py: Python<'_>, ordinal: u8) {
    let sampler = stream().as_ref().map(|(_, stream)| stream.sampler.clone());
    if let Some(sampler) = sampler {
        py.detach(|| sampler.lock().unwrap_or_else(PoisonError::into_inner).sample(Some(ordinal)));
    }
}
