//! The command's exit statuses and files, with no Python.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use whyoom_cli::{Host, Launch, Launched, Recording, RunReport};
use whyoom_model::builder::Program;

const CTRL_C_ON_WINDOWS: i64 = 0xC000_013A;

#[derive(Default)]
struct Fake {
    launched: RefCell<Vec<Launch>>,
}

impl Host for Fake {
    fn package(&self) -> Result<PathBuf, String> {
        Err("no package".into())
    }

    fn has_torch(&self) -> Result<bool, String> {
        Ok(true)
    }

    fn launch(&self, launch: Launch) -> Result<Launched, String> {
        self.launched.borrow_mut().push(launch);
        Ok(Launched { status: CTRL_C_ON_WINDOWS, traces: Vec::new() })
    }

    fn why_not_rehearse(&self) -> Result<Option<String>, String> {
        Ok(Some("this torch has no CUDA".into()))
    }

    fn python(&self) -> Result<PathBuf, String> {
        Ok("/bin/python".into())
    }

    fn environment(
        &self,
        _: &Recording,
        _: &Path,
        _: &Path,
    ) -> Result<BTreeMap<OsString, OsString>, String> {
        Err("no recorder".into())
    }

    fn make_room(&self, trace: &Path, _: bool) -> Result<PathBuf, String> {
        Ok(trace.into())
    }

    fn kills_for_memory(&self) -> Result<u64, String> {
        Ok(0)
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

#[test]
fn run_passes_the_programs_own_flags_on_and_returns_its_status() {
    let host = Fake::default();
    assert_eq!(
        whyoom(&host, &["run", "--capacity", "1GiB", "-m", "train", "-o", "out"]),
        CTRL_C_ON_WINDOWS
    );
    let launch = host.launched.into_inner().remove(0);
    assert_eq!(launch.command, ["/bin/python", "-m", "train", "-o", "out"]);
    assert_eq!((launch.capacity, launch.overwrite), (Some(1 << 30), false));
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
