//! The report of one run: a verdict, its findings, and the answers to what helpers always ask.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::{DeviceDigest, Digest, Evidence, Usage};
use whyoom_remedies::{Change, Plan, Target};
use whyoom_rules::{Case, Kind, Severity};
use whyoom_trace::{Omission, Origin, Route, limits};

use crate::{
    answers,
    ending::{self, Event},
    finding::Finding,
    happened, plan, rehearsal, solution, wording,
    words::{self, code, count, number, size},
};

/// Growth shows as three rises, so fewer steps cannot rule it out.
const STEPS_TO_JUDGE: u64 = 5;
/// Fewer steps are still healthy if they leave less than this part of the peak behind.
const LITTLE_LEFT: u64 = 50;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Problem,
    Healthy,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub verdict: Verdict,
    pub headline: String,
    /// What happened to the run, with the figures. Without a problem, only a rehearsal's verdict.
    pub happened: String,
    /// Where no finding is a problem: what happened, why it is healthy, or what to record next.
    pub explanation: String,
    /// What limits this trace.
    pub caveats: Vec<String>,
    pub findings: Vec<Finding>,
    pub answers: Vec<(String, String)>,
    /// For each of the digest's devices.
    pub capacities: Vec<Option<u64>>,
    /// For a run that does not fit. It takes more than the digest, so it is added later.
    pub plan: Option<Plan>,
}

impl Report {
    pub fn new(digest: &Digest, capacity: Option<u64>) -> Self {
        let found = whyoom_rules::find(digest, capacity);
        let findings: Vec<Finding> = found.iter().map(wording::describe).collect();
        let problem = findings.first().filter(|first| first.severity == Severity::Problem);
        let (verdict, event) = match (problem, ending::failure(digest), ending::recovery(digest)) {
            (Some(problem), ..) => (
                Verdict::Problem,
                Event { headline: problem.title.clone(), explanation: String::new() },
            ),
            (None, Some(failure), _) => (Verdict::Unknown, with_limit(failure, digest)),
            (None, None, Some(recovery)) => (Verdict::Problem, recovery),
            (None, None, None) => {
                let (verdict, explanation) = without_problem(digest, capacity, &findings);
                let headline = match verdict {
                    Verdict::Healthy if digest.is_running => "No memory problem so far",
                    Verdict::Healthy => "No memory problem found",
                    _ if digest.failure_after_short_loop().is_some() => {
                        "Unknown: the rehearsal ended with an error"
                    }
                    _ if digest.is_moment => "What is alive now",
                    _ if host_climbs(&findings) => "Unknown: the host's memory was still climbing",
                    _ => "Unknown: there is too little to judge",
                };
                (verdict, Event { headline: headline.into(), explanation })
            }
        };
        let case_of = |device| Case::new(digest, device, capacity);
        let about =
            problem.and_then(|it| digest.devices.iter().find(|one| one.device == it.device));
        let is_about_host = found.first().is_some_and(|first| first.is_about_host());
        let about = about.filter(|_| !is_about_host).or(digest.devices.first());
        let happened = match about.map(case_of) {
            Some(case) if problem.is_some() => happened::with_problem(case, is_about_host),
            case => case.and_then(rehearsal::verdict).unwrap_or_default(),
        };
        Report {
            verdict,
            headline: event.headline,
            explanation: event.explanation,
            caveats: caveats(digest, &findings),
            happened,
            findings,
            answers: answers::all(digest, capacity),
            capacities: digest
                .devices
                .iter()
                .map(|device| Case::new(digest, device, capacity).capacity)
                .collect(),
            plan: None,
        }
    }

    /// A finding that the run does not fit, or fails to find a block, takes its Fix line from the plan.
    /// Another's Fix line says so if the plan needs more than that fix.
    pub fn add_plan(&mut self, digest: &Digest, plan: Option<Plan>) {
        let problem_count =
            self.findings.iter().filter(|it| it.severity == Severity::Problem).count();
        let problems = self.findings.iter_mut().filter(|it| it.severity == Severity::Problem);
        for (finding, plan) in problems.zip(plan.iter().cycle()) {
            let cures = |change: &Change| change.choice.cures(finding.kind);
            let has_more = plan.changes.iter().any(cures) && plan.changes.len() > problem_count;
            let needs_more = has_more
                || (plan.why_lower_bound.is_some()
                    && plan.target != Target::ThisGpu
                    && finding.kind != Kind::DoesNotFit);
            if let Some(fix) = plan::fix_line(plan, digest).filter(|_| finding.follows_plan) {
                finding.fix = fix;
            } else if needs_more {
                finding.fix += " That alone may not be enough: see the plan below.";
            }
        }
        self.plan = plan;
    }

