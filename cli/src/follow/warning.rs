//! Warns of a leak while the command of `whyoom run` is still running.

use std::{
    collections::BTreeMap,
    io::IsTerminal,
    path::PathBuf,
    time::{Duration, Instant},
};

use whyoom_model::follow::Follower;
use whyoom_report::live;

use super::source::Source;
use crate::terminal::{print_to_stderr, say};

/// The recorder writes this often.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// Looking may take [`FIRST_LOOKS`], and beyond that, one part in this many of the run's time.
const TIME_PER_LOOKING: u32 = 100;
const FIRST_LOOKS: Duration = Duration::from_secs(2);

pub struct Lookout {
    capacity: Option<u64>,
    /// `None` once it has warned.
    followers: Option<BTreeMap<PathBuf, (Source, Follower)>>,
    started: Instant,
    looked: Instant,
    spent: Duration,
}

impl Lookout {
    pub fn new(capacity: Option<u64>) -> Self {
        let (now, followers) = (Instant::now(), Some(BTreeMap::new()));
        Lookout { capacity, followers, started: now, looked: now, spent: Duration::ZERO }
    }

    /// Call it often. It looks at the launch's `traces` only when that is due.
    pub fn look(&mut self, traces: impl FnOnce() -> Vec<PathBuf>) {
        let has_time = self.spent < FIRST_LOOKS + self.started.elapsed() / TIME_PER_LOOKING;
        let is_due = has_time && self.looked.elapsed() >= LOOK_EVERY;
        let Some(followers) = self.followers.as_mut().filter(|_| is_due) else { return };
        self.looked = Instant::now();
        let traces = traces();
        followers.retain(|path, _| traces.contains(path));
        let warning = traces.iter().find_map(|path| {
            let new = || (Source::new(path.clone()), Follower::default());
            let (source, follower) = followers.entry(path.clone()).or_insert_with(new);
            // The report at the end says what is wrong with a trace that cannot be read.
            let run = source.update(follower).ok()??;
            let warning = live::warning(&run.digest, self.capacity)?;
            Some(
                run.digest.rank.map(|rank| format!("in rank {rank}, ")).unwrap_or_default()
                    + &warning,
            )
        });
        self.spent += self.looked.elapsed();
        if let Some(warning) = warning {
            // A progress bar leaves the cursor in the middle of its line.
            print_to_stderr(if std::io::stderr().is_terminal() { "\n" } else { "" });
            say(&format!("warning: {warning}"));
            self.followers = None;
        }
    }
}
