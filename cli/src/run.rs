//! `whyoom run` and `whyoom demo`.

use std::{ffi::OsString, fs, path::PathBuf};

use whyoom_report::Format;

use crate::{
    answers::report_on_recording,
    arguments::Run,
    files,
    host::Host,
    launch::{Launch, Launched, Recording},
    pages,
    program::Program,
    run_report::RunReport,
    terminal::{Result, print, say},
};

/// Returns the program's exit status, or the negated number of the signal that killed it.
pub fn run(host: &dyn Host, run: Run) -> Result<i64> {
    let Launched { status, traces } = record(host, run, false)?;
    RunReport::new(host, traces, false).print();
    Ok(status)
}

fn record(host: &dyn Host, run: Run, must_return: bool) -> Result<Launched> {
    let Program { command, name } = Program::find(host, &run.program)?;
    let overwrite = run.output.is_some();
    let output = run.output.unwrap_or_else(|| format!("{name}.whyoom").into());
    files::refuse_other_kind(&output, "whyoom", &[run.program[0].clone().into()])?;
    let capacity = run.capacity.map(|size| size.0);
    let recording = Recording {
        capacity,
        steps: run.steps,
        remedies: run.remedies.with,
        ..Recording::default()
    };
    Launch { command, output, overwrite, recording, must_return }.run(host)
}

pub fn demo(host: &dyn Host, folder: Option<PathBuf>) -> Result<i64> {
    let folder = folder.map_or_else(files::temporary_folder, Ok)?;
    fs::create_dir_all(&folder).map_err(|error| files::io_problem(&folder, &error))?;
    let script = folder.join("leaky_training.py");
    files::write(&script, pages::packaged(host, "demo.py")?.as_bytes(), &[])?;
    say("recording a small script that leaks, and judging it against a GPU of 8 GiB.");
    let program = vec![OsString::from(&script)];
    let (output, capacity) = (Some(folder.join("demo.whyoom")), Some(whyoom_trace::Bytes(8 << 30)));
    let Launched { status, traces } = record(
        host,
        Run { output, capacity, steps: None, remedies: Default::default(), program },
        true,
    )?;
    if status != 0 || traces.is_empty() {
        return Err("the demo script failed; `whyoom doctor` checks this installation".into());
    }
    print(&format!("\n{}\n", report_on_recording(host, &traces, Format::Text)?.text))?;
    pages::view(host, &traces, Some(folder.join("demo.html")))
}
