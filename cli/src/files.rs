//! Reading traces, and writing files whole or not at all.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use indicatif::{ProgressBar, ProgressStyle};
use whyoom_model::run::Run;
use whyoom_trace::{Fact, MAGIC, Trace, import, limits, text};

use crate::terminal::{Result, say};

pub const STANDARD_INPUT: &str = "-";
/// From this many events, analysis takes long enough to show a bar.
const MANY_EVENTS: u64 = 10_000_000;

/// An error message about a file.
pub fn about(path: &Path, problem: impl std::fmt::Display) -> String {
    format!("{}: {problem}", path.display())
}

/// An error message for a failed read or write, with what to do about it.
pub fn io_problem(path: &Path, error: &io::Error) -> String {
    about(
        path,
        match error.kind() {
            io::ErrorKind::NotFound => "no such file or folder; check the path".into(),
            io::ErrorKind::IsADirectory => "this is a folder; name a file".into(),
            io::ErrorKind::PermissionDenied => {
                "permission denied; choose a place that you may use".into()
            }
            _ => format!("{error}; check the path and the disk"),
        },
    )
}

/// Reads a file, or standard input for `-`. It stops one byte past `limit`, so that the caller can
/// tell that the file is too large.
pub fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let read = |source: &mut dyn Read| {
        let mut bytes = Vec::new();
        source.take(limit as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
    };
    match path == Path::new(STANDARD_INPUT) {
        true => read(&mut io::stdin()),
        false => File::open(path).and_then(|mut file| read(&mut file)),
    }
    .map_err(|error| io_problem(path, &error))
}

/// Reads the end of a log of any length, from a file, or from standard input for `-`.
pub fn read_end_of_log(path: &Path) -> Result<Vec<u8>> {
    // A pipe cannot be skipped through, so its middle is dropped as it is read.
    let read_on = |source: &mut dyn Read, mut log: Vec<u8>| {
        while source.take(limits::LOG_END_BYTES as u64).read_to_end(&mut log)? > 0 {
            log = text::end_of_log(&log);
        }
        Ok(log)
    };
    let read_file = |mut file: File| {
        let (unread, mut start) = (text::unread_part(file.metadata()?.len()), Vec::new());
        if !unread.is_empty() {
            (&file).take(unread.start).read_to_end(&mut start)?;
            file.seek(SeekFrom::Start(unread.end))?;
        }
        read_on(&mut file, start)
    };
    match path == Path::new(STANDARD_INPUT) {
        true => read_on(&mut io::stdin(), Vec::new()),
        false => File::open(path).and_then(read_file),
    }
    .map_err(|error| io_problem(path, &error))
}

/// The traces in a file. A shared page may hold several.
pub fn open(path: &Path) -> Result<Vec<Trace>> {
    open_each(path).map(|contents| contents.traces)
}

/// Each damaged trace of an archive is named on stderr, and left out.
fn open_each(path: &Path) -> Result<import::Contents> {
    // A whyoom trace above the limit can be read in part. Any other format is refused early.
    let is_large = fs::metadata(path).is_ok_and(|file| file.len() > limits::FILE_BYTES as u64);
    let start = is_large.then(|| read(path, import::START_BYTES)).transpose()?;
    if let Some(start) = start.filter(|start| !start.starts_with(MAGIC)) {
        return Err(about(path, import::too_large(&start)));
    }
    let contents =
        import::open_each(read(path, limits::FILE_BYTES)?).map_err(|error| about(path, error))?;
    for (member, error) in &contents.damaged {
        say(&format!("left out {}/{member}: {error}.", path.display()));
    }
    Ok(contents)
}

/// Calls `work` with each trace in the files. Only one file is in memory at a time, since a job may
/// have a thousand ranks.
pub fn map_traces<T>(
    paths: &[PathBuf],
    mut work: impl FnMut(Trace) -> whyoom_trace::Result<T>,
) -> Result<Vec<(PathBuf, T)>> {
    let mut results = Vec::new();
    for path in paths {
        results.extend(map_file(path, &mut work)?.0);
    }
    Ok(results)
}

/// The same for one file. It also tells whether a damaged trace was left out.
pub fn map_file<T>(
    path: &Path,
    mut work: impl FnMut(Trace) -> whyoom_trace::Result<T>,
) -> Result<(Vec<(PathBuf, T)>, bool)> {
    let (import::Contents { traces, damaged }, mut results) = (open_each(path)?, Vec::new());
    for trace in traces {
        let member = trace.member.as_ref().map(|member| format!("{}/{member}", path.display()));
        let name = member.map_or(path.into(), PathBuf::from);
        let result = work(trace).map_err(|error| about(&name, error))?;
        results.push((name, result));
    }
    Ok((results, !damaged.is_empty()))
}

