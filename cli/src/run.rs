//! `whyoom run` and `whyoom demo`.

use std::{ffi::OsString, fs, io::Write, path::PathBuf};

use whyoom_report::Format;
use whyoom_trace::{Ending, Fact, Trace};

use crate::{
    answers::report,
    arguments::Run,
    files,
    host::{Host, Launch, Launched, Rehearsal, Waiting},
    pages,
    program::Program,
    terminal::{Result, print, print_to_stderr, say},
};

const MOST_NAMED: usize = 4;

/// Returns the program's exit status, negative for a signal.
pub fn run(host: &dyn Host, run: Run, rehearsal: Option<Rehearsal>) -> Result<i64> {
    let Launched { status, traces } = record(host, run, rehearsal, Waiting::No)?;
    report_run(traces, false);
    Ok(status)
}

/// Says what a run left. With `kernel_killed_one`, the kernel killed some process for its memory
/// just as the run ended.
pub fn report_run(traces: Vec<PathBuf>, kernel_killed_one: bool) {
    let traces = without_idle(traces);
    if traces.is_empty() {
        return say(
            "there is no trace to report on: no process recorded. Recording starts at `import torch`.",
        );
    }
    if kernel_killed_one {
        end_as_killed(&traces);
    }
    match report(&traces, None, Format::Text) {
        Ok((text, _)) => print_to_stderr(&format!("\n{text}\n")),
        Err(problem) => say(&problem),
    }
    let here = std::env::current_dir().unwrap_or_default();
    let names: Vec<String> = traces
        .iter()
        .map(|path| path.strip_prefix(&here).unwrap_or(path).display().to_string())
        .collect();
    say(&match &names[..] {
        [first, .., last] if names.len() > MOST_NAMED => {
            format!("wrote {} traces, {first} to {last}. See one with `whyoom view`.", names.len())
        }
        _ => format!("wrote {0}. See it with `whyoom view {0}`.", names.join(" ")),
    });
}

/// A helper process may import torch and allocate nothing. Its trace is only noise.
fn without_idle(mut traces: Vec<PathBuf>) -> Vec<PathBuf> {
    traces.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    if traces.len() < 2 {
        return traces;
    }
    let is_idle = |path: &PathBuf| {
        files::open(path).is_ok_and(|all| all.iter().all(|trace| trace.end() == 0))
    };
    let (idle, used): (Vec<_>, Vec<_>) = traces.iter().cloned().partition(is_idle);
    if used.is_empty() {
        return traces;
    }
    idle.iter().for_each(|path| drop(fs::remove_file(path)));
    used
}

/// Only if one trace alone is cut off is it known whose process that was.
fn end_as_killed(traces: &[PathBuf]) {
    let has_ending = |trace: &Trace| trace.facts.iter().any(|fact| matches!(fact, Fact::End(_)));
    let is_cut = |path: &&PathBuf| files::open(path).is_ok_and(|all| !all.iter().any(has_ending));
    if let [cut] = traces.iter().filter(is_cut).collect::<Vec<_>>()[..] {
        // Should this fail, the trace is as it was: cut off.
        let file = fs::OpenOptions::new().append(true).open(cut);
        let _ = file.and_then(|mut file| file.write_all(&Trace::ending_chunk(Ending::Killed)));
    }
}

pub fn record(
    host: &dyn Host,
    run: Run,
    rehearsal: Option<Rehearsal>,
    waiting: Waiting,
) -> Result<Launched> {
    let Program { command, name } = Program::find(host, &run.program)?;
    let overwrite = run.output.is_some();
    let mark = if rehearsal.is_some() { ".virtual" } else { "" };
    let output = run.output.unwrap_or_else(|| format!("{name}{mark}.whyoom").into());
    files::refuse_other_kind(&output, "whyoom", &[run.program[0].clone().into()])?;
    let (capacity, steps) = (run.capacity.map(|size| size.0), run.steps);
    host.launch(Launch { command, output, overwrite, capacity, steps, waiting, rehearsal }).map_err(
        |problem| {
            format!(
                "the trace cannot be written, or the command not started ({problem}); check both paths"
            )
        },
    )
}

pub fn demo(host: &dyn Host, folder: Option<PathBuf>) -> Result<i64> {
    let folder = folder.map_or_else(pages::temporary_folder, Ok)?;
    fs::create_dir_all(&folder).map_err(|error| files::io_problem(&folder, &error))?;
    let script = folder.join("leaky_training.py");
    files::write(&script, pages::packaged(host, "demo.py")?.as_bytes(), &[])?;
    say("recording a small script that leaks, and judging it against a GPU of 8 GiB.");
    let program = vec![OsString::from(&script)];
    let (output, capacity) = (Some(folder.join("demo.whyoom")), Some(whyoom_trace::Bytes(8 << 30)));
    let Launched { status, traces } =
        record(host, Run { output, capacity, steps: None, program }, None, Waiting::Yes)?;
    if status != 0 || traces.is_empty() {
        return Err("the demo script failed; `whyoom doctor` checks this installation".into());
    }
    print(&format!("\n{}\n", report(&traces, None, Format::Text)?.0))?;
    pages::view(host, &traces, Some(folder.join("demo.html")))
}
