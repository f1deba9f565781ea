//! Starting and stopping, as the Python package calls them.

use std::path::PathBuf;

use pyo3::{exceptions::PyRuntimeError, prelude::*, types::PyType};
use whyoom_trace::{Capability, Ending, Environment, Fact, Occasion, Origin, Writer};

use super::{
    facts,
    interception::Interceptor,
    listener::Listener,
    probes, rehearsing,
    state::{begin, end, with_state},
    step_limit::StepLimit,
    stream::{self, Stream},
    thread::THREAD,
};
use crate::sys::{
    attach, frames, heap, hooks, interpreter,
    platform::{Platform, ThisPlatform},
};

fn runtime_error(error: impl ToString) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<probes::BackwardHook>()?;
    module.add_class::<Interceptor>()?;
    [
        wrap_pyfunction!(prepare_frames, module),
        wrap_pyfunction!(fast_locals, module),
        wrap_pyfunction!(install_hooks, module),
        wrap_pyfunction!(watch_allocator, module),
        wrap_pyfunction!(follow, module),
        wrap_pyfunction!(peak_resident, module),
        wrap_pyfunction!(learn_arguments, module),
        wrap_pyfunction!(self_test, module),
        wrap_pyfunction!(start, module),
        wrap_pyfunction!(stop, module),
        wrap_pyfunction!(is_library, module),
        wrap_pyfunction!(garbage, module),
        wrap_pyfunction!(unowned_lists, module),
        wrap_pyfunction!(held_from_outside, module),
        wrap_pyfunction!(instances, module),
        wrap_pyfunction!(referents, module),
        wrap_pyfunction!(millis, module),
        wrap_pyfunction!(search_now, module),
        wrap_pyfunction!(attach::pause_main_thread, module),
        wrap_pyfunction!(attach::resume_main_thread, module),
        wrap_pyfunction!(probes::backward_is_running, module),
        wrap_pyfunction!(probes::on_collection, module),
        wrap_pyfunction!(probes::on_out_of_memory, module),
    ]
    .into_iter()
    .try_for_each(|function| module.add_function(function?))?;
    rehearsing::register(module)?;
    facts::register(module)
}

#[pyfunction]
fn prepare_frames(module_call: &Bound<'_, PyAny>, lookup: &Bound<'_, PyAny>) -> PyResult<()> {
    let lookup = |name: &str| lookup.call1((name,)).ok()?.extract().ok();
    interpreter::prepare(lookup);
    frames::prepare(module_call, lookup).map_err(runtime_error)
}

#[pyfunction]
fn fast_locals<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Vec<Option<Bound<'py, PyAny>>>> {
    frames::fast_locals(frame)
}

#[pyfunction]
fn install_hooks(libraries: PathBuf, operators: Vec<String>, interpreter: usize) -> PyResult<()> {
    hooks::install::<Listener>(&libraries, &operators, interpreter).map_err(runtime_error)
}

#[pyfunction]
fn learn_arguments(tensor: [usize; 3], concatenate: &Bound<'_, PyAny>) -> PyResult<bool> {
    hooks::learn_arguments(tensor, || concatenate.call0().map(drop))
}

/// `allocator` is the name of a [`hooks::Allocator`].
#[pyfunction]
fn watch_allocator(libraries: PathBuf, allocator: &str) -> PyResult<()> {
    hooks::watch::<Listener>(&libraries, facts::variant(allocator)?).map_err(runtime_error)
}

/// Follows the devices of these `c10::DeviceType`s by operators' results.
#[pyfunction]
fn follow(device_types: Vec<u8>, is_plugged_in: bool) -> PyResult<()> {
    with_state(|state| state.routes.is_plugged_in = is_plugged_in);
    facts::set_other_accelerator(&device_types);
    hooks::follow(&device_types).map_err(runtime_error)
}

/// 0 if it is not known.
#[pyfunction]
fn peak_resident() -> u64 {
    ThisPlatform::peak_resident().unwrap_or(0)
}

