//! `whyoom rehearse`: like `whyoom run`, but on a virtual GPU and in a sandbox.

use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
};

use whyoom_report::sandbox;
use whyoom_trace::{Bytes, Trace};

use crate::{
    arguments::{self, Card, Rehearse, Steps},
    demand, files,
    host::Host,
    launch::{Recording, VirtualGpu, kills_for_memory},
    program::Program,
    run_report::RunReport,
    terminal::{Result, say},
    trace_names,
    trial::Trial,
};

impl Card {
    /// Fails, with the reason, if a rehearsal on this card is not possible here.
    pub fn virtual_gpu(&self, host: &dyn Host) -> Result<VirtualGpu> {
        if self.gpu.is_none() && self.capacity.is_none() {
            return Err("name the card, as in --gpu T4; `whyoom gpus` lists them".into());
        }
        let gpu = VirtualGpu {
            capacity: self.capacity.map(|size| size.0),
            context: self.context.map(|size| size.0),
            ..VirtualGpu::of(arguments::gpu(self.gpu.as_deref(), self.capacity)?)
        };
        gpu.check(host).map(|()| gpu)
    }
}

impl Rehearse {
    /// A run of `command` with these options.
    pub fn trial(&self, gpu: VirtualGpu, command: Vec<OsString>) -> Trial {
        let recording = Recording {
            steps: if let Some(Steps::Count(count)) = self.steps { Some(count) } else { None },
            ends_when_settled: self.steps.is_none(),
            remedies: self.remedies.with.clone(),
            ..Recording::default()
        };
        let virtual_gpu = Some(VirtualGpu { count: self.gpus, ..gpu });
        Trial { command, recording, virtual_gpu, rules: self.isolation.rules(), is_quiet: false }
    }
}

/// Returns the program's exit status, or the negated number of the signal that killed it.
pub fn rehearse(host: &dyn Host, options: Rehearse) -> Result<i64> {
    let gpu = options.card.virtual_gpu(host)?;
    let Program { command, name } = Program::find(host, &options.program)?;
    let output = options.output.clone().unwrap_or_else(|| format!("{name}.virtual.whyoom").into());
    files::refuse_other_kind(&output, "whyoom", &[options.program[0].clone().into()])?;
    files::check_writable(&output)?;
    let writes = match options.isolation.no_sandbox {
        true => "with no sandbox, the program can save them over real ones",
        false => "what the program writes is discarded",
    };
    say(&format!(
        "rehearsing on a virtual {} of {}. Losses and weights will mean nothing, and {writes}.",
        gpu.model.name,
        Bytes(gpu.capacity())
    ));
    let (kills, trial) = (kills_for_memory(), options.trial(gpu, command));
    let mut tried = trial.run(host)?;
    let kernel_killed_one = kills_for_memory() > kills;
    // With no sandbox, a second run would repeat the program's effects, and get to more of them.
    if !options.isolation.no_sandbox {
        demand::complete(host, &trial, &mut tried)?;
    }
    let mut paths = Vec::new();
    if tried.traces.is_empty() {
        sandbox::obstacles(&tried.sandbox, tried.status != 0)
            .iter()
            .for_each(|obstacle| say(obstacle));
    } else {
        paths = write_job(&tried.traces, &output, options.output.is_some())?;
    }
    RunReport::new(host, paths, kernel_killed_one).print();
    Ok(tried.status)
}

/// Saves a rehearsal's traces, and returns their paths.
pub fn write_job(
    traces: &[(String, Trace)],
    wanted: &Path,
    overwrite: bool,
) -> Result<Vec<PathBuf>> {
    let job = job_name(wanted, overwrite).map_err(|error| files::io_problem(wanted, &error))?;
    let write = |(suffix, trace): &(String, Trace)| {
        let path = trace_names::with_suffix(&job, suffix);
        files::write(&path, &trace.to_bytes(), &[]).map(|()| path)
    };
    traces.iter().map(write).collect()
}

/// The name to save the rehearsal's traces under. With `overwrite`, it is `wanted`, and an earlier
/// job's traces are removed. Otherwise it is a name like `wanted` that no job has.
fn job_name(wanted: &Path, overwrite: bool) -> io::Result<PathBuf> {
    let wanted = std::path::absolute(wanted)?;
    if overwrite {
        return trace_names::remove_earlier_run(&wanted, None).map(|()| wanted);
    }
    let job = trace_names::claim_for_job(&wanted, None)?;
    // A job of several ranks writes nothing under the bare name.
    fs::remove_file(&job)?;
    Ok(job)
}
