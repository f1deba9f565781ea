//! `whyoom rehearse`: `run`, on a virtual GPU.

use whyoom_projection::gpus::NCCL_IN_CONTEXTS;
use whyoom_trace::Bytes;

use crate::{
    arguments::{Rehearse, Run, Steps},
    host::{Host, Rehearsal},
    run,
    terminal::{Result, say},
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

    pub fn into_run(self) -> (Run, Option<Rehearsal>) {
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
            .chain([("WHYOOM_GPU".into(), self.gpu.name.into())])
            .collect();
        let steps = if let Some(Steps::Count(count)) = self.steps { Some(count) } else { None };
        let run = Run { output: self.output, capacity: None, steps, program: self.program };
        (run, Some(Rehearsal { settles: self.steps.is_none(), variables }))
    }
}

pub fn rehearse(host: &dyn Host, options: Rehearse) -> Result<i64> {
    options.check(host)?;
    say(&format!(
        "rehearsing on a virtual {} of {}. Losses and weights will mean nothing, and are not saved.",
        options.gpu.name,
        Bytes(options.capacity())
    ));
    let (run, rehearsal) = options.into_run();
    run::run(host, run, rehearsal)
}
