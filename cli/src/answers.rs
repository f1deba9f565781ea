//! The commands that read files and answer in words.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
    rc::Rc,
};

use clap::ValueEnum;
use whyoom_model::{digest::Digest, run::Run};
use whyoom_projection::Baseline;
use whyoom_remedies::{Advisor, Plan, Question};
use whyoom_report::{
    Format, Report, TraceFile,
    diff::{Diff, Gate, Side},
    explain::Explanation,
    recorded, whatif,
};
use whyoom_trace::text;

use crate::{
    arguments::{self, WhatIf},
    edits, files,
    host::Host,
    recorded_command,
    terminal::{Result, print, say},
};

pub struct Reported {
    pub text: String,
    /// One of the runs has a problem, crashed, was killed, or could not be read.
    pub fails_gate: bool,
    /// For a run that has run out of a GPU's memory: how to have `whyoom solve` look at it.
    pub next_step: Option<String>,
}

impl Reported {
    pub fn print(&self) -> Result<()> {
        print(&self.text)?;
        self.next_step.iter().try_for_each(|line| print(&format!("\n{line}\n")))
    }
}

/// For a recording that this process has made. `format` is as `--format` takes it.
pub fn report_as(host: &dyn Host, path: PathBuf, format: &str) -> Result<String> {
    let format = arguments::Format::from_str(format, true)
        .map_err(|_| "the format is text, markdown or json")?;
    report_on_recording(host, &[path], format.into()).map(|report| report.text)
}

/// For traces that have just been recorded here. Their safe edits are added to them.
pub fn report_on_recording(
    host: &dyn Host,
    traces: &[PathBuf],
    format: Format,
) -> Result<Reported> {
    let add_edits = |path: &Path, run: &mut Run| edits::add_safe_ones(host, path, run);
    report(traces, None, format, add_edits)
}

/// `prepare` is called with each run, and the path of its file, before it is reported on.
pub fn report(
    paths: &[PathBuf],
    capacity: Option<u64>,
    format: Format,
    prepare: impl Fn(&Path, &mut Run),
) -> Result<Reported> {
    let (mut summaries, mut is_incomplete) = (Vec::new(), false);
    for path in paths {
        let summarize = |trace| {
            let mut run = files::analyze(trace)?;
            prepare(path, &mut run);
            Ok(Summary::new(path, run, capacity))
        };
        let (named, has_damage) = files::map_file(path, summarize)?;
        summaries.extend(named.into_iter().map(|(name, summary)| Summary { name, ..summary }));
        is_incomplete |= has_damage;
    }
    let reported = report_on(&summaries, capacity, format);
    Ok(Reported { fails_gate: reported.fails_gate || is_incomplete, ..reported })
}

/// What a report needs of one run. It is small, so that those of a thousand ranks fit in memory.
pub struct Summary {
    file: PathBuf,
    /// The file, or in an archive, the member.
    name: PathBuf,
    digest: Digest,
    plan: Option<Plan>,
    is_worth_solving: bool,
}

impl Summary {
    pub fn new(file: &Path, run: Run, capacity: Option<u64>) -> Self {
        let (is_worth_solving, run) = (recorded::is_worth_solving(&run), Rc::new(run));
        let (digest, plan) = (run.digest.clone(), whyoom_report::find_plan(&run, capacity));
        Summary { file: file.into(), name: file.into(), digest, plan, is_worth_solving }
    }
}

pub fn report_on(runs: &[Summary], capacity: Option<u64>, format: Format) -> Reported {
    let names: Vec<_> =
        runs.iter().map(|run| run.name.file_name().unwrap_or_default().to_string_lossy()).collect();
    let named: Vec<_> = names.iter().zip(runs).map(|(name, run)| (&**name, &run.digest)).collect();
    let fails_gate =
        named.iter().any(|(_, digest)| Report::new(digest, capacity).fails_gate(digest));
    let solvable = runs.iter().find(|run| run.is_worth_solving);
    let only = runs.first().filter(|first| runs.iter().all(|run| run.file == first.file));
    let name = solvable.or(only).filter(|run| run.file.is_file()).and_then(|run| {
        recorded_command::quoted(&[files::relative(&run.file).to_str()?.into()]).ok()
    });
    let file = name.as_deref().map(|name| TraceFile { name, is_solvable: solvable.is_some() });
    let text =
        whyoom_report::render(&named, capacity, format, file, |shown| runs[shown].plan.clone());
    let next_step =
        file.filter(|it| it.is_solvable).map(|it| whyoom_report::solution::invitation(it.name));
    Reported { text, fails_gate, next_step: next_step.filter(|_| format != Format::Json) }
}

pub fn what_if(options: WhatIf) -> Result<String> {
    let gpu = options.gpu.map(|name| arguments::gpu(Some(&name), options.capacity)).transpose()?;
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
    let advisor = Advisor::new(Baseline::new(&runs, options.device).map_err(whatif::refusal)?);
    let question = Question {
        batch_size: options.batch_size,
        capacity: options.capacity.map(|size| size.0),
        gpu: gpu.map(|gpu| gpu.name.into()),
        choices: options.choices.0,
    };
    let projection = advisor.project(&question).map_err(whatif::refusal)?;
    let advice = advisor.advise(&question).map_err(whatif::refusal)?;
    let is_as_recorded = question.choices.is_empty() && question.batch_size.is_none();
    let plan =
        is_as_recorded.then(|| advisor.plan(question.gpu.as_deref(), question.capacity)).flatten();
    let plan = plan.as_ref().map(|plan| (&advisor.baseline.run.digest, plan));
    let contexts = advisor.contexts(&question);
    Ok(whatif::render(&projection, &advice, contexts.as_ref(), plan, options.output.format()))
}

/// `limit` is in percent.
pub fn diff(before: &Path, after: &Path, limit: Option<f64>) -> Result<Diff> {
    let runs = [files::only_run(before)?, files::only_run(after)?];
    let gate = limit.map(|limit| Gate::new(&runs[0].digest, &runs[1].digest, limit)).transpose()?;
    let [before, after] = runs.each_ref().map(|run| Side { run, step: None });
    Ok(Diff { gate, ..Diff::new(&before, &after).map_err(|error| error.to_string())? })
}

pub fn explain(words: &[String]) -> Result<Explanation> {
    let message = words.join(" ");
    let path = Path::new(if message.is_empty() { files::STANDARD_INPUT } else { &message });
    if path == Path::new(files::STANDARD_INPUT) && std::io::stdin().is_terminal() {
        say("paste the error, then press Ctrl-D.");
    }
    let looks_like_a_path = !message.contains(' ') && message.contains(['.', '/']);
    match path == Path::new(files::STANDARD_INPUT) || path.exists() || looks_like_a_path {
        true => Explanation::new(&text::decode(&files::read_end_of_log(path)?)),
        false => Explanation::new(&message),
    }
    .map_err(|error| error.to_string())
}
