//! An autograd graph is kept alive across steps.

use super::{Case, Finding, Kind, edits, growth, locations};
use crate::{digest::Growth, words::count};

/// With less than a scalar's block or two a step, the graphs hold nothing on the device.
const SCALARS_PER_STEP: u64 = 2048;

pub fn find(case: &Case, _: &[Finding]) -> Vec<Finding> {
    growth::leaks(case, Kind::GraphRetained).map(|growth| describe(case, growth)).collect()
}

fn describe(case: &Case, growth: &Growth) -> Finding {
    let found = growth::finding(
        case,
        growth,
        Kind::GraphRetained,
        "Autograd graphs are kept alive across steps",
    );
    let (holder, rate) = (growth::holder_name(growth), growth::rate(growth));
    let cycle =
        case.digest.autograd.calls.iter().find(|call| call.create_graph && call.accumulates);
    if let Some(call) =
        cycle.filter(|_| growth.holder.as_ref().is_none_or(|holder| holder.path.ends_with(".grad")))
    {
        return Finding {
            summary: format!(
                "`backward(create_graph=True)` stores a graph in `.grad`, and that graph points back at its own tensor. \
                 No variable holds this cycle, and `gc.collect()` cannot free it: {rate}."
            ),
            fix: "Use `torch.autograd.grad(output, inputs, create_graph=True)`, which returns the gradient and stores nothing.".into(),
            locations: locations(call.place.innermost().into_iter().chain(&found.locations)),
            ..found
        };
    }
    let summary = if growth.bytes_per_step <= SCALARS_PER_STEP {
        format!(
            "{holder} keeps each step's autograd graph alive: {} so far. They hold next to no tensors, \
             so it is the host's memory that grows, until a step skips backward and its graph keeps everything.",
            count(growth.nodes, "node")
        )
    } else {
        format!(
            "{holder} keeps each step's autograd graph alive, with the tensors that it saved for backward: {rate}."
        )
    };
    let edit = edits::call_on_added(found.locations.first(), "detach");
    let fix = match growth.holder {
        Some(_) if edit.is_some() => {
            "Store the value without its graph: `.detach()` for a tensor, or `.item()` for a number."
        }
        Some(_) => {
            "Call `.detach()` on each tensor before it is stored or carried into the next step."
        }
        None => {
            "Call `.detach()` on the results of these lines before keeping them. A hook or an extension may be the holder."
        }
    };
    Finding { summary, fix: fix.into(), edit, ..found }
}
