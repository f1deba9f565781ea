//! The `whyoom` command, and the parts of it that the Python API calls.

mod arguments;
mod files;
mod pages;
mod run;

use std::{
    ffi::OsString,
    io::{IsTerminal, Write},
    path::PathBuf,
    rc::Rc,
};

use clap::{CommandFactory, Parser, ValueEnum, error::ErrorKind};
use pyo3::{call::PyCallArgs, conversion::FromPyObjectOwned, exceptions::PyValueError, prelude::*};
use whyoom_analysis::{
    findings::{self, Severity},
    projection::{Projector, Question},
    report::{
        self, Format,
        diff::{Diff, Side},
        explain::Explanation,
        whatif,
    },
};
use whyoom_trace::{limits, text};

use self::arguments::{Arguments, Command, WhatIf};

/// An error is one line that names the cause and the next step.
type Result<T> = std::result::Result<T, String>;

const FAILED_CHECK: i32 = 1;
const ERROR: i32 = 2;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(report_for_python, module)?)?;
    module.add_function(wrap_pyfunction!(notebook_page, module)?)?;
    module.add_function(wrap_pyfunction!(parse_size, module)?)
}

/// Returns the exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> i32 {
    let outcome = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => execute(py, arguments.command),
        Err(help)
            if !help.use_stderr()
                || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            let _ = help.print();
            Ok(help.exit_code())
        }
        Err(error) => {
            let text = error.to_string();
            let cause: Vec<&str> =
                text.split("\n\n").next().unwrap_or_default().split_whitespace().skip(1).collect();
            let next = match error.kind() {
                ErrorKind::InvalidSubcommand => {
                    "record a script with `whyoom run SCRIPT`, or see --help"
                }
                _ => "see --help",
            };
            Err(format!("{}; {next}", cause.join(" ")))
        }
    };
    outcome.unwrap_or_else(|problem| {
        say(&problem);
        ERROR
    })
}

fn execute(py: Python<'_>, command: Command) -> Result<i32> {
    match command {
        Command::Run(options) => return run::run(py, options),
        Command::Demo { output } => return run::demo(py, output),
        Command::View { files, output } => return pages::view(py, &files, output),
        Command::Share(options) => return pages::share(py, options),
        Command::Site { folder } => return pages::site(py, &folder),
        Command::Report { files, output, capacity, fail_on } => {
            let (text, has_problem) = report(&files, capacity.map(|size| size.0), output.format())?;
            print(&text);
            if has_problem && fail_on.is_some() {
                return Ok(FAILED_CHECK);
            }
        }
        Command::Whatif(options) => print(&what_if(options)?),
        Command::Diff { before, after, output } => {
            let (before, after) = (files::analyze(&[before])?, files::analyze(&[after])?);
            let [before, after] =
                [&before, &after].map(|runs| Side { analysis: &runs[0].1, step: None });
            print(
                &Diff::new(&before, &after)
                    .map_err(|error| error.to_string())?
                    .render(output.format()),
            );
        }
        Command::Explain { message, output } => {
            print(&explain(message.join(" "))?.render(output.format()))
        }
        Command::Convert { file, output } => {
            let inputs = [file];
            files::refuse_other_kind(&output, "whyoom", &inputs)?;
            files::write(&output, &files::open(&inputs[0])?[0].to_bytes(), &inputs)?;
            say(&format!("wrote {}.", output.display()));
        }
        Command::Doctor => print(&(call::<String>(py, "whyoom._doctor", "describe", ())? + "\n")),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "whyoom", &mut script);
            print(&String::from_utf8_lossy(&script));
        }
    }
    Ok(0)
}

/// The report, and whether any of the runs has a problem.
fn report(paths: &[PathBuf], capacity: Option<u64>, format: Format) -> Result<(String, bool)> {
    let runs = files::analyze(paths)?;
    let names: Vec<_> = runs
        .iter()
        .map(|(path, _)| path.file_name().unwrap_or_default().to_string_lossy())
        .collect();
    let named: Vec<_> =
        names.iter().zip(&runs).map(|(name, (_, run))| (&**name, &run.digest)).collect();
    let mut found = named.iter().flat_map(|(_, digest)| findings::find(digest, capacity));
    Ok((
        report::render(&named, capacity, format),
        found.any(|one| one.severity == Severity::Problem),
    ))
}

fn what_if(options: WhatIf) -> Result<String> {
    let (runs, recorded) = (files::analyze(&options.files)?, options.recorded_batch_size);
    if !recorded.is_empty() && recorded.len() != runs.len() {
        return Err(format!(
            "--recorded-batch-size has {} sizes for {} traces; give one for each",
            recorded.len(),
            runs.len()
        ));
    }
    let runs: Vec<_> = runs
        .into_iter()
        .enumerate()
        .map(|(index, (_, run))| (Rc::new(run), recorded.get(index).copied()))
        .collect();
    let projector = Projector::new(&runs, options.device)?;
    let capacity = options.capacity.map(|size| size.0);
    let question = Question {
        batch_size: options.batch_size,
        capacity,
        gpu: options.gpu,
        levers: options.levers.pulled(),
    };
    let projection = projector.project(&question)?;
    Ok(whatif::render(
        &projection,
        &projector.advise(&question),
        &projector.rank(&question),
        options.output.format(),
    ))
}

fn explain(mut message: String) -> Result<Explanation> {
    if message.is_empty() || message == "-" {
        if std::io::stdin().is_terminal() {
            say("paste the error, then press Ctrl-D.");
        }
        let pasted = files::read_at_most(std::io::stdin(), limits::MESSAGE_BYTES);
        message = text::decode(&pasted.map_err(|error| error.to_string())?).into_owned();
    }
    Explanation::new(&message).map_err(|error| error.to_string())
}

fn call<'py, T: FromPyObjectOwned<'py>>(
    py: Python<'py>,
    module: &str,
    function: &str,
    arguments: impl PyCallArgs<'py>,
) -> Result<T> {
    let result = py
        .import(module)
        .and_then(|module| module.call_method1(function, arguments)?.extract().map_err(Into::into));
    result.map_err(|error| error.to_string())
}

/// A closed pipe, as after `| head`, is no error.
fn print(text: &str) {
    let mut stdout = std::io::stdout();
    let _ = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
}

fn print_to_stderr(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

fn say(message: &str) {
    print_to_stderr(&format!("whyoom: {}\n", text::printable(message)));
}

#[pyfunction(name = "report")]
fn report_for_python(path: PathBuf, format: &str) -> PyResult<String> {
    let format = arguments::Format::from_str(format, true)
        .map_err(|_| "the format is text, markdown or json".to_owned());
    format
        .and_then(|format| report(&[path], None, format.into()))
        .map(|(text, _)| text)
        .map_err(PyValueError::new_err)
}

#[pyfunction]
fn notebook_page(py: Python<'_>, path: PathBuf) -> PyResult<String> {
    pages::page_of(py, &[path]).map_err(PyValueError::new_err)
}

#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    arguments::capacity(text).map(|size| size.0).map_err(PyValueError::new_err)
}
