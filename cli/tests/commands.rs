//! The command's exit statuses and files, with no Python.

use std::{
    cell::RefCell,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use whyoom_cli::{Host, Launch, Launched};
use whyoom_model::builder::Program;

#[derive(Default)]
struct Exits7 {
    launched: RefCell<Vec<Launch>>,
}

impl Host for Exits7 {
    fn package(&self) -> Result<PathBuf, String> {
        Err("no package".into())
    }

    fn has_torch(&self) -> Result<bool, String> {
        Ok(true)
    }

    fn launch(&self, launch: Launch) -> Result<Launched, String> {
        self.launched.borrow_mut().push(launch);
        Ok(Launched { status: 7, traces: Vec::new() })
    }

    fn open_in_browser(&self, _: &Path) -> Result<bool, String> {
        Ok(false)
    }

    fn doctor(&self) -> Result<String, String> {
        Err("no doctor".into())
    }
}

fn whyoom(host: &Exits7, words: &[&str]) -> i32 {
    whyoom_cli::main(host, ["whyoom"].iter().chain(words).map(OsString::from).collect())
}

/// A healthy run with a peak of 5 MiB.
fn trace_in(folder: &Path) -> String {
    let run = Program::training(1 << 20).steps(6, |program, _| program.train(3 << 20)).finish();
    fs::write(folder.join("run.whyoom"), run.trace().to_bytes()).unwrap();
    folder.join("run.whyoom").display().to_string()
}

#[test]
fn fail_on_problem_goes_by_the_capacity() {
    let folder = tempfile::tempdir().unwrap();
    let trace = trace_in(folder.path());
    let status = |capacity| {
        whyoom(&Exits7::default(), &["report", &trace, "--fail-on=problem", "--capacity", capacity])
    };
    assert_eq!([status("6MiB"), status("4MiB"), status("much")], [0, 1, 2]);
}

#[test]
fn convert_never_overwrites_its_input() {
    let folder = tempfile::tempdir().unwrap();
    let trace = trace_in(folder.path());
    let before = fs::read(&trace).unwrap();
    assert_eq!(whyoom(&Exits7::default(), &["convert", &trace, "-o", &trace]), 2);
    assert_eq!(fs::read(&trace).unwrap(), before);
}

#[test]
fn run_passes_the_programs_own_flags_on_and_returns_its_status() {
    let host = Exits7::default();
    assert_eq!(whyoom(&host, &["run", "--capacity", "1GiB", "-m", "train", "-o", "out"]), 7);
    let launch = host.launched.into_inner().remove(0);
    assert_eq!(launch.program, ["-m", "train", "-o", "out"]);
    assert_eq!((launch.capacity, launch.overwrite), (Some(1 << 30), false));
}
