//! The report of one moment: what each variable keeps, and the line that would free it.

use whyoom_model::digest::{DeviceDigest, Kept, KeptAs};
use whyoom_trace::{Link, Path};

use crate::{
    document::Document,
    finding::Finding,
    words::{self, code, count, size},
};

/// The table has no row for a variable that keeps less than the whole divided by this.
const SMALLEST_ROW_DIVISOR: u64 = 200;
const MOST_ROWS: usize = 12;
/// Python and notebooks keep only the last exception. Raising a new, empty one frees the old one's
/// variables.
const REPLACE_TRACEBACK: &str = "raise Exception";

pub fn what(kept: &Kept) -> &'static str {
    match kept.what {
        KeptAs::Tensors => "tensors",
        KeptAs::Graphs => "tensors and their graphs",
        KeptAs::Model => "parameters",
        KeptAs::Gradients => "gradients",
        KeptAs::OptimizerState => "optimizer state",
        KeptAs::Output => "a cell's result",
        KeptAs::Traceback => "a stored traceback",
        KeptAs::Garbage => "garbage",
    }
}

fn is_last_traceback(kept: &Kept) -> bool {
    kept.what == KeptAs::Traceback
        && kept.variable.parts.first().is_some_and(|root| &*root.name == "sys")
}

/// The path as the user would write it where the variable is in scope: without its function's name.
fn expression(path: &Path) -> String {
    match &path.parts[..] {
        [_, local, rest @ ..] if local.link == Link::Local => {
            local.name.to_string() + &words::path(&Path { parts: rest.to_vec() })
        }
        _ => words::path(path),
    }
}

/// The Python statement that would free what is kept.
pub fn freeing(kept: &Kept) -> String {
    let is_named = |path: &&Path| {
        !path.has(Link::Output) && path.parts.first().is_some_and(|root| &*root.name != "sys")
    };
    let names: Vec<String> =
        [&kept.variable].into_iter().chain(&kept.others).filter(is_named).map(expression).collect();
    let mut lines = Vec::new();
    match kept.what {
        KeptAs::Garbage => return "gc.collect()".into(),
        KeptAs::Gradients => return format!("{}.zero_grad()", expression(&kept.variable)),
        _ if is_last_traceback(kept) => return REPLACE_TRACEBACK.into(),
        _ => lines.extend((!names.is_empty()).then(|| format!("del {}", names.join(", ")))),
    }
    if [&kept.variable].into_iter().chain(&kept.others).any(|path| path.has(Link::Output)) {
        lines.push("get_ipython().run_line_magic('reset', '-f out')".into());
    }
    lines.join("; ")
}

pub fn describe(found: Finding, kept: &Kept) -> Finding {
    let (name, bytes, line) =
        (code(&words::path(&kept.variable)), size(kept.group.bytes), code(&freeing(kept)));
    let (title, summary, fix) = match kept.what {
        KeptAs::Traceback => (
            "A stored traceback keeps a failed call's variables",
            format!("{name} keeps the variables of the calls that an exception ended: {bytes}."),
            match is_last_traceback(kept) {
                true => format!(
                    "Run a cell that fails, such as {line}, which replaces the traceback. Then run `gc.collect()`."
                ),
                false => format!("Run {line}, and then `gc.collect()`."),
            },
        ),
        KeptAs::Output => (
            "A cell's result is kept",
            format!(
                "The notebook keeps the value of each cell's last line, and {name} has {bytes}."
            ),
            format!("Run {line}. End such a cell with `;` to keep nothing."),
        ),
        KeptAs::Garbage => (
            "A reference cycle keeps dead tensors alive",
            format!("No variable leads to these {bytes}. They wait for the garbage collector."),
            format!("Run {line}."),
        ),
        _ => (
            "Tensors are kept with their autograd graphs",
            format!(
                "{name} keeps {} with their graphs, {bytes} in all.",
                count(kept.tensors, "tensor")
            ),
            format!(
                "Run {line} to free it now. Unless a backward call is still to come, compute \
                 them under `torch.no_grad()`."
            ),
        ),
    };
    Finding { title: title.into(), summary, fix, ..found }
}

pub fn table(device: &DeviceDigest) -> Document {
    let (mut out, allocated) = (Document::default(), device.allocated_at_end);
    let row = |kept: &Kept| {
        let name = if kept.what == KeptAs::Garbage {
            "nothing".into()
        } else {
            code(&words::path(&kept.variable))
        };
        [name, what(kept).into(), size(kept.group.bytes), code(&freeing(kept))]
    };
    let large =
        device.kept.iter().filter(|kept| kept.group.bytes > allocated / SMALLEST_ROW_DIVISOR);
    let shown: Vec<&Kept> = large.take(MOST_ROWS).collect();
    let rest = allocated.saturating_sub(shown.iter().map(|kept| kept.group.bytes).sum());
    let rest = (rest > allocated / SMALLEST_ROW_DIVISOR)
        .then(|| ["others, or unknown".into(), String::new(), size(rest), String::new()]);
    out.table(["Kept by", "What", "Size", "To free it"], shown.into_iter().map(row).chain(rest));
    out
}

pub fn write(device: &DeviceDigest, out: &mut Document) {
    out.heading(format!("Alive on {}", device.device));
    let cached = device.reserved_at_end.saturating_sub(device.allocated_at_end);
    out.text(match device.device.is_host() {
        true => format!("{} is allocated.", size(device.allocated_at_end)),
        false => format!(
            "{} is allocated, and PyTorch keeps {} more for reuse. After freeing, \
             `torch.cuda.empty_cache()` gives that back to the driver.",
            size(device.allocated_at_end),
            size(cached)
        ),
    });
    out.0.extend(table(device).0);
}
