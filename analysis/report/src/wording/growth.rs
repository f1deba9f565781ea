//! Memory that builds up: graphs, garbage and detached tensors.

use whyoom_model::digest::Growth;
use whyoom_remedies::{
    Facts,
    each::{clear_results, fewer_predictions},
};
use whyoom_rules::{Accumulation, Case};

use whyoom_trace::{Link, Path};

use crate::{
    finding::Finding,
    serving,
    words::{self, code, count, number, size},
};

/// With less than a scalar's block or two a step, graphs hold nothing on the device.
const SCALARS_PER_STEP: u64 = 2048;

pub fn describe(found: Finding, case: Case, growth: &Growth, how: Accumulation) -> Finding {
    let holder = found
        .holder
        .as_deref()
        .map_or("Something that no variable was seen to lead to".into(), code);
    let rate = match growth.steps {
        // A thinned trace of version 1 does not have them.
        0 => format!("{} a step, {} in all", size(growth.bytes_per_step), size(growth.bytes)),
        steps => words::rate(case.digest, growth.bytes, steps),
    };
    let plain = Facts { frameworks: Default::default(), ..Facts::of(case.digest, case.device) };
    let frameworks = growth.sites.first().map(|site| site.place.frameworks).unwrap_or_default();
    let facts = Facts { frameworks, ..plain.clone() };
    let elsewhere = if found.device.is_host() { "" } else { ", or keep it on the CPU" };
    let (summary, fix) = match how {
        _ if growth.is_predictions => (
            format!(
                "The Trainer keeps every evaluation batch's logits on the device until your metrics are computed: {rate}."
            ),
            &*fewer_predictions::REMEDY.text(&facts),
        ),
        Accumulation::GraphsInUse => (
            format!(
                "{holder} keeps each step's autograd graph for a later backward call: {rate}. Cutting those graphs would change the gradients."
            ),
            "Decide how far back gradients must flow. Call `backward()` and the optimizer every few steps, and start a new graph there; or checkpoint each step.",
        ),
        Accumulation::Graphs => (graphs(growth, &holder, &rate), detach(growth)),
        Accumulation::GraphsInGradients => (
            format!(
                "`backward(create_graph=True)` stores a graph in `.grad`, and that graph points back at its own tensor. \
                 No variable holds this cycle, and `gc.collect()` cannot free it: {rate}."
            ),
            "Use `torch.autograd.grad(output, inputs, create_graph=True)`, which returns the gradient and stores nothing.",
        ),
        Accumulation::Garbage => (
            format!(
                "The program has dropped these tensors, but a reference cycle{} keeps them until Python's garbage collector \
                 happens to run: {rate}. The collector counts objects and not bytes, so it comes too late.",
                found.holder.as_ref().map_or(String::new(), |_| format!(", {holder},"))
            ),
            &*breaking_cycle(&found.path),
        ),
        Accumulation::HookCycle => (
            format!(
                "A hook on a graph refers to a tensor of that same graph, in {holder}. Python's garbage collector cannot see this cycle, so it is never freed: {rate}."
            ),
            "Let the hook refer to neither the tensor nor its owner, or only through `weakref.proxy(owner)`, or call `.remove()` on the handle that `register_hook` returns.",
        ),
        Accumulation::Tensors => (
            format!("{holder} keeps tensors from every step: {rate}."),
            &*clear_results::REMEDY.text(&facts),
        ),
        Accumulation::Unattributed => (
            format!(
                "Blocks from the same lines survive step after step: {rate}. This file cannot tell what holds them, or whether it is a graph."
            ),
            "Look for a list or a running sum that keeps these results. `whyoom run` would name it.",
        ),
        Accumulation::PinningViews => (
            format!(
                "{holder} collects small views, and each keeps its whole tensor alive, {:.0} times its own size: {rate}.",
                growth.pinned_ratio
            ),
            "Store a copy of the view, with `.clone()`, once nothing more is written to its tensor.",
        ),
        Accumulation::Concatenation => (
            format!(
                "{holder} is joined into an ever larger tensor, and needs twice its size each time: {rate}."
            ),
            &*fewer_predictions::REMEDY.text(&plain),
        ),
        Accumulation::Bounded(length) => (
            format!(
                "{holder} is still filling up, towards its limit of {} items: {rate}.",
                number(length)
            ),
            &*match found.forecast {
                Some(_) => format!("The full buffer will not fit. Lower its `maxlen`{elsewhere}."),
                None => format!("Check that the full buffer fits{elsewhere}."),
            },
        ),
        Accumulation::InUse if growth.is_cache => (
            format!(
                "The key-value cache was never emptied, and was still growing when the recording ended: {rate}."
            ),
            "Start a new cache for each independent request, and give a conversation a longest length that fits.",
        ),
        Accumulation::InUse => (
            format!("{holder} is in use, and was still growing when the recording ended: {rate}."),
            &*format!("Check that it has a limit and that the limit fits{elsewhere}."),
        ),
    };
    Finding {
        title: title(how).into(),
        evidence: evidence(&found, case, growth),
        outlook: serving::outlook(case.digest, &found, case.capacity),
        summary,
        fix: fix.into(),
        ..found
    }
}