    /// That no plan was found is not worth saying beside a finding whose fix is enough by itself.
    pub fn plan_to_show(&self) -> Option<&Plan> {
        let is_needed =
            self.findings.iter().any(|it| it.kind == Kind::DoesNotFit || it.follows_plan);
        self.plan.as_ref().filter(|plan| {
            is_needed || plan.why_lower_bound.is_some() || plan.target == Target::ThisGpu
        })
    }

    /// The finding that the headline is about.
    pub fn main_problem(&self) -> Option<&Finding> {
        self.findings.first().filter(|first| first.severity == Severity::Problem)
    }

    /// For `--fail-on problem`.
    pub fn fails_gate(&self, digest: &Digest) -> bool {
        self.verdict == Verdict::Problem || digest.has_failed()
    }
}

fn with_limit(failure: Event, digest: &Digest) -> Event {
    let peak = digest.devices.first().map(|device| {
        format!(
            " Until then, it used at most {} on {}.",
            size(device.peak_allocated),
            device.device
        )
    });
    let explanation = format!(
        "{}{} What it would have needed later is unknown.",
        failure.explanation,
        peak.unwrap_or_default()
    );
    Event { explanation: explanation.trim().into(), ..failure }
}

fn host_climbs(findings: &[Finding]) -> bool {
    findings.iter().any(|finding| finding.kind == Kind::HostLeak)
}

fn without_problem(
    digest: &Digest,
    capacity: Option<u64>,
    findings: &[Finding],
) -> (Verdict, String) {
    if digest.is_moment {
        let alive = if digest.devices.is_empty() {
            "No tensor is alive."
        } else {
            "No traceback, garbage or list of graphs keeps much."
        };
        return (
            Verdict::Unknown,
            format!(
                "{alive} One moment cannot show growth or a peak: for those, record the program."
            ),
        );
    }
    if digest.is_running && digest.steps < STEPS_TO_JUDGE {
        return (
            Verdict::Unknown,
            "The program is still running. Growth shows after a few steps.".into(),
        );
    }
    if digest.failure_after_short_loop().is_some() {
        return (Verdict::Unknown, "No memory problem was found before that.".into());
    }
    if host_climbs(findings) {
        return (Verdict::Unknown, "No tensors pile up, but the program was still taking more of the host's memory when the recording ended. A longer one would show whether that stops.".into());
    }
    if digest.devices.is_empty() && digest.environment.origin == Origin::History {
        return (Verdict::Unknown, "Here whyoom can see only CUDA memory, and the program used none. `whyoom doctor` says why.".into());
    }
    let Some(device) = digest.devices.first() else {
        return (
            Verdict::Unknown,
            "No tensor was allocated while recording. Record the part of the program that trains."
                .into(),
        );
    };
    let peak = happened::peak(Case::new(digest, device, capacity));
    let steps = count(digest.steps, words::step_noun(digest));
    if digest.steps >= STEPS_TO_JUDGE {
        return (
            Verdict::Healthy,
            format!(
                "{} {peak}",
                growth(device).unwrap_or(format!("Nothing piles up over {steps}."))
            ),
        );
    }
    match device.left_by_steps.filter(|&bytes| bytes <= device.peak_allocated / LITTLE_LEFT) {
        Some(bytes) => (
            Verdict::Healthy,
            format!(
                "{peak} Beside the model's and the optimizer's state, {} outlives the {steps} recorded. Only a longer recording would show slow growth.",
                size(bytes)
            ),
        ),
        None if digest.steps == 0 => (
            Verdict::Unknown,
            format!(
                "{peak} No loop was seen, so growth cannot be judged. Record at least ten steps of one."
            ),
        ),
        None => (
            Verdict::Unknown,
            format!(
                "{peak} Growth cannot be ruled out in {steps}. Record at least ten, and a validation pass."
            ),
        ),
    }
}

