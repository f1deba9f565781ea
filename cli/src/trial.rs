//! One recorded run in the sandbox. `rehearse`, `solve`, `fit` and `fix --verify` are made of these.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use whyoom_model::run::Run;
use whyoom_sandbox::{Error, Finished, Program, Route, Rules};
use whyoom_trace::{Confinement, Ending, Fact, Listing, Remark, RemarkKind, Sandbox, Trace, text};

use crate::{
    arguments::Isolation,
    files,
    host::Host,
    launch::{Recording, Request, VirtualGpu},
    terminal::Result,
};

/// A trace lists at most this many written files, and as many of each other effect in the sandbox.
const MOST_LISTED: usize = 50;
/// Names in the sandbox's outbox, which is the one folder that can be read after the run.
const TRACES: &str = "recorded";
const STEM: &str = "trial";
const OUTPUT: &str = "output";
const ERRORS: &str = "errors";
/// `whyoom._launch.results` or `whyoom._survey` writes this one.
const OBSERVATIONS: &str = "observations";
/// This many of a failed program's last lines are shown, which is enough for most tracebacks.
const LAST_LINES: usize = 20;

#[derive(Clone)]
pub struct Trial {
    /// The path of an executable, and then its arguments.
    pub command: Vec<OsString>,
    pub recording: Recording,
    /// With none, the program runs on the machine's own devices.
    pub virtual_gpu: Option<VirtualGpu>,
    pub rules: Rules,
    /// The program's output is kept for [`Tried`], and not shown.
    pub is_quiet: bool,
}

/// What a [`Trial`] has left.
pub struct Tried {
    /// The program's exit status, or the negated number of the signal that killed it.
    pub status: i64,
    /// A signal that asked whyoom itself to end.
    pub interruption: Option<i64>,
    pub duration: Duration,
    pub sandbox: Sandbox,
    /// Each with the part of its name that tells a job's traces apart, such as `.rank0`.
    pub traces: Vec<(String, Trace)>,
    /// The standard output and standard error of a quiet trial.
    pub output: String,
    pub errors: String,
    /// The program's results or its survey, if the [`Recording`] asked for one.
    pub observations: String,
}

impl Isolation {
    pub fn rules(&self) -> Rules {
        Rules { is_unconfined: self.no_sandbox, allows_network: self.network, ..Rules::default() }
    }
}

impl Trial {
    fn environment(
        &self,
        host: &dyn Host,
        outbox: &Path,
    ) -> io::Result<BTreeMap<OsString, OsString>> {
        let trace = outbox.join(TRACES).join(STEM).with_extension("whyoom");
        let mut request = Request::new(&trace, outbox, self.recording.clone());
        request.is_sandboxed = !self.rules.is_unconfined;
        if self.virtual_gpu.is_some() {
            let package = host.package().map_err(io::Error::other)?;
            request.preload = Some(VirtualGpu::link_libraries(&package, outbox)?);
        }
        let mut variables = request.environment(host).map_err(io::Error::other)?;
        // Compiled modules would be discarded, and would crowd the report's list of written files.
        variables.insert("PYTHONDONTWRITEBYTECODE".into(), "1".into());
        if self.recording.lists_results || self.recording.surveys {
            // The order of a set of strings must be the same in the runs that are compared.
            variables.entry("PYTHONHASHSEED".into()).or_insert("0".into());
        }
        if let Some((gpu, preload)) = self.virtual_gpu.zip(request.preload) {
            gpu.add_to(&mut variables, &preload, outbox);
        }
        Ok(variables)
    }

    pub fn run(&self, host: &dyn Host) -> Result<Tried> {
        let program = |outbox: &Path| {
            fs::create_dir(outbox.join(TRACES))?;
            Ok(Program {
                command: self.command.clone(),
                variables: self.environment(host, outbox)?,
                logs: self.is_quiet.then(|| [OUTPUT, ERRORS].map(|name| outbox.join(name))),
            })
        };
        let started = Instant::now();
        let finished = whyoom_sandbox::run(&self.rules, program).map_err(|error| match error {
            Error::Unavailable(why) => format!(
                "nothing was run, since there is no sandbox here ({why}). With --no-sandbox, the program runs, and can change your files and use the network"
            ),
            Error::Failed(error) => format!("the command could not be run ({error}); check it"),
        })?;
        let (outbox, sandbox) = (finished.outbox(), summarize(&finished, &self.rules));
        let copy = finished.copy_prefix().to_string_lossy().into_owned();
        let read = |name: &str| {
            text::decode(&fs::read(outbox.join(name)).unwrap_or_default()).replace(&copy, "")
        };
        let mut traces = read_traces(&outbox.join(TRACES));
        let is_out_of_time = self.rules.time_limit.is_some_and(|limit| started.elapsed() >= limit);
        for (_, trace) in &mut traces {
            if is_out_of_time {
                mark_out_of_time(trace);
            }
            self.virtual_gpu.iter().for_each(|gpu| restore_capacity(trace, gpu));
            trace.remove_from_paths(&copy);
            trace.facts.push(Fact::Sandbox(sandbox.clone()));
        }
        let is_excused = traces.iter_mut().any(|(_, trace)| excuse_failure_after_short_loop(trace));
        Ok(Tried {
            status: if is_excused || is_out_of_time { 0 } else { finished.status.into() },
            interruption: finished.interruption.map(Into::into),
            duration: started.elapsed(),
            sandbox,
            traces,
            output: read(OUTPUT),
            errors: read(ERRORS),
            observations: read(OBSERVATIONS),
        })
    }
}

