//! The commands that read files and answer in words.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
    rc::Rc,
};

use clap::ValueEnum;
use whyoom_projection::{Projector, Question};
use whyoom_report::{
    Format,
    diff::{Diff, Side},
    explain::Explanation,
    whatif,
};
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
    let runs = files::map_traces(paths, |trace| files::analyze(trace).map(|run| run.digest))?;
    let names: Vec<_> = runs
        .iter()
        .map(|(path, _)| path.file_name().unwrap_or_default().to_string_lossy())
        .collect();
    let named: Vec<_> =
        names.iter().zip(&runs).map(|(name, (_, digest))| (&**name, digest)).collect();
    let mut found = named.iter().flat_map(|(_, digest)| whyoom_rules::find(digest, capacity));
    Ok((whyoom_report::render(&named, capacity, format), found.any(|one| one.is_problem())))
}

pub fn what_if(options: WhatIf) -> Result<String> {
    let (runs, recorded) =
        (files::map_traces(&options.files, files::analyze)?, options.recorded_batch_size);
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
        gpu: options.gpu.map(|gpu| gpu.name.into()),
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

pub fn diff(before: &Path, after: &Path, format: Format) -> Result<String> {
    let only_run = |path: &Path| match <[_; 1]>::try_from(files::open(path)?) {
        Ok([trace]) => files::analyze(trace).map_err(|error| files::about(path, error)),
        Err(all) => Err(files::about(
            path,
            format!(
                "this holds {} traces; split it with `whyoom convert`, and compare one rank",
                all.len()
            ),
        )),
    };
    let runs = [only_run(before)?, only_run(after)?];
    let [before, after] = runs.each_ref().map(|run| Side { run, step: None });
    Ok(Diff::new(&before, &after).map_err(|error| error.to_string())?.render(format))
}

pub fn explain(words: &[String]) -> Result<Explanation> {
    let message = words.join(" ");
    let path = Path::new(if message.is_empty() { files::STANDARD_INPUT } else { &message });
    if path == Path::new(files::STANDARD_INPUT) && std::io::stdin().is_terminal() {
        say("paste the error, then press Ctrl-D.");
    }
    let looks_like_a_path = !message.contains(' ') && message.contains(['.', '/']);
    match path == Path::new(files::STANDARD_INPUT) || path.exists() || looks_like_a_path {
        true => Explanation::new(&text::decode(&files::read(path, limits::MESSAGE_BYTES)?)),
        false => Explanation::new(&message),
    }
    .map_err(|error| error.to_string())
}
