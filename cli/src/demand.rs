//! After a rehearsal has run out of memory: a second one with no limit, which shows the whole demand.

use std::time::Duration;

use whyoom_model::digest::{DeviceDigest, Digest, Oom};
use whyoom_rules::Case;
use whyoom_trace::{Fact, OtherPeak, RanOut, SourceLine};

use crate::{
    host::Host,
    launch::VirtualGpu,
    terminal::{Result, say},
    trial::{Trial, Tried},
};

/// A server would never end. So the second rehearsal gets this long, and three times the first's time.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Gives `tried`, which `trial` left, the second rehearsal's traces if they show that the tensors
/// alone are too much. If they are not, the first trace shows why it failed. It then gains the second
/// one's peak, and its workload for What if.
///
/// Returns what the second rehearsal printed, if there was one.
pub fn complete(host: &dyn Host, trial: &Trial, tried: &mut Tried) -> Result<Option<String>> {
    if tried.status == 0 || tried.interruption.is_some() {
        return Ok(None);
    }
    let Some((first_index, first)) = tried.indexed_main_run()? else { return Ok(None) };
    let Some((device, oom)) = cut_short_by_limit(&first.digest) else { return Ok(None) };
    say("it ran out of memory. Rehearsing again with no limit, to see all that it needs.");
    let mut second = without_limit(trial, TIME_LIMIT + 3 * tried.duration).run(host)?;
    let main = second.indexed_main_run()?.filter(|_| second.interruption.is_none());
    let Some((index, run)) = main else { return Ok(None) };
    let same = run.digest.devices.iter().find(|it| it.device == device.device && it.oom.is_none());
    let Some(same) = same else { return Ok(Some(second.output)) };
    let room = Case::new(&first.digest, device, None).room();
    if Some(same.firm_peak()) > room {
        let facts = &mut second.traces[index].1.facts;
        facts.push(Fact::RanOut(ran_out(device, oom)));
        tried.traces = second.traces;
    } else if let Some(bytes) =
        run.digest.whole_demand(same).filter(|&bytes| bytes >= oom.moment.allocated + oom.requested)
    {
        let demand = Fact::Demand(OtherPeak { device: device.device, bytes });
        if let Some(workload) = whyoom_projection::pack(&run).into_iter().next() {
            tried.traces[first_index].1.facts.extend([demand, workload]);
        }
    }
    Ok(Some(second.output))
}

/// The GPU whose limit ended the run, unless a run without the limit would tell nothing about it.
///
/// A leak has no whole demand. And a program that has caught an earlier error would take another
/// path, as a search for the batch size does.
fn cut_short_by_limit(digest: &Digest) -> Option<(&DeviceDigest, &Oom)> {
    let device = digest.devices.first().filter(|it| it.is_virtual)?;
    let oom = device.oom.as_ref().filter(|oom| oom.ended_the_work() && !oom.went_on_before)?;
    let findings = whyoom_rules::find(digest, None);
    let leaks = findings.iter().any(|it| it.is_leak() && !it.device().is_host());
    (!leaks).then_some((device, oom))
}

/// With `--steps all` too, it leaves out what only repeats, since nothing else would end it.
fn without_limit(trial: &Trial, time_limit: Duration) -> Trial {
    let virtual_gpu = trial.virtual_gpu.map(|gpu| VirtualGpu { is_unlimited: true, ..gpu });
    let mut second = Trial { virtual_gpu, is_quiet: true, ..trial.clone() };
    second.recording.ends_when_settled = second.recording.steps.is_none();
    second.rules.time_limit = Some(time_limit);
    second
}

fn ran_out(device: &DeviceDigest, oom: &Oom) -> RanOut {
    let line = oom.place.innermost().map(|frame| SourceLine {
        file: frame.file.clone(),
        line: frame.line,
        ..SourceLine::default()
    });
    let (step, epoch) = (oom.moment.step, oom.moment.epoch);
    RanOut { device: device.device, requested: oom.requested, step, epoch, line }
}
