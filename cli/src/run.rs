//! `whyoom run` and `whyoom demo`.

use std::{
    ffi::OsString,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use whyoom_report::Format;
use whyoom_trace::{Ending, Trace};

use crate::{
    answers::report,
    arguments::Run,
    files,
    host::{Host, Launch, Launched},
    pages,
    terminal::{Result, print, print_to_stderr, say},
};

const SIGKILL: i32 = 9;

/// Returns the program's exit status, negative for a signal.
pub fn run(host: &dyn Host, run: Run) -> Result<i32> {
    let (status, traces) = record(host, run)?;
    if traces.is_empty() {
        say("there is no trace to report on. Recording starts at `import torch`.");
        return Ok(status);
    }
    // Whatever becomes of the report, the status is the program's.
    match report(&traces, None, Format::Text) {
        Ok((text, _)) => print_to_stderr(&format!("\n{text}\n")),
        Err(problem) => say(&problem),
    }
    let here = std::env::current_dir().unwrap_or_default();
    let names: Vec<String> = traces
        .iter()
        .map(|path| path.strip_prefix(&here).unwrap_or(path).display().to_string())
        .collect();
    say(&format!("wrote {0}. See it with `whyoom view {0}`.", names.join(" ")));
    Ok(status)
}

fn record(host: &dyn Host, run: Run) -> Result<(i32, Vec<PathBuf>)> {
    let name = match run.program.as_slice() {
        [flag] if flag == "-m" => {
            return Err("-m needs a module; write `whyoom run -m MODULE`".into());
        }
        [flag, module, ..] if flag == "-m" => {
            module.to_string_lossy().rsplit('.').next().unwrap_or_default().to_owned()
        }
        [flag, ..] if flag.to_string_lossy().starts_with('-') => {
            return Err(format!(
                "{} is no option of `whyoom run`; see `whyoom run --help`",
                flag.display()
            ));
        }
        [script, ..] if Path::new(script).exists() => {
            Path::new(script).file_stem().unwrap_or("run".as_ref()).to_string_lossy().into()
        }
        [script, ..] if script.to_string_lossy().starts_with("python") => {
            return Err("leave out `python`; write `whyoom run train.py`".into());
        }
        [script, ..] => {
            return Err(files::about(script.as_ref(), "no such script; check the path"));
        }
        [] => unreachable!("clap requires a program"),
    };
    if !host.has_torch()? {
        return Err(
            "torch is not installed in this Python; install it, or install whyoom where torch is"
                .into(),
        );
    }
    let overwrite = run.output.is_some();
    let output = run.output.unwrap_or_else(|| format!("{name}.whyoom").into());
    files::refuse_other_kind(&output, "whyoom", &[run.program[0].clone().into()])?;
    let launch = Launch {
        program: run.program,
        output,
        overwrite,
        capacity: run.capacity.map(|size| size.0),
    };
    let Launched { status, mut traces, kernel_killed_one } =
        host.launch(launch).map_err(|problem| {
            format!("the trace cannot be written ({problem}); choose another place with -o")
        })?;
    if let [trace] = &traces[..]
        && kernel_killed_one
        && status == -SIGKILL
    {
        // Should this fail, the trace is as it was: cut off.
        let file = fs::OpenOptions::new().append(true).open(trace);
        let _ = file.and_then(|mut file| file.write_all(&Trace::ending_chunk(Ending::Killed)));
    }
    // A launcher such as torchrun imports torch and allocates nothing. Its trace is only noise.
    let is_empty = |path: &PathBuf| {
        files::open(path).is_ok_and(|all| all.iter().all(|trace| trace.end() == 0))
    };
    let (empty, used): (Vec<_>, Vec<_>) = traces.iter().cloned().partition(is_empty);
    if !used.is_empty() {
        empty.iter().for_each(|path| drop(fs::remove_file(path)));
        traces = used;
    }
    traces.sort();
    Ok((status, traces))
}

pub fn demo(host: &dyn Host, folder: Option<PathBuf>) -> Result<i32> {
    let folder = folder.map_or_else(pages::temporary_folder, Ok)?;
    fs::create_dir_all(&folder).map_err(|error| files::io_problem(&folder, &error))?;
    let script = folder.join("leaky_training.py");
    files::write(&script, pages::packaged(host, "demo.py")?.as_bytes(), &[])?;
    say("recording a small script that leaks, and judging it against a GPU of 8 GiB.");
    let program = vec![OsString::from(&script)];
    let (status, traces) = record(
        host,
        Run {
            output: Some(folder.join("demo.whyoom")),
            capacity: Some(whyoom_trace::Bytes(8 << 30)),
            program,
        },
    )?;
    if status != 0 || traces.is_empty() {
        return Err("the demo script failed; `whyoom doctor` checks this installation".into());
    }
    print(&format!("\n{}\n", report(&traces, None, Format::Text)?.0));
    pages::view(host, &traces, Some(folder.join("demo.html")))
}
