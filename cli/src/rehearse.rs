//! `whyoom rehearse`: `run`, on a virtual GPU and in a sandbox.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use whyoom_projection::gpus::NCCL_IN_CONTEXTS;
use whyoom_report::sandbox;
use whyoom_trace::Bytes;

use crate::{
    arguments::{Rehearse, Steps},
    files,
    host::{Host, Recording},
    program::Program,
    run_report::RunReport,
    terminal::{Result, say},
    trial::Trial,
};

/// torch is built for no more in one machine. A larger job is taken to have nodes of eight.
const MOST_IN_A_NODE: u32 = 16;
const USUAL_NODE: u32 = 8;

impl Rehearse {
    pub fn capacity(&self) -> u64 {
        self.capacity.map_or(self.gpu.capacity, |size| size.0)
    }

    pub fn context(&self) -> u64 {
        self.context.map_or(self.gpu.context, |size| size.0)
    }

    pub fn check(&self, host: &dyn Host) -> Result<()> {
        if let Some(obstacle) = host.why_not_rehearse()? {
            return Err(format!("cannot rehearse: {obstacle}"));
        }
        match self.context() < self.capacity() {
            true => Ok(()),
            false => Err(format!(
                "a context of {} leaves nothing of {}; lower --context",
                Bytes(self.context()),
                Bytes(self.capacity())
            )),
        }
    }

    pub fn trial(&self, command: Vec<OsString>) -> Trial {
        let nccl = if self.context.is_some() { 0 } else { NCCL_IN_CONTEXTS * self.context() };
        let devices = if self.gpus > MOST_IN_A_NODE { USUAL_NODE } else { self.gpus };
        let numbers = [
            ("DEVICES", devices.into()),
            ("CAPACITY", self.capacity()),
            ("CONTEXT", self.context()),
            ("NCCL", nccl),
        ];
        let variables = (numbers.into_iter())
            .map(|(name, number)| (format!("WHYOOM_GPU_{name}"), number.to_string()))
            .chain([("WHYOOM_GPU".into(), self.gpu.name.into())]);
        let recording = Recording {
            steps: if let Some(Steps::Count(count)) = self.steps { Some(count) } else { None },
            settles: self.steps.is_none(),
            virtual_gpu: Some(variables.collect()),
            ..Recording::default()
        };
        Trial { command, recording, rules: self.isolation.rules(), is_quiet: false }
    }
}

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
    let kills = host.kills_for_memory()?;
    let tried = options.trial(command).run(host)?;
    let kernel_killed_one = host.kills_for_memory()? > kills;
    let mut paths = Vec::new();
    if tried.traces.is_empty() {
        sandbox::obstacles(&tried.sandbox, tried.status != 0)
            .iter()
            .for_each(|obstacle| say(obstacle));
    } else {
        let job = host.make_room(&output, options.output.is_some())?;
        for (suffix, trace) in &tried.traces {
            let path = with_suffix(&job, suffix);
            files::write(&path, &trace.to_bytes(), &[])?;
            paths.push(path);
        }
    }
    RunReport::new(host, paths, kernel_killed_one).print();
    Ok(tried.status)
}

/// `job.rank0.whyoom`, of `job.whyoom` and `.rank0`.
fn with_suffix(job: &Path, suffix: &str) -> PathBuf {
    let mut name = job.file_stem().unwrap_or_default().to_owned();
    name.push(suffix);
    job.extension().into_iter().for_each(|ending| name.extend([".".as_ref(), ending]));
    job.with_file_name(name)
}
