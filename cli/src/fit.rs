//! `whyoom fit`: the largest number that fits, by projecting and then rehearsing.

use std::{ffi::OsString, rc::Rc};

use whyoom_projection::search::{MOST_RUNS, Outcome, Search, Trial};
use whyoom_trace::Bytes;

use crate::{
    arguments::{Fit, Rehearse},
    files,
    host::Host,
    launch::VirtualGpu,
    program::Program,
    rounds::{self, Round, Searcher},
    terminal::{Result, print, print_to_stderr, say},
    trial::{Tried, ran_out},
};

const PLACEHOLDER: &str = "{batch}";
/// Batch normalisation refuses a batch of 1, and many other dimensions are 2 or 3.
const FIRST: u64 = 4;
/// For a run that is only to measure a peak.
const UNLIMITED: u64 = 1 << 43;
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
    let gpu = rehearsal.card.virtual_gpu(host)?;
    let (name, whole) = (gpu.model.name, gpu.capacity());
    let capacity = whole - whole / 100 * margin;
    let gpu = VirtualGpu { capacity: Some(capacity), ..gpu };
    gpu.check(host)?;
    rehearsal.output.iter().try_for_each(|path| files::refuse_other_kind(path, "whyoom", &[]))?;
    let search = Search::new(capacity, from.unwrap_or(FIRST), multiple_of);
    let mut fitter = Fitter { host, rehearsal: &rehearsal, gpu, search };
    let interruption = rounds::run(host, &mut fitter)?;
    let search = fitter.search;
    if let Some(signal) = interruption.filter(|_| search.best().is_none()) {
        return Ok(-signal);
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
    if interruption.is_some() {
        say("the search was interrupted, so a larger number may fit.");
    }
    Ok(0)
}

struct Fitter<'a> {
    host: &'a dyn Host,
    rehearsal: &'a Rehearse,
    gpu: VirtualGpu,
    search: Search,
}

impl Searcher for Fitter<'_> {
    type Proposal = Trial;
    const MOST_ROUNDS: usize = MOST_RUNS;

    fn propose(&mut self) -> Result<Option<Round<Trial>>> {
        let Some(proposal) = self.search.next_trial() else { return Ok(None) };
        let capacity = if proposal.only_measures { Some(UNLIMITED) } else { self.gpu.capacity };
        let program =
            Program::find(self.host, &with_number(&self.rehearsal.program, proposal.number))?;
        let trial = self.rehearsal.trial(VirtualGpu { capacity, ..self.gpu }, program.command);
        Ok(Some(Round { proposal, what: format!("with {}", proposal.number), trial }))
    }

    fn read(&mut self, trial: Trial, tried: Tried) -> Result<String> {
        let Some(run) = tried.main_run()?.filter(|run| tried.status == 0 || ran_out(run)) else {
            if self.search.refuse(trial.number) {
                return Ok("the program refuses that number".into());
            }
            print_to_stderr(&format!("\n{}", tried.last_words()));
            return Err(format!(
                "with {}, the program failed, and not for memory. --from and --multiple-of choose other numbers",
                trial.number
            ));
        };
        let gpus = run.digest.devices.iter().filter(|one| !one.device.is_host());
        let peak = gpus.map(|one| one.peak_reserved).max();
        let peak = Bytes(peak.ok_or("the program put nothing on the GPU")?);
        Ok(match self.search.add(trial, Rc::new(run)) {
            Outcome::Fits => format!("it fits, and reserves {peak}"),
            Outcome::RanOut => "it runs out of memory".into(),
            Outcome::Measured => format!("it would reserve {peak}"),
        })
    }
}