/// The fix for the cycle that the path starts with.
pub(super) fn breaking_cycle(path: &Path) -> String {
    let how = match &path.parts[..] {
        [class, cycle, ..] if cycle.link == Link::Cycle => {
            let attribute = cycle.name.split('.').next().unwrap_or_default();
            format!(
                "When you have finished with each {}, set its {} to `None`, which breaks the cycle. A `weakref` for the link back also does.",
                code(&class.name),
                code(attribute)
            )
        }
        [function, ..] if function.link == Link::Call => format!(
            "Move the nested function {} to module level, and pass it what it needs, so that it no longer refers to itself.",
            code(&function.name)
        ),
        [root, ..] if &*root.name == "traceback" => {
            "Keep an exception's message, as `str(error)`, and not the exception, whose traceback refers back to your variables.".into()
        }
        _ => "Break the cycle: move a nested function that calls itself to module level, use `weakref` for a link back to a parent, or keep an exception's message and not the exception.".into(),
    };
    how + " `gc.collect()` after each step also works, slowly."
}

fn title(how: Accumulation) -> &'static str {
    match how {
        Accumulation::Graphs | Accumulation::GraphsInUse | Accumulation::GraphsInGradients => {
            "Autograd graphs are kept alive across steps"
        }
        Accumulation::Garbage | Accumulation::HookCycle => {
            "A reference cycle keeps dead tensors alive"
        }
        Accumulation::Bounded(_) => "A bounded buffer is still growing",
        Accumulation::InUse => "A buffer that is in use is still growing",
        _ => "Tensors pile up, step after step",
    }
}

fn graphs(growth: &Growth, holder: &str, rate: &str) -> String {
    if growth.bytes_per_step > SCALARS_PER_STEP {
        return format!(
            "{holder} keeps each step's autograd graph alive, which is the record that backward needs, with all its tensors: {rate}."
        );
    }
    format!(
        "{holder} keeps each step's autograd graph alive: {} so far. Backward has freed their tensors, \
         so only RAM grows, a little in each step. A step with no `backward()` would keep its tensors too.",
        count(growth.nodes, "node")
    )
}

fn detach(growth: &Growth) -> &'static str {
    match growth.holder {
        Some(_) => {
            "On this line, store the value without its graph: add `.detach()` to a tensor, or `.item()` to get a number. \
             That is safe if the value is only printed or logged, and not if a loss is computed from it."
        }
        None => {
            "Call `.detach()` on the results of these lines before keeping them. A hook or an extension may be the holder."
        }
    }
}

fn evidence(found: &Finding, case: Case, growth: &Growth) -> Vec<String> {
    let mut evidence = Vec::new();
    if growth.bytes > 0 {
        let (first, last) = (words::step(growth.first_step), words::step(growth.last_step));
        evidence.push(format!("It grew from {first} to {last}."));
    }
    evidence.extend(words::usage(growth.usage).filter(|_| growth.bytes > 0).map(String::from));
    if growth.nodes > 0 {
        let nodes = count(growth.nodes, "autograd node");
        evidence.push(match growth.has_graph {
            true => format!("It reaches {nodes}."),
            false => format!("The same container keeps {nodes}, which hold little. `.detach()` alone would not help."),
        });
    }
    if found.saves.is_some_and(|saves| saves < growth.bytes - growth.bytes / 10)
        && growth.left_after_detach > 0
    {
        evidence.push(format!("Detached here, {} stays: the stored tensors, or the graphs that are summed before this line.", size(growth.left_after_detach)));
    }
    if growth.resets > 0 {
        evidence
            .push(format!("It was released {}, and built up again.", count(growth.resets, "time")));
    }
    for site in growth.sites.iter().take(3).filter(|site| site.bytes > growth.bytes / 20) {
        let what = format!("{} {}", words::place(&site.place), site.shape);
        evidence.push(format!(
            "{} in {} from {}.",
            size(site.bytes),
            count(site.blocks, "block"),
            code(what.trim_end())
        ));
    }
    if growth.is_garbage {
        evidence.push(format!(
            "{} freed tensors.",
            count(case.digest.collection_count, "garbage collection")
        ));
    }
    evidence
}
