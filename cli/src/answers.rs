//! The commands that read files and answer in words.

use std::{io::IsTerminal, path::PathBuf, rc::Rc};

use clap::ValueEnum;
use whyoom_projection::{Projector, Question};
use whyoom_report::{Format, explain::Explanation, whatif};
use whyoom_trace::{limits, text};

use crate::{
    arguments::{self, WhatIf},
    files,
    terminal::{Result, say},
};

/// `format` is as `--format` takes it.
pub fn report_as(path: PathBuf, format: &str) -> Result<String> {
    let format = arguments::Format::from_str(format, true)
        .map_err(|_| "the format is text, markdown or json")?;
    report(&[path], None, format.into()).map(|(text, _)| text)
}

/// The report, and whether any of the runs has a problem.
pub fn report(paths: &[PathBuf], capacity: Option<u64>, format: Format) -> Result<(String, bool)> {
    let runs = files::analyze(paths)?;
    let names: Vec<_> = runs
        .iter()
        .map(|(path, _)| path.file_name().unwrap_or_default().to_string_lossy())
        .collect();
    let named: Vec<_> =
        names.iter().zip(&runs).map(|(name, (_, run))| (&**name, &run.digest)).collect();
    let mut found = named.iter().flat_map(|(_, digest)| whyoom_rules::find(digest, capacity));
    Ok((whyoom_report::render(&named, capacity, format), found.any(|one| one.is_problem())))
}

pub fn what_if(options: WhatIf) -> Result<String> {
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
    let projector = Projector::new(&runs, options.device).map_err(whatif::refusal)?;
    let capacity = options.capacity.map(|size| size.0);
    let question = Question {
        batch_size: options.batch_size,
        capacity,
        gpu: options.gpu,
        levers: options.levers.pulled(),
    };
    let projection = projector.project(&question).map_err(whatif::refusal)?;
    Ok(whatif::render(
        &projection,
        &projector.advise(&question),
        &projector.savings(&question),
        options.output.format(),
    ))
}

pub fn explain(mut message: String) -> Result<Explanation> {
    if message.is_empty() || message == "-" {
        if std::io::stdin().is_terminal() {
            say("paste the error, then press Ctrl-D.");
        }
        let pasted = files::read_at_most(std::io::stdin(), limits::MESSAGE_BYTES);
        message = text::decode(&pasted.map_err(|error| error.to_string())?).into_owned();
    }
    Explanation::new(&message).map_err(|error| error.to_string())
}
