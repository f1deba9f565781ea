//! The second route: Landlock denies every write outside the scratch copy. It needs no privilege.
//!
//! Landlock does not cover modes, owners, times or attributes, nor `truncate` before Linux 6.2, and
//! it knows the network only by ports. The keeper decides on those.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use landlock::{
    ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus,
    path_beneath_rules,
};

use super::{devices, during};
use crate::{Rules, folder::Folder};

/// Landlock allows writes here. Other programs' files lie in these too, so the keeper allows only
/// the program's own.
const SHARED: [&str; 4] = ["/dev/shm", "/dev/pts", "/dev/ptmx", "/proc"];
const STANDARD_STREAMS: [&str; 2] = ["/dev/stdout", "/dev/stderr"];

pub fn restrict(folder: &Folder, rules: &Rules) -> io::Result<()> {
    let streams = STANDARD_STREAMS.iter().filter_map(|it| fs::canonicalize(it).ok());
    let writable = [folder.view(), folder.outbox()].into_iter().chain(devices(rules));
    let writable = writable.chain(SHARED.map(PathBuf::from)).chain(streams);
    // A device, such as a GPU, takes commands even if it is opened only to be read.
    let top = fs::read_dir("/")?.flatten().map(|entry| entry.path());
    let readable = top.filter(|it| {
        it.canonicalize().is_ok_and(|it| it != Path::new("/dev") && it.parent().is_some())
    });
    let restrict = || -> Result<_, RulesetError> {
        let all = AccessFs::from_write(ABI::V3) | AccessFs::ReadFile;
        let ruleset = Ruleset::default().handle_access(all)?.create()?;
        let ruleset = ruleset.add_rules(path_beneath_rules(readable, AccessFs::ReadFile))?;
        ruleset.add_rules(path_beneath_rules(writable, all))?.restrict_self()
    };
    match restrict().map_err(during("Landlock is refused"))?.ruleset {
        RulesetStatus::NotEnforced => Err(io::Error::other("the kernel has no Landlock")),
        _ => Ok(()),
    }
}
