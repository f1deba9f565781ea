//! `whyoom fit`: the largest number that fits, by projecting and then rehearsing.

use std::{ffi::OsString, fs, path::Path, rc::Rc};

use whyoom_model::run::Run;
use whyoom_projection::search::{MOST_RUNS, Outcome, Search, Trial};
use whyoom_trace::{Bytes, Ending, text};

use crate::{
    arguments::{Fit, Rehearse},
    files,
    host::{Host, Launched, Waiting},
    run,
    terminal::{Result, print, print_to_stderr, say},
};

const PLACEHOLDER: &str = "{batch}";
/// Batch normalisation refuses a batch of 1, and many other dimensions are 2 or 3.
const FIRST: u64 = 4;
/// For a run that is only to measure a peak.
const UNLIMITED: u64 = 1 << 43;
const LAST_LINES: usize = 20;
const NOTHING_FITS: i64 = 1;

fn with_number(words: &[OsString], number: u64) -> Vec<OsString> {
    let fill =
        |word: &OsString| Some(word.to_str()?.replace(PLACEHOLDER, &number.to_string()).into());
    words.iter().map(|word| fill(word).unwrap_or(word.clone())).collect()
}

pub fn fit(host: &dyn Host, Fit { from, multiple_of, margin, rehearsal }: Fit) -> Result<i64> {
    if with_number(&rehearsal.program, 0) == rehearsal.program {
        return Err(format!(
            "write {PLACEHOLDER} where the number belongs, as in `--batch-size {PLACEHOLDER}`"
        ));
    }
    let (name, whole) = (rehearsal.gpu.name, rehearsal.capacity());
    let capacity = whole - whole / 100 * margin;
    let rehearsal = Rehearse { capacity: Some(Bytes(capacity)), ..rehearsal };
    rehearsal.check(host)?;
    rehearsal.output.iter().try_for_each(|path| files::refuse_other_kind(path, "whyoom", &[]))?;
    let folder = tempfile::tempdir().map_err(|error| error.to_string())?;
    let mut search = Search::new(capacity, from.unwrap_or(FIRST), multiple_of);
    while let Some(trial) = search.next_trial() {
        let count = search.runs() + 1;
        print_to_stderr(&format!(
            "whyoom: run {count} of at most {MOST_RUNS}, with {}: ",
            trial.number
        ));
        let run = rehearse(host, &rehearsal, trial, folder.path())?;
        let peak = run
            .digest
            .devices
            .iter()
            .filter(|one| !one.device.is_host())
            .map(|one| one.peak_reserved)
            .max();
        let peak = Bytes(peak.ok_or("the program put nothing on the GPU")?);
        print_to_stderr(&match search.add(trial, run) {
            Outcome::Fits => format!("it fits, and reserves {peak}.\n"),
            Outcome::RanOut => "it runs out of memory.\n".into(),
            Outcome::Measured => format!("it would reserve {peak}.\n"),
        });
    }
    let Some((number, run)) = search.best() else {
        let smallest = search.smallest_failure().unwrap_or(multiple_of);
        print(&format!(
            "Nothing that was tried fits a virtual {name}, not even {smallest}. `whyoom rehearse` with that number says why.\n"
        ))?;
        return Ok(NOTHING_FITS);
    };
    if let Some(path) = &rehearsal.output {
        files::write(path, &run.trace().to_bytes(), &[])?;
        say(&format!("wrote {}.", path.display()));
    }
    let command: Vec<_> = with_number(&rehearsal.program, number)
        .iter()
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    print(&whyoom_report::rehearsal::found(
        &search,
        name,
        margin,
        Bytes(whole - capacity),
        &command.join(" "),
    ))?;
    Ok(0)
}

/// Of several ranks' runs, the one that matters most.
fn rehearse(host: &dyn Host, options: &Rehearse, trial: Trial, folder: &Path) -> Result<Rc<Run>> {
    let (run, rehearsal) = Rehearse {
        capacity: if trial.only_measures { Some(Bytes(UNLIMITED)) } else { options.capacity },
        output: Some(folder.join("trial.whyoom")),
        program: with_number(&options.program, trial.number),
        ..options.clone()
    }
    .into_run();
    let log = folder.join("output");
    let Launched { status, traces } =
        run::record(host, run, rehearsal, Waiting::WithLog(log.clone()))?;
    let ran_out =
        |run: &Run| run.digest.ending.as_ref().is_some_and(|end| end.ending == Ending::OutOfMemory);
    let peak = |run: &Run| {
        run.digest.devices.iter().map(|one| (!one.device.is_host(), one.peak_allocated)).max()
    };
    let runs = files::map_traces(&traces, files::analyze)?.into_iter().map(|(_, run)| run);
    match runs.max_by_key(|run| (ran_out(run), peak(run))) {
        Some(run) if status == 0 || ran_out(&run) => Ok(Rc::new(run)),
        _ => {
            let said = text::decode(&fs::read(&log).unwrap_or_default()).to_string();
            let lines: Vec<&str> = said.lines().collect();
            print_to_stderr(&format!(
                "\n{}\n",
                lines[lines.len().saturating_sub(LAST_LINES)..].join("\n")
            ));
            Err(format!(
                "with {}, the program failed, and not for memory. --from and --multiple-of choose other numbers",
                trial.number
            ))
        }
    }
}