fn growth(device: &DeviceDigest) -> Option<String> {
    let growth = device.growths.iter().find(|growth| growth.bytes > device.peak_allocated / 100)?;
    if growth.is_cache {
        return Some(format!(
            "The key-value cache grows by {}, as it should within one text.",
            size(growth.bytes)
        ));
    }
    let name = growth
        .holder
        .as_ref()
        .map_or("Something".into(), |holder| code(&words::path(&holder.path)));
    let why = match growth.usage {
        _ if growth.levelled_off => "and then stays level",
        Usage::Repeated => "and the program reads it back",
        Usage::AtTheEnd => "and is then used",
        _ if growth.max_length.is_some() => "towards a fixed limit",
        _ if growth.resets > 0 => "and is then released",
        _ if growth.evidence != Evidence::Measured => "which may be the program setting itself up",
        _ => "which is little; a longer recording would show whether it stops",
    };
    Some(format!("{name} grows by {}, {why}.", size(growth.bytes)))
}

fn unseen_memory(device: &DeviceDigest) -> Option<String> {
    let own = device.own_peak.map(|bytes| {
        format!(
            "The device's own count reached {}, beside {} here.",
            size(bytes),
            size(device.peak_allocated)
        )
    });
    let unseen = format!(
        "On {}, only the tensors that operators take and return were seen. Scratch memory inside an operator, and tensors inside compiled code, are in no figure.",
        device.device
    );
    (device.route == Route::Operators).then(|| words::sentences([Some(unseen), own]))
}

fn caveats(digest: &Digest, findings: &[Finding]) -> Vec<String> {
    let origin = match digest.environment.origin {
        Origin::Hooks => None,
        Origin::History => Some(
            "This was recorded through PyTorch's memory history, which has no CPU tensors, shapes or modules.",
        ),
        Origin::Snapshot => Some(
            "A PyTorch snapshot shows where memory was allocated, so what it is for is inferred. Recording with `whyoom run` would add who holds it, graphs, shapes and modules.",
        ),
        Origin::Profiler => Some(
            "A profiler trace has sizes and operators, so what the memory is for is inferred. Recording with `whyoom run` would add who holds it, your lines and graphs.",
        ),
    };
    let lacks_holder =
        |it: &Finding| it.holder.is_none() && (it.kind.is_growth() || it.kind == Kind::CarryOver);
    let searches =
        (digest.unfinished_searches > 0 && findings.iter().any(lacks_holder)).then(|| {
            format!(
                "{} of {} for holders ran out of time, which may be why a finding names none.",
                number(digest.unfinished_searches),
                count(digest.searches, "search")
            )
        });
    let is_on_cpu = digest.devices.first().is_some_and(|main| main.device.is_host());
    let unseen = (is_on_cpu && digest.unseen_weights > 0).then(|| {
        format!(
            "{} of weights is in no figure here: PyTorch did not allocate it, as when a file is mapped. On a GPU it would count.",
            size(digest.unseen_weights)
        )
    });
    rehearsal::caveats(digest)
        .into_iter()
        .chain(solution::applied(digest))
        .chain(ending::by_signal(digest))
        .chain(origin.map(String::from))
        .chain(digest.devices.first().and_then(unseen_memory))
        .chain(digest.omissions.iter().copied().map(omission))
        .chain(searches)
        .chain(unseen)
        .collect()
}

fn omission(omission: Omission) -> String {
    let file = size(limits::FILE_BYTES as u64);
    match omission {
        Omission::Unknown => "Something was left out to keep the file within a limit.".into(),
        Omission::Facts => "The run had more marks, searches or readings than a trace may hold, so the recorder kept a sample of them.".into(),
        Omission::Events => format!("To keep the file under {file}, the recorder left out stretches from the middle of the run. Later step numbers are estimates, other counts are too low, and the peak may be up to 2% higher."),
        Omission::History => "This snapshot's history lacks its allocations or its frees, as `skip_actions` can make it. So only its last moment was read, and the peak may have been higher.".into(),
        Omission::Tables => "The run had more distinct shapes or call sites than a trace may hold. Later ones have rounded shapes or no lines. Allocated bytes are still exact.".into(),
        Omission::RestOfFile => format!("The file is past the limit of {file}, so only its start was read."),
        Omission::RestOfFacts => format!(
            "The file is past the limit of {} facts, or of {} blocks listed in them, so later marks and holders were not read.",
            number(limits::FACT_ENTRIES as u64),
            number(limits::LISTED_BLOCKS as u64)
        ),
    }
}
