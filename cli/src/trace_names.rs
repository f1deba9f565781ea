//! Names for traces: `job.whyoom`, and beside it `job.rank3.whyoom` or `job.process4711.whyoom`.
//!
//! A function that claims a name creates the file too, so that two processes never get the same.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use regex_lite::Regex;

use crate::rank::Rank;

/// `job.whyoom` with the suffix `.rank0` is `job.rank0.whyoom`.
pub fn with_suffix(job: &Path, suffix: &str) -> PathBuf {
    let mut name = job.file_stem().unwrap_or_default().to_owned();
    name.push(suffix);
    job.extension().into_iter().for_each(|ending| name.extend([".".as_ref(), ending]));
    job.with_file_name(name)
}

/// The trace of one rank. With no rank, or if the user has put the rank in the name, it is `job`.
pub fn of_rank(job: &Path, rank: Option<Rank>) -> PathBuf {
    let Some(Rank { index, .. }) = rank else { return job.into() };
    let names_it = Regex::new(&format!(r"rank[-_]?0*{index}(\D|$)")).expect("a fixed pattern");
    match names_it.is_match(&job.file_name().unwrap_or_default().to_string_lossy()) {
        true => job.into(),
        false => with_suffix(job, &format!(".rank{index}")),
    }
}

/// Returns false if the file exists already. Of two processes that try at once, only one gets true.
pub(super) fn create(path: &Path) -> io::Result<bool> {
    match File::create_new(path) {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error),
    }
}

/// The first of `run.whyoom`, `run-2.whyoom`, `run-3.whyoom` and so on that `take` accepts.
fn first_taken(wanted: &Path, take: impl Fn(&Path) -> io::Result<bool>) -> io::Result<PathBuf> {
    let (mut name, mut number) = (wanted.to_owned(), 1);
    while !take(&name)? {
        number += 1;
        name = with_suffix(wanted, &format!("-{number}"));
    }
    Ok(name)
}

/// Claims `wanted`, or if that exists, the same name with a number.
pub fn claim(wanted: &Path) -> io::Result<PathBuf> {
    first_taken(wanted, create)
}

/// Claims a name with this process's id in it.
pub fn claim_for_process(job: &Path) -> io::Result<PathBuf> {
    claim(&with_suffix(job, &format!(".process{}", std::process::id())))
}

/// Finds a name like `wanted` that no earlier job has, and claims this rank's trace under it. Ranks
/// that start together all get the same name.
pub(crate) fn claim_for_job(wanted: &Path, rank: Option<Rank>) -> io::Result<PathBuf> {
    first_taken(wanted, |job| {
        let others = of_job(job);
        if rank.is_none() {
            return Ok(others.is_empty() && create(job)?);
        }
        // Another rank of this job has an empty trace so far, or is still writing it.
        let mut with_contents =
            others.iter().filter(|(path, _)| fs::metadata(path).is_ok_and(|file| file.len() > 0));
        let is_this_job = with_contents.next().is_none_or(|(path, _)| is_being_written(path));
        Ok(is_this_job && !job.exists() && create(&of_rank(job, rank))?)
    })
}

/// The existing traces of a job's processes, each with its rank if its name has one.
pub(crate) fn of_job(job: &Path) -> Vec<(PathBuf, Option<u32>)> {
    let suffix = Regex::new(r"^\.(?:rank(\d+)|process\d+)(?:-\d+)?$").expect("a fixed pattern");
    let stem = job.file_stem().unwrap_or_default().to_string_lossy();
    let ending = job.extension().map(|it| format!(".{}", it.display())).unwrap_or_default();
    let member = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        let found = suffix.captures(name.strip_prefix(&*stem)?.strip_suffix(&ending)?)?;
        Some((entry.path(), found.get(1).and_then(|rank| rank.as_str().parse().ok())))
    };
    let entries = job.parent().and_then(|folder| fs::read_dir(folder).ok());
    entries.into_iter().flatten().flatten().filter_map(member).collect()
}

/// The recorder locks a trace while it writes it, on file systems that have locks.
pub(crate) fn is_being_written(path: &Path) -> bool {
    let is_locked = |file: File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    path.is_file() && File::open(path).is_ok_and(is_locked)
}

/// Removes the traces that an earlier job of this name has left. A rank leaves the traces of its
/// fellow ranks alone, since those may have started already.
pub(crate) fn remove_earlier_run(job: &Path, own: Option<Rank>) -> io::Result<()> {
    let is_fellow = |rank: Option<u32>| match (own, rank) {
        (Some(own), Some(rank)) => rank != own.index && own.world_size.is_none_or(|all| rank < all),
        _ => false,
    };
    // Without a rank, this process overwrites `job` itself.
    for (path, rank) in of_job(job).into_iter().chain(own.map(|_| (job.into(), None))) {
        if !is_fellow(rank) && path.is_file() && !is_being_written(&path) {
            match fs::remove_file(path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(index: u32) -> Option<Rank> {
        Some(Rank { index, world_size: Some(2) })
    }

    #[test]
    fn a_rank_is_added_to_a_name_unless_the_name_has_it() {
        let name = |job: &str, index| of_rank(job.as_ref(), rank(index));
        assert_eq!(name("job.whyoom", 1), Path::new("job.rank1.whyoom"));
        assert_eq!(name("job_rank-01.whyoom", 1), Path::new("job_rank-01.whyoom"));
        assert_eq!(name("rank10.whyoom", 1), Path::new("rank10.rank1.whyoom"));
    }

    #[test]
    fn ranks_that_start_together_share_a_name_that_no_earlier_job_has() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("job.rank5.whyoom"), "of an earlier run").unwrap();
        let claim = |rank| claim_for_job(&folder.path().join("job.whyoom"), rank).unwrap();
        let expected = ["job-2.whyoom", "job-2.whyoom", "job-3.whyoom"];
        assert_eq!([rank(0), rank(1), None].map(claim), expected.map(|it| folder.path().join(it)));
    }

    #[test]
    fn a_rank_removes_an_earlier_run_but_for_the_traces_of_its_fellows() {
        let folder = tempfile::tempdir().unwrap();
        let suffixes = ["", ".rank0", ".rank1", ".rank2", ".process7-2", ".notes"];
        let path = |suffix| with_suffix(&folder.path().join("job.whyoom"), suffix);
        suffixes.into_iter().for_each(|suffix| fs::write(path(suffix), "old").unwrap());
        remove_earlier_run(&path(""), rank(0)).unwrap();
        let left: Vec<_> = suffixes.into_iter().filter(|suffix| path(suffix).exists()).collect();
        assert_eq!(left, [".rank1", ".notes"]);
    }
}
