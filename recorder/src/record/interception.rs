//! Lets a rehearsal's Python run before and after an operator, and not around it.
//!
//! A Python function in between would show in every stack and traceback, and keep the arguments.

use pyo3::{
    intern,
    prelude::*,
    types::{PyDict, PyTuple},
};

use super::thread::THREAD;

/// A kernel for `torch.library`.
#[pyclass(frozen)]
pub struct Interceptor {
    /// Given the kernel's arguments, it returns a [`Plan`].
    choose: Py<PyAny>,
    /// Each makes a context manager for the rehearsal's own Python to run in.
    guards: Vec<Py<PyAny>>,
    /// Dynamo's `set_eval_frame`.
    set_compiler: Py<PyAny>,
}

#[derive(FromPyObject)]
struct Plan<'py>(
    /// What to call in the kernel's place, and in which context manager.
    Bound<'py, PyAny>,
    Option<Bound<'py, PyAny>>,
    /// What to call with the result.
    Option<Bound<'py, PyAny>>,
);

type Outcome<'py> = PyResult<Bound<'py, PyAny>>;

fn within<'py>(
    py: Python<'py>,
    guards: &[Py<PyAny>],
    work: &dyn Fn() -> Outcome<'py>,
) -> Outcome<'py> {
    let [first, rest @ ..] = guards else { return work() };
    let manager = first.bind(py).call0()?;
    manager.call_method0(intern!(py, "__enter__"))?;
    let outcome = within(py, rest, work);
    manager.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
    outcome
}

impl Interceptor {
    /// The recorder does not see what `work` does on the host, and nor does torch.compile.
    fn aside<'py>(&self, py: Python<'py>, work: &dyn Fn() -> Outcome<'py>) -> Outcome<'py> {
        let was = THREAD.with(|thread| thread.is_rehearsals.replace(true));
        let outcome = self.set_compiler.call1(py, (py.None(),)).and_then(|compiler| {
            let outcome = within(py, &self.guards, work);
            self.set_compiler.call1(py, (compiler,))?;
            outcome
        });
        THREAD.with(|thread| thread.is_rehearsals.set(was));
        outcome
    }
}

#[pymethods]
impl Interceptor {
    #[new]
    fn new(choose: Py<PyAny>, guards: Vec<Py<PyAny>>, set_compiler: Py<PyAny>) -> Self {
        Interceptor { choose, guards, set_compiler }
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> Outcome<'py> {
        let py = arguments.py();
        let plan = self.aside(py, &|| self.choose.bind(py).call(arguments, keywords))?;
        let Plan(call, guard, then) = plan.extract()?;
        let result = within(py, guard.map(Bound::unbind).as_slice(), &|| call.call0())?;
        then.map(|then| self.aside(py, &|| then.call1((&result,)))).transpose()?;
        Ok(result)
    }
}
