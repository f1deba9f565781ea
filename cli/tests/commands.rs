//! The command's exit statuses and files, with no Python.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use whyoom_cli::{Host, RunReport};
use whyoom_model::builder::Program;

/// A Python that cannot fork, so that `whyoom run` waits for its command.
#[derive(Default)]
struct Fake {
    python: PathBuf,
}

impl Host for Fake {
    fn python(&self) -> Result<PathBuf, String> {
        Ok(self.python.clone())
    }

    fn package(&self) -> Result<PathBuf, String> {
        Ok("/absent/whyoom".into())
    }

    fn torch_folder(&self) -> Result<Option<PathBuf>, String> {
        Ok(Some("/absent/torch".into()))
    }

    fn run_detached(&self, _: &dyn Fn()) -> bool {
        false
    }

    fn edit_engine(&self, _: &str, _: &str) -> Result<String, String> {
        Err("no parser".into())
    }

    fn open_in_browser(&self, _: &Path) -> Result<bool, String> {
        Ok(false)
    }

    fn doctor(&self) -> Result<String, String> {
        Err("no doctor".into())
    }
}

fn whyoom(host: &Fake, words: &[&str]) -> i64 {
    whyoom_cli::main(host, ["whyoom"].iter().chain(words).map(OsString::from).collect())
}

/// A healthy run with a peak of 5 MiB.
fn trace_in(folder: &Path, is_cut_off: bool) -> String {
    let run = Program::training(1 << 20).steps(6, |program, _| program.train(3 << 20)).finish();
    let mut trace = run.trace().clone();
    trace.facts.retain(|fact| !is_cut_off || !matches!(fact, whyoom_trace::Fact::End(_)));
    fs::write(folder.join("run.whyoom"), trace.to_bytes()).unwrap();
    folder.join("run.whyoom").display().to_string()
}

#[test]
fn fail_on_problem_goes_by_the_capacity() {
    let folder = tempfile::tempdir().unwrap();
    let trace = trace_in(folder.path(), false);
    let status = |capacity| {
        whyoom(&Fake::default(), &["report", &trace, "--fail-on=problem", "--capacity", capacity])
    };
    assert_eq!([status("6MiB"), status("4MiB"), status("much")], [0, 1, 2]);
}

#[test]
fn convert_never_overwrites_its_input() {
    let folder = tempfile::tempdir().unwrap();
    let trace = trace_in(folder.path(), true);
    let before = fs::read(&trace).unwrap();
    assert_eq!(whyoom(&Fake::default(), &["convert", &trace, "-o", &trace]), 2);
    assert_eq!(fs::read(&trace).unwrap(), before);
}

#[cfg(unix)]
#[test]
fn run_passes_the_programs_own_flags_on_and_returns_its_status() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    let (python, trace) = (folder.path().join("python"), folder.path().join("run.whyoom"));
    let script = "#!/bin/sh\nprintf '%s\\n' \"$*\" \"$WHYOOM_RUN\" >\"$0.log\"\nexit 7\n";
    fs::write(&python, script).unwrap();
    fs::set_permissions(&python, fs::Permissions::from_mode(0o700)).unwrap();
    let (host, trace_name) = (Fake { python }, trace.to_str().unwrap());
    let words = ["run", "-o", trace_name, "--capacity", "1GiB", "-m", "train", "-o", "out"];
    assert_eq!(whyoom(&host, &words), 7);
    let log = fs::read_to_string(folder.path().join("python.log")).unwrap();
    let (arguments, request) = log.split_once('\n').unwrap();
    assert_eq!(arguments, "-m train -o out");
    assert_eq!(whyoom_cli::Request::parse(request).unwrap().recording.capacity, Some(1 << 30));
    assert!(!trace.exists(), "nothing was recorded, so no trace is left");
}

#[test]
fn a_kill_is_an_oom_only_if_the_kernel_counts_one() {
    for for_memory in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let trace = trace_in(folder.path(), true);
        RunReport::new(&Fake::default(), vec![trace.clone().into()], for_memory).print();
        let status = whyoom(&Fake::default(), &["report", &trace, "--fail-on=problem"]);
        let text = whyoom_cli::report_as(&Fake::default(), trace.into(), "json").unwrap();
        assert_eq!((status, text.contains("\"killed\"")), (1, for_memory));
    }
}
