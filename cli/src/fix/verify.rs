//! `whyoom fix --verify`: reruns the program in the sandbox, without edits and with each one.

use std::{ffi::OsString, path::Path};

use whyoom_model::{facts, run::Run};
use whyoom_projection::gpus;
use whyoom_report::{Finding, Report, words};
use whyoom_rules::Kind;
use whyoom_trace::{Bytes, RemarkKind};

use super::{
    Offer, combine,
    compare::{Results, Unedited},
};
use crate::{
    arguments::Fix,
    host::Host,
    launch::{Recording, VirtualGpu},
    recorded_command,
    terminal::{Result, confirm, print_to_stderr, say},
    trial::{Trial, Tried, ran_out},
};

/// A rerun goes on to the step of the last finding, within these bounds.
const FEWEST_STEPS: u64 = 10;
const MOST_STEPS: u64 = 100;

struct Rerun {
    tried: Tried,
    run: Option<Run>,
    findings: Vec<Finding>,
}

struct Verifier<'a> {
    host: &'a dyn Host,
    trial: Trial,
}

/// Returns the edits that remove their finding and leave the program's results as they were.
pub fn those_that_pass(
    host: &dyn Host,
    options: &Fix,
    recorded: &Run,
    findings: &[Finding],
    script: &Path,
    offers: Vec<Offer>,
) -> Result<Vec<Offer>> {
    let last_step =
        findings.iter().filter_map(|it| recorded.stages.steps.index_at(it.position)).max();
    let steps =
        options.steps.unwrap_or((last_step.unwrap_or(0) + 2).clamp(FEWEST_STEPS, MOST_STEPS));
    let verifier =
        Verifier { host, trial: confirmed_trial(host, options, recorded, script, steps)? };
    let before = verifier.rerun(&[])?;
    if !before.has_run() {
        print_to_stderr(&before.tried.last_words());
        say("the program fails without any edit, so there is nothing to compare with.");
        return Ok(Vec::new());
    }
    let unedited = Unedited::new(before.results(), verifier.rerun(&[])?.results());
    let passes = |offers: &[Offer], name: &str| -> Result<bool> {
        let verdict = judge(&before, &unedited, &verifier.rerun(offers)?, offers);
        say(&match &verdict {
            Ok(evidence) => format!("{name}: passed. {evidence}"),
            Err(reason) => format!("{name}: not verified. {reason}"),
        });
        Ok(verdict.is_ok())
    };
    let mut kept = Vec::new();
    for offer in offers {
        if passes(std::slice::from_ref(&offer), &offer.describe())? {
            kept.push(offer);
        }
    }
    if kept.len() > 1 && !passes(&kept, "all of these together")? {
        say("so only the first is kept.");
        kept.truncate(1);
    }
    Ok(kept)
}

/// The run to repeat. The trace may be a stranger's, so the user sees its command and agrees first.
fn confirmed_trial(
    host: &dyn Host,
    options: &Fix,
    recorded: &Run,
    script: &Path,
    steps: u64,
) -> Result<Trial> {
    let (environment, device) = (&recorded.digest.environment, recorded.digest.devices.first());
    let rehearsed = device.filter(|device| device.is_virtual);
    let gpu = options
        .gpu
        .or(rehearsed.map(|it| gpus::recorded_as(&it.gpu, it.capacity).unwrap_or(gpus::GPUS[0])));
    let words = recorded_command::show(recorded, script)?;
    if !options.yes {
        let place =
            gpu.map_or("on this machine".into(), |gpu| format!("on a virtual {}", gpu.name));
        let sandbox = if options.isolation.no_sandbox { "with no sandbox" } else { "in a sandbox" };
        confirm(&format!("run it a few times {place}, {sandbox}, for up to {steps} steps?"))?;
    }
    let command: Vec<OsString> =
        [host.python()?.into()].into_iter().chain(words.iter().map(Into::into)).collect();
    // A rehearsal is repeated with the capacity that it had, unless --gpu names another card.
    let capacity = rehearsed.filter(|_| options.gpu.is_none()).and_then(|device| device.capacity);
    let virtual_gpu = gpu.map(|model| VirtualGpu { capacity, ..VirtualGpu::of(model) });
    virtual_gpu.iter().try_for_each(|gpu| gpu.check(host))?;
    let recording = Recording {
        capacity: environment.capacity.filter(|_| gpu.is_none()),
        steps: Some(steps),
        lists_results: true,
        ..Recording::default()
    };
    let rules = whyoom_sandbox::Rules { allows_gpus: gpu.is_none(), ..options.isolation.rules() };
    Ok(Trial { command, recording, virtual_gpu, rules, is_quiet: true })
}

