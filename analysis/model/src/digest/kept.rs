//! What each variable keeps, in a trace of one moment.

use whyoom_trace::{Holder, Link, Path, open_enum, records};

use super::worst::Worst;
use crate::{breakdown::Role, group::Group, live_set::Alive};

const MOST_VARIABLES: usize = 24;
const MOST_OTHERS: usize = 8;

open_enum! {
    /// What kind of thing a variable keeps alive.
    pub enum KeptAs {
        Tensors,
        Graphs,
        Model,
        Gradients,
        OptimizerState,
        /// A notebook's stored result, such as `Out[3]`.
        Output,
        Traceback,
        Garbage,
    }
}

records! {
    /// What one variable keeps, in a trace of one moment.
    pub struct Kept {
        pub variable: Path,
        pub what: KeptAs,
        pub group: Group,
        pub tensors: u64,
        /// The variable is a list or the like, which can be emptied. A tuple cannot.
        pub is_container: bool,
        /// Other variables that keep some of the same.
        pub others: Vec<Path>,
    }
}

pub(super) fn by_variable(Worst { live, .. }: &Worst) -> Vec<Kept> {
    let key = |alive: &Alive| {
        alive.holder.map(|(holding, _)| (variable(holding.holder), kept_as(alive, holding.holder)))
    };
    let kept = live
        .groups(|alive| alive.holder.is_some(), MOST_VARIABLES, key)
        .into_iter()
        .filter_map(|(found, group)| {
            let holders = live
                .blocks
                .iter()
                .filter(|alive| key(alive) == found)
                .filter_map(|alive| alive.holder);
            let holder =
                holders.map(|(holding, _)| holding.holder).max_by_key(|holder| holder.tensors)?;
            let (variable, what) = found?;
            let next = holder.path.parts.get(variable.parts.len());
            Some(Kept {
                is_container: next.is_some_and(|part| part.link == Link::Items)
                    && holder.max_length != Some(0),
                variable,
                what,
                group,
                tensors: holder.tensors,
                others: holder.others.iter().take(MOST_OTHERS).cloned().collect(),
            })
        });
    kept.collect()
}

/// The part of the holder's path that `del` can be given: `run.history` for `run.history[*].loss`.
fn variable(holder: &Holder) -> Path {
    let parts = &holder.path.parts;
    // A local variable's path starts with two parts: its function, and its name.
    let start = if parts.get(1).is_some_and(|second| second.link == Link::Local) { 2 } else { 1 };
    let is_plain = |part: &&whyoom_trace::Part| matches!(part.link, Link::Attribute | Link::Key);
    // For a parameter or other state, name the model or optimizer, and not the attribute in it.
    let is_model_state =
        holder.kind != whyoom_trace::TensorKind::Other && !holder.path.has(Link::Raised);
    let plain = parts.iter().skip(start).take_while(is_plain).count();
    let ends_in_state = is_model_state && start + plain == parts.len() && plain > 0;
    let length = if parts.first().is_some_and(|first| first.link == Link::Output) {
        1
    } else {
        start + plain - usize::from(ends_in_state)
    };
    Path { parts: parts.iter().take(length).cloned().collect() }
}

fn kept_as(alive: &Alive, holder: &Holder) -> KeptAs {
    match alive.role {
        _ if holder.unreachable => KeptAs::Garbage,
        _ if holder.path.has(Link::Raised) => KeptAs::Traceback,
        _ if holder.path.has(Link::Output) => KeptAs::Output,
        Role::Parameters => KeptAs::Model,
        Role::Gradients => KeptAs::Gradients,
        Role::OptimizerState => KeptAs::OptimizerState,
        _ if holder.nodes > 0 => KeptAs::Graphs,
        _ => KeptAs::Tensors,
    }
}
