//! The state that all views share.

use std::{collections::HashMap, sync::Arc};

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::{FirstLook, Loaded, Selection};
use whyoom_model::digest::DeviceDigest;
use whyoom_report::{Job, explain::Explanation};
use whyoom_trace::{Position, Redaction};

use crate::{
    input::Input,
    spot::{Source, Spot},
};

#[derive(Clone, Copy, Default)]
pub struct App {
    pub runs: RwSignal<Vec<Arc<Loaded>>>,
    /// Their names, and all of them side by side.
    pub job: RwSignal<Job>,
    pub spot: RwSignal<Spot>,
    /// The share done, while a trace is loading.
    pub loading: RwSignal<Option<f64>>,
    /// Shown in place of the runs while a long trace is loading.
    pub first_look: RwSignal<Option<Arc<FirstLook>>>,
    /// A sentence for each thing that did not open.
    pub errors: RwSignal<Vec<String>>,
    pub explanation: RwSignal<Option<Explanation>>,
    /// Only under `whyoom view --follow`.
    pub following: RwSignal<Option<Following>>,
    /// Rises whenever other runs replace the loaded ones. A followed run's update leaves it alone.
    pub openings: RwSignal<u64>,
    /// This and the next are settings of single views, kept here so that they survive a change of tab.
    pub redaction: RwSignal<Redaction>,
    pub sorting: RwSignal<(usize, bool)>,
    /// The index of the finding whose blocks the Moment view is to mark when it opens next.
    pub finding_to_mark: StoredValue<Option<usize>>,
    /// The tab that was open before Share. A copied link opens at that one.
    pub last_tab: StoredValue<String>,
    /// Where the user was in each run that is not shown now.
    pub other_spots: StoredValue<HashMap<usize, Spot>>,
    /// What each [`Source::Chosen`] stands for. Back and Forward read it again.
    pub chosen: StoredValue<HashMap<Source, Vec<Input>>, LocalStorage>,
    /// Rises with each load and each cancellation. A load that finds it changed is out of date, and
    /// stops.
    pub generation: StoredValue<u64>,
}

/// The selected run and device.
#[derive(Clone)]
pub struct Shown {
    pub at: Selection,
    pub run: Arc<Loaded>,
}

impl PartialEq for Shown {
    fn eq(&self, other: &Self) -> bool {
        self.at == other.at && Arc::ptr_eq(&self.run, &other.run)
    }
}

impl Shown {
    pub fn device(&self) -> Option<&DeviceDigest> {
        self.run.digest.devices.get(self.at.device)
    }

    pub fn capacity(&self) -> Option<u64> {
        self.run.report.capacities.get(self.at.device).copied().flatten()
    }

    /// The position of the device's OOM, or else of its peak.
    pub fn worst_position(&self) -> Position {
        self.device().map_or(0, |device| device.worst().position)
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Following {
    /// The user has paused the updates.
    pub is_paused: bool,
    /// The open view has fields, which an update would disturb.
    pub is_held: bool,
    /// Why there is no update for one of the traces, or for any.
    pub problem: Option<String>,
}

impl App {
    /// Adds a followed run, or replaces its earlier state.
    pub fn set_run(self, index: usize, run: Loaded) {
        self.runs.update(|all| match all.get_mut(index) {
            Some(known) => *known = Arc::new(run),
            None => all.push(Arc::new(run)),
        });
    }

    /// Each run keeps its own settings. Only the open tab stays.
    pub fn choose_run(self, run: usize) {
        let now = self.spot.get_untracked();
        self.other_spots.write_value().insert(now.run.unwrap_or(0), now.clone());
        let earlier = self.other_spots.read_value().get(&run).cloned().unwrap_or_default();
        self.spot.set(Spot { source: now.source, run: Some(run), tab: now.tab, ..earlier });
    }

    /// In place of a run or a device that is not there, it is the first.
    pub fn shown(self) -> Option<Shown> {
        let (runs, spot) = (self.runs.read(), self.spot.read());
        let index = spot.run.filter(|&index| index < runs.len()).unwrap_or(0);
        let run = runs.get(index)?.clone();
        let device = if spot.device < run.digest.devices.len() { spot.device } else { 0 };
        Some(Shown { at: Selection { run: index, device }, run })
    }

    /// Each run's index and name, by job and rank.
    pub fn names(self) -> Vec<(usize, String)> {
        let job = self.job.read();
        job.order.iter().map(|&index| (index, job.names[index].replace('`', ""))).collect()
    }

    /// The chosen instant, if the run has it.
    pub fn instant(self, shown: Signal<Shown>) -> Memo<Option<Position>> {
        self.part(move |spot| spot.instant.filter(|&at| at <= shown.read().run.digest.end))
    }

    /// A signal of one part of the spot. It notifies its readers only when that part changes.
    pub fn part<T: PartialEq + Send + Sync + 'static>(
        self,
        pick: impl Fn(&Spot) -> T + Send + Sync + 'static,
    ) -> Memo<T> {
        Memo::new(move |_| pick(&self.spot.read()))
    }
}
