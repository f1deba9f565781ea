//! `whyoom watch`.

use std::{
    collections::BTreeMap,
    io::IsTerminal,
    path::PathBuf,
    rc::{Rc, Weak},
    thread,
    time::{Duration, Instant},
};

use whyoom_model::{follow::Follower, outline::Outline, run::Run, timeline::Grouping};
use whyoom_report::{
    Format,
    live::{Changes, Status},
};
use whyoom_trace::{Device, text::printable};

use super::{
    panels::Panel,
    screen::Screen,
    source::{self, Source},
};
use crate::{
    answers::{self, Summary},
    edits, files,
    host::Host,
    terminal::{Result, print, say},
};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Just after a run's end, its ending may be corrected, or another rank may begin to record. Just
/// after watching begins, a new run may replace an earlier one's trace.
const QUIET_AT_THE_END: Duration = Duration::from_secs(2);

struct Watched {
    source: Source,
    follower: Follower,
    /// The run that was last shown. It is weak, since the follower reuses a run's memory.
    shown: Weak<Run>,
    outlines: BTreeMap<(u64, Device), Outline>,
    changes: Changes,
}

impl Watched {
    fn new(path: PathBuf) -> Self {
        let (follower, shown, outlines, changes) = Default::default();
        Watched { source: Source::new(path), follower, shown, outlines, changes }
    }

    /// Shows what is new, on the screen if there is one.
    fn update(&mut self, capacity: Option<u64>, screen: Option<&Screen>) -> Result<()> {
        let run = self.source.update(&mut self.follower)?;
        let Some(run) = run.filter(|run| !Rc::downgrade(run).ptr_eq(&self.shown)) else {
            return Ok(());
        };
        self.shown = Rc::downgrade(&run);
        let about = |error| files::about(&self.source.path, error);
        let status = Status::new(&run, capacity).map_err(about)?;
        let name =
            run.digest.rank.map_or(printable(&self.source.name()), |rank| format!("rank {rank}"));
        let Some(screen) = screen else {
            let lines = self.changes.since_last(&status);
            return lines.iter().try_for_each(|line| print(&format!("{name}, {line}\n")));
        };
        let (path, rank) = (self.source.path.clone(), run.digest.rank);
        let mut panel = Panel { path, rank, name, ..Panel::default() };
        if let Some(device) = status.device {
            let outline = self.outlines.entry((self.follower.replacements, device)).or_default();
            panel.timeline =
                outline.update(&run.stages, device, Grouping::Role).map_err(about)?.clone();
        }
        screen.show(Panel { status, ..panel });
        Ok(())
    }

    /// `None` while nothing has been recorded.
    fn has_ended(&self) -> Option<bool> {
        let run = self.shown.upgrade()?;
        Some(!run.digest.is_running && self.source.quiet_for() >= QUIET_AT_THE_END)
    }
}

/// A rank that died before it could record is not waited for.
fn have_ended(all: &[Watched]) -> bool {
    all.iter().filter_map(Watched::has_ended).reduce(|a, b| a && b).unwrap_or(false)
}

pub fn watch(host: &dyn Host, names: &[PathBuf], capacity: Option<u64>) -> Result<i64> {
    source::wait_for(names)?;
    let is_dumb = std::env::var_os("TERM").is_some_and(|kind| kind == "dumb");
    let screen = (std::io::stdout().is_terminal() && !is_dumb).then(Screen::open).transpose()?;
    let (mut all, mut has_waited): (Vec<Watched>, bool) = Default::default();
    let began = Instant::now();
    while began.elapsed() < QUIET_AT_THE_END || !have_ended(&all) {
        let (start, traces) = (Instant::now(), source::traces_of(names));
        if traces.is_empty() {
            return Err(files::about(
                &names[0],
                "the file is gone, as after a run that recorded nothing",
            ));
        }
        all.retain(|one| traces.contains(&one.source.path));
        for path in traces {
            let known = all.iter().position(|one| one.source.path == path).unwrap_or_else(|| {
                all.push(Watched::new(path));
                all.len() - 1
            });
            // A process that turns out to allocate nothing has its trace removed.
            match all[known].update(capacity, screen.as_ref()) {
                Err(problem) if all[known].source.path.exists() => return Err(problem),
                _ => {}
            }
        }
        let has_nothing = all.iter().all(|one| one.shown.upgrade().is_none());
        if has_nothing && screen.is_none() && !std::mem::replace(&mut has_waited, true) {
            say("nothing has been recorded yet. Recording starts at `import torch`.");
        }
        thread::sleep(LOOK_EVERY.saturating_sub(start.elapsed()));
    }
    drop(screen);
    let summary = |one: Watched| {
        let mut run = one.follower.into_run()?;
        edits::find_safe_ones(host, &mut run);
        Some(Summary::new(&one.source.path, run, capacity))
    };
    let summaries: Vec<Summary> = all.into_iter().filter_map(summary).collect();
    print("\n")?;
    answers::report_on(&summaries, capacity, Format::Text).print().map(|()| 0)
}
