//! `whyoom rehearse`: like `whyoom run`, but on a virtual GPU and in a sandbox.

use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
};

use whyoom_report::sandbox;
use whyoom_trace::Bytes;

use crate::{
    arguments::{Rehearse, Steps},
    files,
    host::Host,
    launch::{Recording, VirtualGpu, kills_for_memory, trace_names},
    program::Program,
    run_report::RunReport,
    terminal::{Result, say},
    trial::Trial,
};

impl Rehearse {
    fn virtual_gpu(&self) -> VirtualGpu {
        VirtualGpu {
            model: self.gpu,
            count: self.gpus,
            capacity: self.capacity.map(|size| size.0),
            context: self.context.map(|size| size.0),
        }
    }

    /// The memory of each virtual GPU, in bytes.
    pub fn capacity(&self) -> u64 {
        self.virtual_gpu().capacity()
    }

    /// Fails, with the reason, if this rehearsal is not possible here.
    pub fn check(&self, host: &dyn Host) -> Result<()> {
        self.virtual_gpu().check(host)
    }

    /// A run of `command` with these options.
    pub fn trial(&self, command: Vec<OsString>) -> Trial {
        let recording = Recording {
            steps: if let Some(Steps::Count(count)) = self.steps { Some(count) } else { None },
            ends_when_settled: self.steps.is_none(),
            ..Recording::default()
        };
        let (virtual_gpu, rules) = (Some(self.virtual_gpu()), self.isolation.rules());
        Trial { command, recording, virtual_gpu, rules, is_quiet: false }
    }
}

/// Returns the program's exit status, or the negated number of the signal that killed it.
pub fn rehearse(host: &dyn Host, options: Rehearse) -> Result<i64> {
    options.check(host)?;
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
        options.gpu.name,
        Bytes(options.capacity())
    ));
    let kills = kills_for_memory();
    let tried = options.trial(command).run(host)?;
    let kernel_killed_one = kills_for_memory() > kills;
    let mut paths = Vec::new();
    if tried.traces.is_empty() {
        sandbox::obstacles(&tried.sandbox, tried.status != 0)
            .iter()
            .for_each(|obstacle| say(obstacle));
    } else {
        let job = job_name(&output, options.output.is_some())
            .map_err(|error| files::io_problem(&output, &error))?;
        for (suffix, trace) in &tried.traces {
            let path = trace_names::with_suffix(&job, suffix);
            files::write(&path, &trace.to_bytes(), &[])?;
            paths.push(path);
        }
    }
    RunReport::new(host, paths, kernel_killed_one).print();
    Ok(tried.status)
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
