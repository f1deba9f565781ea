//! Version 1's records of how a run began and ended. Its digests have them too.

use serde::Deserialize;

use crate::{self as now, File, Name, Origin, Secret, Text};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Environment {
    origin: Origin,
    whyoom: Text,
    python: Text,
    torch: Text,
    cuda: Text,
    platform: Text,
    command: Vec<String>,
    allocator_settings: Text,
    capacity: Option<u64>,
    private: Vec<Secret>,
}

#[derive(Deserialize)]
pub enum Ending {
    Finished,
    Exception(Name),
    OutOfMemory,
    Interrupted,
}

impl From<Environment> for now::Environment {
    fn from(old: Environment) -> Self {
        let mut command = old.command.into_iter();
        now::Environment {
            whyoom: old.whyoom,
            python: old.python,
            torch: old.torch,
            cuda: old.cuda,
            platform: old.platform,
            script: File(command.next().unwrap_or_default()),
            arguments: command.map(Secret).collect(),
            allocator_settings: old.allocator_settings,
            capacity: old.capacity,
            private: old.private,
            ..now::Environment::of(old.origin)
        }
    }
}

impl From<Ending> for now::End {
    fn from(old: Ending) -> Self {
        match old {
            Ending::Finished => now::Ending::Finished.into(),
            Ending::Exception(exception) => now::End { ending: now::Ending::Exception, exception },
            Ending::OutOfMemory => now::Ending::OutOfMemory.into(),
            Ending::Interrupted => now::Ending::Interrupted.into(),
        }
    }
}
