//! Parses the command line, and runs the command.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{CommandFactory, Parser, error::ErrorKind};
use whyoom_trace::Trace;

use crate::{
    answers::{diff, explain, report, what_if},
    arguments::{Arguments, Command},
    edits, estimate, files, fit, fix, follow,
    host::Host,
    now, pages, rehearse, run, solve,
    terminal::{Result, print, say},
    trial,
};

const FAILED_CHECK: i64 = 1;
const ERROR: i64 = 2;

/// Returns the exit status.
pub fn main(host: &dyn Host, arguments: Vec<OsString>) -> i64 {
    let status = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => execute(host, arguments.command),
        Err(help) if !help.use_stderr() => print(&help.to_string()).map(|()| 0),
        Err(help) if help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            let _ = help.print();
            Ok(ERROR)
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
    status.unwrap_or_else(|problem| {
        say(&problem);
        ERROR
    })
}

fn execute(host: &dyn Host, command: Command) -> Result<i64> {
    match command {
        Command::Run(options) => return run::run(host, options),
        Command::Rehearse(options) => return rehearse::rehearse(host, options),
        Command::Solve(options) => return solve::solve(host, options),
        Command::Fit(options) => return fit::fit(host, options),
        Command::Estimate(options) => return estimate::estimate(host, options),
        Command::Fix(options) => return fix::fix(host, options),
        Command::Gpus { output } => print(&whyoom_report::rehearsal::gpus(output.format()))?,
        Command::Demo { output } => return run::demo(host, output),
        Command::Watch { files, capacity } => {
            return follow::watch::watch(host, &files, capacity.map(|size| size.0));
        }
        Command::View { files, follow: true, .. } => return follow::server::serve(host, &files),
        Command::View { files, output, .. } => return pages::view(host, &files, output),
        Command::Now { process, trace, output } => {
            return now::now(host, process, trace, output.format());
        }
        Command::Share(options) => return pages::share(host, options),
        Command::Site { folder } => return pages::site(host, &folder),
        Command::Report { files, output, capacity, fail_on } => {
            let capacity = capacity.map(|size| size.0);
            let find_edits = |_: &Path, run: &mut _| _ = edits::find_safe_ones(host, run);
            let report = report(&files, capacity, output.format(), find_edits)?;
            report.print()?;
            if report.fails_gate && fail_on.is_some() {
                return Ok(FAILED_CHECK);
            }
        }
        Command::Whatif(options) => print(&what_if(options)?)?,
        Command::Diff { before, after, fail_over, output } => {
            let diff = diff(&before, &after, fail_over)?;
            print(&diff.render(output.format()))?;
            if diff.gate.is_some_and(|gate| !gate.passed) {
                return Ok(FAILED_CHECK);
            }
        }
        Command::Explain { message, output } => print(&explain(&message)?.render(output.format()))?,
        Command::Convert { file, output } => convert(file, &output)?,
        Command::Doctor => {
            // This comes first: trying the sandbox forks, which is unsafe once torch has started
            // its threads.
            let sandbox = trial::describe_route();
            print(&format!("{}\n{sandbox}\n", host.doctor()?))?
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "whyoom", &mut script);
            print(&script)?;
        }
    }
    Ok(0)
}

/// `whyoom convert`. A file with several ranks becomes `OUT.rank0.whyoom` and so on.
fn convert(file: PathBuf, output: &Path) -> Result<()> {
    let inputs = [file];
    files::refuse_other_kind(output, "whyoom", &inputs)?;
    let traces = files::open(&inputs[0])?;
    let ranks: BTreeSet<u32> = traces.iter().filter_map(Trace::rank).collect();
    for (index, trace) in traces.iter().enumerate() {
        let output = match trace.rank().filter(|_| ranks.len() == traces.len()) {
            _ if traces.len() == 1 => output.into(),
            Some(rank) => output.with_extension(format!("rank{rank}.whyoom")),
            None => output.with_extension(format!("trace{}.whyoom", index + 1)),
        };
        files::write(&output, &trace.to_bytes(), &inputs)?;
        say(&format!("wrote {}.", output.display()));
    }
    Ok(())
}
