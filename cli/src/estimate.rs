//! `whyoom estimate`: rehearses a model with a script of whyoom's own.

use std::{ffi::OsString, path::Path};

use whyoom_projection::gpus::Gpu;
use whyoom_report::rehearsal::estimate::{self, Measurements};
use whyoom_trace::Bytes;

use crate::{
    answers::report,
    arguments::Estimate,
    demand, files,
    host::Host,
    launch::Recording,
    pages,
    terminal::{Result, print, print_to_stderr, say},
    trial::Trial,
};

/// The script prints its measurements as JSON, on a line that starts so.
const MEASUREMENTS: &str = "whyoom measured ";
/// It gives its reason in the same way, if it cannot rehearse the model.
const REFUSAL: &str = "whyoom cannot estimate: ";

pub fn estimate(host: &dyn Host, options: Estimate) -> Result<i64> {
    let gpu = options.card.virtual_gpu(host)?;
    // The script is copied out of the package, so that the report can name its lines as a user's.
    let folder = files::temporary_folder()?;
    let script = folder.join("estimate.py");
    let output = options.trace.clone().unwrap_or(folder.join("estimate.whyoom"));
    files::refuse_other_kind(&output, "whyoom", &[])?;
    files::check_writable(&output)?;
    files::write(&script, pages::packaged(host, "_estimate/script.py")?.as_bytes(), &[])?;
    let trial = Trial {
        command: command(host, &script, &options)?,
        recording: Recording { ends_when_settled: true, ..Recording::default() },
        virtual_gpu: Some(gpu),
        rules: options.isolation.rules(),
        is_quiet: true,
    };
    let (model, name) = (&options.model, gpu.model.name);
    say(&format!("rehearsing {model} on a virtual {name} of {}.", Bytes(gpu.capacity())));
    let mut tried = trial.run(host)?;
    if let Some(signal) = tried.interruption {
        return Ok(-signal);
    }
    let printed = demand::complete(host, &trial, &mut tried)?.unwrap_or(tried.output.clone());
    if let Some(reason) = after(&printed, REFUSAL) {
        return Err(format!("cannot estimate {model}: {reason}"));
    }
    let measured = after(&printed, MEASUREMENTS).map(serde_json::from_str::<Measurements>);
    let (Some(Ok(measurements)), Some(run)) = (measured, tried.main_run()?) else {
        print_to_stderr(&tried.last_words());
        return Err(format!("{model} could not be rehearsed; its last lines are above"));
    };
    files::write(&output, &run.trace().to_bytes(), &[])?;
    let format = options.output.format();
    let report = report(std::slice::from_ref(&output), None, format, |_, _| {})?.text;
    let gpu = Gpu { capacity: gpu.capacity(), context: gpu.context(), ..gpu.model };
    print(&estimate::Estimate { measurements, gpu }.after(&report, format))?;
    say(&format!("the script was {}, and its trace is {}.", script.display(), output.display()));
    Ok(0)
}

fn command(host: &dyn Host, script: &Path, options: &Estimate) -> Result<Vec<OsString>> {
    let words = [
        Some(format!("--model={}", options.model)),
        Some(format!("--batch-size={}", options.batch_size)),
        options.task.as_ref().map(|task| format!("--task={task}")),
        options.seq_len.map(|length| format!("--seq-len={length}")),
        options.trust_remote_code.then(|| "--trust-remote-code".into()),
    ];
    let words = words.into_iter().flatten().map(OsString::from);
    Ok([host.python()?.into(), script.into()].into_iter().chain(words).collect())
}

/// The rest of the last line that starts with `prefix`.
fn after<'a>(printed: &'a str, prefix: &str) -> Option<&'a str> {
    printed.lines().rev().find_map(|line| line.strip_prefix(prefix))
}
