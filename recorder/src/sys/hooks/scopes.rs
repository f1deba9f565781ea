//! Reports operators, backward nodes, the optimizer's steps and the DataLoader's fetches.

use std::{marker::PhantomData, sync::OnceLock};

use super::{
    arguments, operators,
    record_function::{self, Callback, Handle, ScopeKind, name},
};
use crate::sys::{memory::read, observer::Observer};

struct Handles {
    nodes: Handle,
    named: Handle,
    ops: Handle,
    learning: Handle,
}

static HANDLES: OnceLock<Option<Handles>> = OnceLock::new();

fn handles() -> impl Iterator<Item = &'static Handles> {
    HANDLES.get().into_iter().flatten()
}

/// Registers the callbacks with torch, switched off.
pub fn add_callbacks<O: Observer>() {
    use record_function::add;
    HANDLES.get_or_init(|| {
        let (nodes, named) = (add::<Nodes<O>>()?, add::<Named<O>>()?);
        Some(Handles { nodes, named, ops: add::<Operators<O>>()?, learning: add::<Learning>()? })
    });
}

pub fn watch_scopes(on: bool) {
    watch_nodes(on);
    handles().for_each(|all| all.named.switch(on));
}

pub fn watch_nodes(on: bool) {
    handles().for_each(|all| all.nodes.switch(on));
}

/// Operator callbacks slow every operator down.
pub fn watch_ops(on: bool) {
    handles().for_each(|all| all.ops.switch(on));
}

/// Returns whether operators' arguments can be read. `concatenate` must call
/// `torch.cat([tensor, tensor], 0)`, and `tensor` is the addresses of that 7 × 13 float32 CPU
/// tensor's `TensorImpl`, `StorageImpl` and data.
pub fn learn_arguments<E>(
    tensor: [usize; 3],
    concatenate: impl FnOnce() -> Result<(), E>,
) -> Result<bool, E> {
    arguments::expect(Some(tensor));
    handles().for_each(|all| all.learning.switch(true));
    let called = concatenate();
    handles().for_each(|all| all.learning.switch(false));
    arguments::expect(None);
    called.map(|()| arguments::are_readable())
}

struct Learning;

impl Callback for Learning {
    const KIND: ScopeKind = ScopeKind::Operator;
    const NEEDS_RESULTS: bool = true;

    fn starts(scope: usize) {
        // SAFETY: torch passes a live RecordFunction, with its arguments.
        unsafe { arguments::learn(scope) };
    }

    fn ends(scope: usize) {
        // SAFETY: torch passes a live RecordFunction, with its results.
        unsafe { arguments::learn_results(scope) };
    }
}

struct Nodes<O>(PhantomData<O>);

impl<O: Observer> Callback for Nodes<O> {
    const KIND: ScopeKind = ScopeKind::BackwardNode;

    fn starts(scope: usize) {
        // The sequence number is the word before the inputs.
        // SAFETY: torch passes a live RecordFunction, which is larger than any of these offsets.
        unsafe { O::node_starts(name(scope), &arguments::INPUTS.map(|at| read(scope, at - 8))) };
    }
}

struct Named<O>(PhantomData<O>);

impl<O: Observer> Callback for Named<O> {
    const KIND: ScopeKind = ScopeKind::Named;

    fn starts(scope: usize) {
        // SAFETY: torch passes a live RecordFunction.
        O::scope_starts(scope, unsafe { name(scope) });
    }

    fn ends(scope: usize) {
        O::scope_ends(scope);
    }
}

struct Operators<O>(PhantomData<O>);

impl<O: Observer> Callback for Operators<O> {
    const KIND: ScopeKind = ScopeKind::Operator;

    #[inline]
    fn starts(scope: usize) {
        // SAFETY: torch passes a live RecordFunction, and both are used before this returns.
        let (name, tensors) = unsafe {
            operators::starts(scope);
            (name(scope), arguments::given(scope))
        };
        O::op_starts(scope, name, tensors.map(|tensor| tensor.argument()));
    }

    #[inline]
    fn ends(scope: usize) {
        O::op_ends(scope);
        operators::ends(scope);
    }
}
