//! What the words after `whyoom run` mean: a script, a module, or any other command.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::{files, host::Host, terminal::Result};

pub struct Program {
    /// The path of an executable, and then its arguments.
    pub command: Vec<OsString>,
    /// What to name the trace after.
    pub name: String,
}

impl Program {
    pub fn find(host: &dyn Host, words: &[OsString]) -> Result<Self> {
        let (first, python) = (Path::new(&words[0]), host.python()?);
        let command = match words {
            [flag] if flag == "-m" => {
                return Err("-m needs a module; write `whyoom run -m MODULE`".into());
            }
            [flag, ..] if flag != "-m" && flag.to_string_lossy().starts_with('-') => {
                return Err(format!(
                    "{} is no option of `whyoom run`; see `whyoom run --help`",
                    flag.display()
                ));
            }
            _ if words[0] == "-m" || is_python_script(first) => {
                if host.torch_folder()?.is_none() {
                    return Err("torch is not installed in this Python; install it, or install whyoom where torch is".into());
                }
                [&[python.into()], words].concat()
            }
            _ => [&[executable(first, &python)?.into()], &words[1..]].concat(),
        };
        Ok(Program { command, name: name(words) })
    }
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|its| its.eq_ignore_ascii_case(wanted))
}

/// Whether `python PATH` is the way to run it. A folder counts only with a `__main__.py`, so that a
/// folder of settings called `accelerate` does not hide that command.
fn is_python_script(path: &Path) -> bool {
    if path.is_dir() {
        return path.join("__main__.py").is_file();
    }
    let is_executable = || which::which(Path::new(".").join(path)).is_ok();
    path.exists() && (has_extension(path, "py") || !(has_extension(path, "sh") || is_executable()))
}

/// Looks for a command on the PATH, then beside whyoom's Python, whose environment may not be
/// active, and last in the working folder.
fn executable(name: &Path, python: &Path) -> Result<PathBuf> {
    let found = which::which(name)
        .or_else(|_| which::which_in(name, python.parent(), "."))
        .or_else(|_| which::which(Path::new(".").join(name)));
    found.map_err(|_| match name.is_file() {
        true => files::about(name, "this is not executable; put `bash` before it"),
        false => files::about(name, "no such script or command; check the path"),
    })
}

/// The name for the trace: `train`, for `torchrun --nproc-per-node 2 train.py`, `python -m
/// my.train` or `bash train.sh`.
fn name(words: &[OsString]) -> String {
    let stem = |word: &OsString| Some(Path::new(word).file_stem()?.to_string_lossy().into());
    let script = |(index, word): (usize, &OsString)| match words.get(index + 1) {
        Some(module) if word == "-m" => module.to_string_lossy().rsplit('.').next().map(Into::into),
        _ if ["py", "sh"].iter().any(|end| has_extension(word.as_ref(), end)) => stem(word),
        _ if index == 0 && is_python_script(word.as_ref()) => stem(word),
        _ => None,
    };
    words.iter().enumerate().find_map(script).or_else(|| stem(&words[0])).unwrap_or("run".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_trace_is_named_after_the_script_and_not_its_launcher() {
        let name = |line: &str| super::name(&line.split(' ').map(Into::into).collect::<Vec<_>>());
        for line in [
            "torchrun --nnodes 2 a/train.py b.py",
            "python -u -m my.train",
            "bash train.sh",
            "train",
        ] {
            assert_eq!(name(line), "train");
        }
    }
}
