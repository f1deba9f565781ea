//! A trace's file, for someone who follows it.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    rc::Rc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use whyoom_model::{follow::Follower, run::Run};
use whyoom_trace::{MAGIC, limits};

use crate::{
    files,
    terminal::{Result, say},
    trace_names,
};

/// A job that was started in the same breath has made its file by then.
const WAIT_FOR_FILE: Duration = Duration::from_secs(10);
/// Where the recorder's lock cannot be seen, as from another machine, a file counts as being written
/// for this long after it last changed.
const QUIET_WITHOUT_LOCK: Duration = Duration::from_secs(10);

pub struct Source {
    pub path: PathBuf,
    /// The file's length and its time of change, as they last were.
    stamp: Option<(u64, SystemTime)>,
    changed: Option<Instant>,
    has_been_locked: bool,
}

impl Source {
    pub fn new(path: PathBuf) -> Self {
        Source { path, stamp: None, changed: None, has_been_locked: false }
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// How long ago the file last changed, as far as [`Source::is_written`] has seen.
    pub fn quiet_for(&self) -> Duration {
        self.changed.map_or(Duration::MAX, |changed| changed.elapsed())
    }

    /// Whether a recorder may still add to it. Ask before reading: a file that is read afterwards
    /// has all that a recorder which has gone ever wrote.
    pub fn is_written(&mut self) -> bool {
        let is_locked = trace_names::is_being_written(&self.path);
        let stamp = fs::metadata(&self.path).and_then(|it| Ok((it.len(), it.modified()?))).ok();
        // Two machines' clocks may differ, so the file's own time counts only at the first look.
        if let Some((_, modified)) = stamp.filter(|_| stamp != self.stamp) {
            let age = self
                .stamp
                .map_or_else(|| modified.elapsed().unwrap_or_default(), |_| Duration::ZERO);
            (self.stamp, self.changed) = (stamp, Instant::now().checked_sub(age));
        }
        self.has_been_locked |= is_locked;
        is_locked || (!self.has_been_locked && self.quiet_for() < QUIET_WITHOUT_LOCK)
    }

    /// The bytes from `offset` on. It refuses any file but a trace, also one that is put in its place.
    pub fn read_from(&self, offset: u64) -> Result<Vec<u8>> {
        let read = || {
            let (mut file, mut start, mut bytes) =
                (File::open(&self.path)?, Vec::new(), Vec::new());
            (&file).take(MAGIC.len() as u64).read_to_end(&mut start)?;
            if start == MAGIC && offset <= limits::FILE_BYTES as u64 {
                file.seek(SeekFrom::Start(offset))?;
                file.take(limits::FILE_BYTES as u64 + 1 - offset).read_to_end(&mut bytes)?;
            }
            io::Result::Ok(MAGIC.starts_with(&start).then_some(bytes))
        };
        // Opening a pipe would wait for a writer, and reading it would take the bytes from others.
        let is_special = self.path.exists() && !self.path.is_file() && !self.path.is_dir();
        match if is_special { Ok(None) } else { read() } {
            Ok(Some(bytes)) => Ok(bytes),
            Ok(None) => Err(files::about(
                &self.path,
                "only a .whyoom file on a disk can be followed; read this one with `whyoom report`",
            )),
            Err(error) => Err(files::io_problem(&self.path, &error)),
        }
    }

    /// Fails unless the file is there, and is a trace or still empty.
    pub fn check(&self) -> Result<()> {
        self.read_from(u64::MAX).map(drop)
    }

    /// Gives `follower` what is new in the file, and returns the run so far.
    pub fn update(&mut self, follower: &mut Follower) -> Result<Option<Rc<Run>>> {
        let is_written = self.is_written();
        let about = |error| files::about(&self.path, error);
        while !follower.take(&self.read_from(follower.wanted_from() as u64)?).map_err(about)? {}
        follower.run(is_written, &mut |_| {}).map_err(about)
    }
}

/// The traces that `names` stand for now. The name of a job, such as `job.whyoom`, stands for its
/// ranks' traces, unless it is a trace itself.
pub fn traces_of(names: &[PathBuf]) -> Vec<PathBuf> {
    let mut all: Vec<PathBuf> = Vec::new();
    for name in names {
        let is_empty = !fs::metadata(name).is_ok_and(|file| file.len() > 0 || !file.is_file());
        let job = std::path::absolute(name).ok().filter(|_| is_empty);
        let mut members = job.map(|job| trace_names::of_job(&job)).unwrap_or_default();
        members.sort_by_key(|(path, rank)| (*rank, path.clone()));
        let own = (members.is_empty() && name.exists()).then(|| name.clone());
        all.extend(own.into_iter().chain(members.into_iter().map(|(path, _)| path)));
    }
    all
}

/// Returns once each of the names stands for a file that can be followed.
pub fn wait_for(names: &[PathBuf]) -> Result<()> {
    let start = Instant::now();
    for name in names {
        let traces = || traces_of(std::slice::from_ref(name));
        if traces().is_empty() && name != Path::new(files::STANDARD_INPUT) {
            say(&format!("waiting for {}.", name.display()));
            while traces().is_empty() && start.elapsed() < WAIT_FOR_FILE {
                thread::sleep(Duration::from_millis(100));
            }
        }
        let first = traces().pop().unwrap_or(name.clone());
        Source::new(first).check()?;
    }
    Ok(())
}
