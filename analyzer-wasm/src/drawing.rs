//! Draws timelines, and keeps those of whole runs, which take long.

use std::collections::{HashMap, hash_map::Entry};

use whyoom_model::{
    digest::{DeviceDigest, Role},
    idle,
    modules::Tree,
    outline::Outline,
    run::Run,
    sketch::Sketch,
    timeline::{self, Grouping},
};
use whyoom_report::{inspect, views::modules, words};
use whyoom_trace::{Device, Name, Result};

use crate::queries::{Draw, Drawing, Stacking};

/// A longer range is cut from the whole run's columns, and a shorter one is replayed.
const LONGEST_REPLAY: u64 = 1 << 20;
const MOST_STEP_MARKS: usize = 200;
/// Each choice of a module makes one more sketch, of a few megabytes.
const MOST_SKETCHES: usize = 24;
const THINNED: &str =
    "This trace was thinned for sharing: here it has only a coarse outline, by role.";

/// The index of a run, one of its devices, and a grouping.
type Key = (usize, Device, Grouping);

#[derive(Default)]
pub struct Drawings {
    sketches: HashMap<Key, Sketch>,
    /// These stand in for the sketches while a run goes on.
    outlines: HashMap<Key, Outline>,
}

impl Drawings {
    pub fn run_has_grown(&mut self, run: usize) {
        self.sketches.retain(|key, _| key.0 != run);
    }

    pub fn run_was_replaced(&mut self, run: usize) {
        self.outlines.retain(|key, _| key.0 != run);
    }

    pub fn draw(&mut self, run: &Run, digest: &DeviceDigest, query: Draw) -> Result<Drawing> {
        let (Draw { at, range, stacking, columns, end, .. }, stages) = (query, &run.stages);
        let (device, tree) = (digest.device, &stages.modules.tree);
        let mut note = None;
        let grouping = match stacking {
            Stacking::Role => Grouping::Role,
            Stacking::Line => Grouping::Site,
            Stacking::Module(key) => {
                let node = tree.find(&key.unwrap_or_default());
                note = node
                    .is_none()
                    .then(|| "This trace has no such module, so all are shown.".into());
                Grouping::Module(node.unwrap_or(Tree::ROOT))
            }
        };
        let steps = run.step_starts(range.clone(), MOST_STEP_MARKS);
        let mut drawing = Drawing { steps, grouping, ..Drawing::default() };
        let (key, length) = ((at.run, device, grouping), range.end.saturating_sub(range.start));
        let is_long = length > LONGEST_REPLAY || length == end;
        if !run.has_events(range.clone()) {
            let overview = digest.overview.as_ref().map(|all| all.slice(range.clone(), columns));
            (drawing.timeline, drawing.grouping) = (overview.unwrap_or_default(), Grouping::Role);
            drawing.note = Some(THINNED.into());
        } else if is_long && run.digest.is_running {
            let whole = self.outlines.entry(key).or_default().update(stages, device, grouping)?;
            drawing.timeline = whole.slice(range.clone(), columns);
        } else if is_long {
            let sketch = self.sketch(run, key)?;
            drawing.timeline = sketch.timeline.slice(range.clone(), columns);
            drawing.is_rough = sketch.done() < 1.0;
            drawing.note = drawing.is_rough.then(|| {
                format!(
                    "{:.0}% is drawn. The rest is an outline, which may lack spikes.",
                    100.0 * sketch.done()
                )
            });
        } else {
            drawing.timeline = timeline::draw(stages, device, range.clone(), grouping, columns)?;
            idle::add_needed(stages, device, &mut drawing.timeline)?;
        }
        name_series(tree, &mut drawing);
        if drawing.note.is_none() {
            drawing.allocations = inspect::allocations(stages, device, range)?;
        }
        Ok(Drawing { note: drawing.note.or(note), ..drawing })
    }

    /// A new one is rough, and each later call makes more of it exact.
    fn sketch(&mut self, run: &Run, key: Key) -> Result<&Sketch> {
        if self.sketches.len() >= MOST_SKETCHES && !self.sketches.contains_key(&key) {
            self.sketches.retain(|known, _| (known.0, known.2) == (key.0, Grouping::Role));
        }
        Ok(match self.sketches.entry(key) {
            Entry::Vacant(new) => new.insert(Sketch::new(&run.stages, key.1, key.2)?),
            Entry::Occupied(mut known) => {
                known.get_mut().refine(&run.stages)?;
                known.into_mut()
            }
        })
    }
}

pub fn name_series(tree: &Tree, drawing: &mut Drawing) {
    let series = &mut drawing.timeline.series;
    match drawing.grouping {
        Grouping::Role => *series = Role::ALL.map(|role| words::role(role).into()).into(),
        Grouping::Site => series.push("other lines".into()),
        Grouping::Module(within) => {
            let legend = modules::legend(tree, within, series.iter().map(|key| &**key));
            *series = legend.into_iter().map(Name).collect();
        }
    }
}