pub fn analyze(trace: Trace) -> whyoom_trace::Result<Run> {
    // indicatif draws only on a terminal.
    let bar =
        if trace.end() >= MANY_EVENTS { ProgressBar::new(100) } else { ProgressBar::hidden() };
    bar.set_style(
        ProgressStyle::with_template("Reading {wide_bar} {percent}%").expect("a fixed template"),
    );
    let run = Run::new(trace, &mut |done| bar.set_position((100.0 * done) as u64));
    bar.finish_and_clear();
    run
}

fn refuse_to_replace(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let is_output = |input: &PathBuf| same_file::is_same_file(input, output).unwrap_or(false);
    // Only regular files are compared, since opening a pipe to compare it could block.
    match output.is_file() && inputs.iter().filter(|input| input.is_file()).any(is_output) {
        true => Err(about(output, "this is an input, and would be replaced; choose another name")),
        false => Ok(()),
    }
}

/// Refuses to overwrite an input, or a file with another ending. `-o train.py` is an easy slip, and
/// would cost the user that file.
pub fn refuse_other_kind(output: &Path, ending: &str, inputs: &[PathBuf]) -> Result<()> {
    refuse_to_replace(output, inputs)?;
    match output.is_file()
        && output.extension().is_some_and(|its| !its.eq_ignore_ascii_case(ending))
    {
        true => Err(about(
            output,
            format!("this would be replaced; choose a name that ends in .{ending}"),
        )),
        false => Ok(()),
    }
}

/// A new folder that only this user can enter. The caller removes it, or leaves it to the user.
pub fn temporary_folder() -> Result<PathBuf> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    let folder = builder.prefix("whyoom-").tempdir().map(tempfile::TempDir::keep);
    folder.map_err(|error| io_problem(&std::env::temp_dir(), &error))
}

/// The path from the working folder, if it is under that.
pub fn relative(path: &Path) -> &Path {
    path.strip_prefix(std::env::current_dir().unwrap_or_default()).unwrap_or(path)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Fails now if the file cannot be written, and not after a long run.
pub fn check_writable(path: &Path) -> Result<()> {
    let tried = match () {
        () if path.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        () if path.exists() && !path.is_file() => Ok(()),
        () => tempfile::tempfile_in(folder_of(path)).map(drop),
    };
    tried.map_err(|error| io_problem(path, &error))
}

/// Writes a temporary file and renames it, so that a failure leaves no half-written file.
pub fn write(path: &Path, bytes: &[u8], inputs: &[PathBuf]) -> Result<()> {
    refuse_to_replace(path, inputs)?;
    // A device or a pipe is written to, and a link is followed. Renaming would replace them.
    if path.exists() && !path.is_file() {
        return fs::write(path, bytes).map_err(|error| io_problem(path, &error));
    }
    let path = &fs::canonicalize(path).ok().filter(|_| path.is_symlink()).unwrap_or(path.into());
    let write = || {
        // The file is created here, because tempfile would make it readable only by its owner.
        let mut file = tempfile::Builder::new()
            .prefix(".whyoom-")
            .make_in(folder_of(path), |path| File::create_new(path))?;
        file.write_all(bytes)?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|error| io_problem(path, &error))
}

/// Adds facts to the end of a finished trace. A failure is ignored, as the trace is usable without.
pub fn append_facts(trace: &Path, facts: &[Fact]) {
    if trace.is_file() {
        let file = File::options().append(true).open(trace);
        let _ = file.and_then(|mut file| file.write_all(&Trace::facts_chunk(facts)));
    }
}

/// Opens and analyses a file that must hold exactly one trace.
pub fn only_run(path: &Path) -> Result<Run> {
    let import::Contents { traces, damaged } = open_each(path)?;
    if !damaged.is_empty() {
        return Err(about(path, "this holds several traces; unpack it, and take one rank"));
    }
    match <[_; 1]>::try_from(traces) {
        Ok([trace]) => analyze(trace).map_err(|error| about(path, error)),
        Err(all) => Err(about(
            path,
            format!(
                "this holds {} traces; split it with `whyoom convert`, and take one rank",
                all.len()
            ),
        )),
    }
}
