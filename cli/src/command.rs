//! Parses the command line, and runs the command.

use std::ffi::OsString;

use clap::{CommandFactory, Parser, error::ErrorKind};
use whyoom_report::diff::{Diff, Side};

use crate::{
    answers::{explain, report, what_if},
    arguments::{Arguments, Command},
    files,
    host::Host,
    pages, run,
    terminal::{Result, print, say},
};

const FAILED_CHECK: i32 = 1;
const ERROR: i32 = 2;

/// Returns the exit status.
pub fn main(host: &dyn Host, arguments: Vec<OsString>) -> i32 {
    let outcome = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => execute(host, arguments.command),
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

fn execute(host: &dyn Host, command: Command) -> Result<i32> {
    match command {
        Command::Run(options) => return run::run(host, options),
        Command::Demo { output } => return run::demo(host, output),
        Command::View { files, output } => return pages::view(host, &files, output),
        Command::Share(options) => return pages::share(host, options),
        Command::Site { folder } => return pages::site(host, &folder),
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
                [&before, &after].map(|runs| Side { run: &runs[0].1, step: None });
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
        Command::Doctor => print(&(host.doctor()? + "\n")),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "whyoom", &mut script);
            print(&String::from_utf8_lossy(&script));
        }
    }
    Ok(0)
}