impl Verifier<'_> {
    fn rerun(&self, offers: &[Offer]) -> Result<Rerun> {
        let mut trial = self.trial.clone();
        let edited = combine(self.host, offers)?.unwrap_or_default();
        trial.rules.replaced_files =
            edited.into_iter().map(|file| (file.path, file.edited)).collect();
        let tried = trial.run(self.host)?;
        if tried.interruption.is_some() {
            return Err("interrupted, and nothing was changed".into());
        }
        let run = tried.main_run()?;
        let findings = run.iter().flat_map(|run| Report::new(&run.digest, None).findings);
        Ok(Rerun { findings: findings.collect(), tried, run })
    }
}

impl Rerun {
    fn ran_out(&self) -> bool {
        self.run.as_ref().is_some_and(ran_out)
    }

    /// Whether the program ran to its end, or until its memory ran out.
    fn has_run(&self) -> bool {
        self.run.is_some() && (self.tried.status == 0 || self.ran_out())
    }

    fn peak(&self) -> u64 {
        self.run.iter().flat_map(|run| run.digest.devices.first()).map(|it| it.peak_allocated).sum()
    }

    /// How many findings of that kind the run has, and how many bytes fixing them would save.
    fn found(&self, kind: Kind) -> (usize, u64) {
        let alike = || self.findings.iter().filter(|it| it.kind == kind);
        (alike().count(), alike().map(|it| it.saves.unwrap_or(it.bytes)).sum())
    }

    /// What the program printed is left out if it read values that the virtual GPU made up.
    fn results(&self) -> Results {
        use RemarkKind::{Branch, Number, Shape};
        let mut remarks = self.run.iter().flat_map(|run| facts!(run.stages.catalog, Remark));
        let is_made_up = remarks.any(|remark| matches!(remark.kind, Branch | Number | Shape));
        let output = if is_made_up { "" } else { &self.tried.output };
        Results::new(&self.tried.observations, output, self.tried.status == 0)
    }
}

/// Returns the evidence that the edits work, or else the reason that they do not pass.
fn judge(before: &Rerun, unedited: &Unedited, after: &Rerun, offers: &[Offer]) -> Result<String> {
    if after.ran_out() {
        return Err("The program runs out of memory with it.".into());
    }
    if !after.has_run() {
        print_to_stderr(&after.tried.last_words());
        return Err("The program fails with it, as shown above.".into());
    }
    let compared = unedited.compare(&after.results())?;
    let mut finding = "The finding is gone";
    for kind in offers.iter().map(|offer| offer.kind) {
        let name = words::kind(kind);
        match (before.found(kind), after.found(kind)) {
            ((0, _), _) => {
                return Err(format!("{name} did not show in so few steps; raise --steps."));
            }
            ((old, _), (new, _)) if new < old => {}
            // Fixing one cause may uncover a smaller one of the same kind.
            ((_, old), (_, new)) if new <= old / 2 && after.peak() < before.peak() => {
                finding = "Most of the finding is gone";
            }
            _ => return Err(format!("The results are the same, but {name} is still there.")),
        }
    }
    let (old, new) = (before.peak(), after.peak());
    let peak = match () {
        () if before.ran_out() => {
            format!("it no longer runs out of memory, and peaks at {}", Bytes(new))
        }
        () if new < old => format!(
            "the peak went from {} to {}, a saving of {}",
            Bytes(old),
            Bytes(new),
            Bytes(old - new)
        ),
        () => format!("the peak of {} is no lower in these steps", Bytes(new)),
    };
    Ok(format!("{finding}, and {peak}. {compared}"))
}