/// A program may fail only because the rehearsal cut a loop short, as when it expects a prediction
/// for each row. So such a failure ends the rehearsal, and is not held against the program.
fn excuse_failure_after_short_loop(trace: &mut Trace) -> bool {
    let has_remark =
        |kind| trace.facts.iter().any(|it| matches!(it, Fact::Remark(it) if it.kind == kind));
    if !has_remark(RemarkKind::ShortLoopEnded) || has_remark(RemarkKind::Refused) {
        return false;
    }
    let end = trace.facts.iter_mut().rev().find_map(|fact| match fact {
        Fact::End(end) => Some(end),
        _ => None,
    });
    let Some(end) = end.filter(|end| end.ending == Ending::Exception) else { return false };
    end.ending = Ending::Finished;
    let remark = Remark { kind: RemarkKind::FailedAfterShortLoop, ..Remark::default() };
    trace.facts.push(Fact::Remark(remark));
    true
}

/// The signal that ended the run was whyoom's, and is no news about the program.
fn mark_out_of_time(trace: &mut Trace) {
    trace.facts.retain(|fact| !matches!(fact, Fact::End(_)));
    let remark = Remark { kind: RemarkKind::OutOfTime, ..Remark::default() };
    trace.facts.extend([Fact::Remark(remark), Fact::End(Ending::Finished.into())]);
}

/// A card with no limit may have grown by the time that it was recorded.
fn restore_capacity(trace: &mut Trace, gpu: &VirtualGpu) {
    for fact in trace.facts.iter_mut().filter(|_| gpu.is_unlimited) {
        if let Fact::Gpu(recorded) = fact {
            recorded.capacity = gpu.capacity();
        }
    }
}

pub fn ran_out(run: &Run) -> bool {
    run.digest.ending.as_ref().is_some_and(|end| end.ending == Ending::OutOfMemory)
}

impl Tried {
    /// Of several processes' runs, the one that ran out of memory, or else has the highest peak.
    pub fn main_run(&self) -> Result<Option<Run>> {
        Ok(self.indexed_main_run()?.map(|(_, run)| run))
    }

    /// The same, with the index of its trace.
    pub fn indexed_main_run(&self) -> Result<Option<(usize, Run)>> {
        let peak = |run: &Run| {
            run.digest.devices.iter().map(|one| (!one.device.is_host(), one.peak_allocated)).max()
        };
        let runs = self.traces.iter().map(|(_, trace)| files::analyze(trace.clone()));
        let runs = runs.collect::<whyoom_trace::Result<Vec<_>>>().map_err(|it| it.to_string())?;
        Ok(runs.into_iter().enumerate().max_by_key(|(_, run)| (ran_out(run), peak(run))))
    }

    /// For a quiet run that failed: its last lines, and what the sandbox kept it from.
    pub fn last_words(&self) -> String {
        let said = if self.errors.trim().is_empty() { &self.output } else { &self.errors };
        let mut lines: Vec<String> =
            said.lines().rev().take(LAST_LINES).map(text::printable).collect();
        lines.reverse();
        lines.extend(
            whyoom_report::sandbox::obstacles(&self.sandbox, true)
                .iter()
                .map(|it| text::printable(it)),
        );
        lines.join("\n") + "\n"
    }
}

fn read_traces(folder: &Path) -> Vec<(String, Trace)> {
    let read = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let suffix = name.strip_prefix(STEM)?.strip_suffix(".whyoom")?.to_owned();
        entry.file_type().ok().filter(fs::FileType::is_file)?;
        Some((suffix, Trace::parse(fs::read(entry.path()).ok()?).ok()?))
    };
    let mut traces: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(read).collect();
    traces.sort_by(|one, other| one.0.cmp(&other.0));
    traces
}

fn summarize(finished: &Finished, rules: &Rules) -> Sandbox {
    let (effects, here) = (&finished.effects, env::current_dir().unwrap_or_default());
    // The program's own files come first, and by their short names.
    let listing = |all: &BTreeSet<String>| {
        let short = |path: &String| {
            PathBuf::from(Path::new(path).strip_prefix(&here).unwrap_or(path.as_ref()))
        };
        let mut names: Vec<PathBuf> = all.iter().map(short).collect();
        names.sort_by_key(|name| name.is_absolute());
        let first = names.iter().take(MOST_LISTED).map(|name| (&*name.to_string_lossy()).into());
        Listing { count: all.len() as u64, first: first.collect() }
    };
    Sandbox {
        confinement: match finished.route {
            Route::Overlay => Confinement::Overlay,
            Route::Landlock => Confinement::ScratchCopy,
            Route::Unconfined => Confinement::None,
        },
        had_network: rules.allows_network,
        written: listing(&effects.written),
        removed: listing(&effects.removed),
        denied: listing(&effects.denied),
        unreachable: listing(&effects.unreachable),
        refused_uploads: listing(&effects.refused_by_gateway),
        filled_disk: effects.filled_disk,
        left_processes: effects.left_processes,
    }
}

/// The line of `whyoom doctor` that says which kind of sandbox works here.
pub fn describe_route() -> String {
    let route = match whyoom_sandbox::route() {
        Ok(Route::Overlay) => "namespaces and overlays: a rehearsal writes anywhere, and all is discarded".into(),
        Ok(_) => "Landlock and a scratch copy: a rehearsal writes under its working and home folders, and other writes are denied".into(),
        Err(Error::Unavailable(why)) => format!("none ({why}): a rehearsal needs --no-sandbox"),
        Err(Error::Failed(error)) => format!("unknown ({error})"),
    };
    format!("Sandbox   {route}")
}
