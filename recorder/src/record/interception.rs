//! Lets a rehearsal run Python code before and after an operator, with no Python frame around it.
//!
//! A wrapper in Python would show in every recorded stack and traceback, and keep the arguments
//! alive.

use pyo3::{
    intern,
    prelude::*,
    types::{PyDict, PyTuple},
};

use super::thread::THREAD;

/// A kernel for `torch.library`.
#[pyclass(frozen)]
pub struct Interceptor {
    /// Given the kernel's arguments, it returns a [`Interception`].
    choose: Py<PyAny>,
    /// Each makes a context manager for the rehearsal's own Python to run in.
    guards: Vec<Py<PyAny>>,
    /// Dynamo's `set_eval_frame`.
    set_compiler: Py<PyAny>,
}

#[derive(FromPyObject)]
struct Interception<'py>(
    /// What to call in the kernel's place, and in which context manager.
    Bound<'py, PyAny>,
    Option<Bound<'py, PyAny>>,
    /// What to call with the result.
    Option<Bound<'py, PyAny>>,
);

type Returned<'py> = PyResult<Bound<'py, PyAny>>;

/// Runs `work` inside the context managers that `guards` make, as nested `with` statements would.
fn within<'py>(
    py: Python<'py>,
    guards: &[Py<PyAny>],
    work: &dyn Fn() -> Returned<'py>,
) -> Returned<'py> {
    let [first, rest @ ..] = guards else { return work() };
    let manager = first.bind(py).call0()?;
    manager.call_method0(intern!(py, "__enter__"))?;
    let returned = within(py, rest, work);
    manager.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
    returned
}

impl Interceptor {
    /// Runs the rehearsal's own Python, hidden from the recorder and from torch.compile.
    fn unobserved<'py>(&self, py: Python<'py>, work: &dyn Fn() -> Returned<'py>) -> Returned<'py> {
        let was = THREAD.with(|thread| thread.is_rehearsals.replace(true));
        let returned = self.set_compiler.call1(py, (py.None(),)).and_then(|compiler| {
            let returned = within(py, &self.guards, work);
            self.set_compiler.call1(py, (compiler,))?;
            returned
        });
        THREAD.with(|thread| thread.is_rehearsals.set(was));
        returned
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
    ) -> Returned<'py> {
        let py = arguments.py();
        let interception =
            self.unobserved(py, &|| self.choose.bind(py).call(arguments, keywords))?;
        let Interception(call, guard, then) = interception.extract()?;
        let result = within(py, guard.map(Bound::unbind).as_slice(), &|| call.call0())?;
        then.map(|then| self.unobserved(py, &|| then.call1((&result,)))).transpose()?;
        Ok(result)
    }
}