#[pyfunction]
fn is_library(file: &Bound<'_, pyo3::types::PyString>) -> bool {
    whyoom_semantics::is_library(&file.to_string_lossy())
}

#[pyfunction]
fn garbage<'py>(
    wanted: &Bound<'py, PyType>,
    generation: usize,
    bounds: [usize; 2],
) -> Vec<Bound<'py, PyAny>> {
    heap::garbage(wanted, generation, bounds)
}

#[pyfunction]
fn unowned_lists(py: Python<'_>, most: usize) -> Vec<Bound<'_, PyAny>> {
    heap::unowned_lists(py, most)
}

#[pyfunction]
fn held_from_outside<'py>(wanted: &Bound<'py, PyType>, most: usize) -> Vec<Bound<'py, PyAny>> {
    heap::held_from_outside(wanted, most)
}

#[pyfunction]
fn instances<'py>(class: &Bound<'py, PyType>) -> Vec<Bound<'py, PyAny>> {
    heap::instances(class)
}

#[pyfunction]
fn referents<'py>(object: &Bound<'py, PyAny>) -> Vec<Bound<'py, PyAny>> {
    heap::referents(object)
}

/// Milliseconds since 1970. Python's own clocks are not used, since the program may have mocked
/// them.
#[pyfunction]
fn millis() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

#[pyfunction]
fn search_now(py: Python<'_>) {
    probes::search(py, Occasion::Now, None);
}

/// What the hooks saw of an allocation: its shape, its innermost function and line, and whether
/// it was freed.
type Seen = (String, String, u32, bool);

/// Records one call in memory, so that Python can check the hooks against what it knows.
#[pyfunction]
fn self_test(action: &Bound<'_, PyAny>) -> PyResult<Vec<Seen>> {
    begin(&Environment::of(Origin::Hooks), StepLimit::default());
    let called = action.call0();
    let journal = end().ok_or_else(|| runtime_error("the self-test failed"))?.journal;
    called?;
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
    py: Python<'_>,
    path: PathBuf,
    environment: &str,
    sees_reads: bool,
    steps: Option<u64>,
    ends_when_settled: bool,
    probe: Py<PyAny>,
) -> PyResult<()> {
    let mut environment: Environment = serde_json::from_str(environment).map_err(runtime_error)?;
    environment.whyoom = env!("CARGO_PKG_VERSION").into();
    environment.capabilities = Environment::of(environment.origin).capabilities;
    environment.capabilities.extend(sees_reads.then_some(Capability::Reads));
    interpreter::AT_SAFE_POINT.get_or_init(|| probes::at_safe_point);
    THREAD.with(|thread| thread.nodes_seen.set(Some(hooks::nodes_made())));
    begin(&environment, StepLimit::new(steps, ends_when_settled));
    with_state(|state| {
        hooks::watch_scopes(state.has_hooks);
        state.reads.steer(&mut state.journal);
        state.journal.fact(Fact::Environment(environment));
    });
    let started = py.detach(|| probes::start(probe).and_then(|()| Stream::start(path)));
    let started = started.inspect_err(|_| switch_off(py))?;
    *stream::current() = Some((std::process::id(), started));
    Ok(())
}

/// `ending` is a [`whyoom_trace::End`] as JSON.
#[pyfunction]
fn stop(py: Python<'_>, ending: &str) -> PyResult<()> {
    let ending = serde_json::from_str(ending).map_err(runtime_error)?;
    // An unfinished search would take the place of the last one, and abort Python as it shuts down.
    probes::wait_for_search(py);
    with_state(|state| state.reads.stop(&mut state.journal));
    probes::search(py, Occasion::End, None);
    let stream = stream::current().take();
    py.detach(|| stream.map(|(_, stream)| stream.finish(ending)));
    switch_off(py);
    Ok(())
}

fn switch_off(py: Python<'_>) {
    probes::stop(py);
    end();
    hooks::watch_scopes(false);
    hooks::watch_ops(false);
    let _ = hooks::follow(&[]);
}
