//! The state that all views share, and loading traces into it.

use std::{collections::HashMap, sync::Arc};

use js_sys::Uint8Array;
use leptos::{ev, prelude::*, task::spawn_local};
use whyoom_analyzer_wasm::queries::{Loaded, Open, Opened, Selection};
use whyoom_model::digest::DeviceDigest;
use whyoom_report::{Document, explain::Explanation};
use whyoom_trace::{Position, Redaction};

use crate::{
    address, browser, client,
    spot::{Source, Spot},
};

#[derive(Clone, Copy)]
pub struct App {
    pub runs: RwSignal<Vec<Arc<Loaded>>>,
    pub spot: RwSignal<Spot>,
    /// The share done, while a trace is loading.
    pub loading: RwSignal<Option<f64>>,
    pub error: RwSignal<Option<String>>,
    pub explanation: RwSignal<Option<Explanation>>,
    /// Only under `whyoom view --follow`.
    pub following: RwSignal<Option<Following>>,
    /// Rises whenever other runs replace the loaded ones. A followed run's update leaves it alone.
    pub openings: RwSignal<u64>,
    /// The loaded runs side by side, if there are several.
    pub job: RwSignal<Document>,
    /// This and the next two are settings of single views, kept here so that they survive a change
    /// of tab.
    pub redaction: RwSignal<Redaction>,
    pub search: RwSignal<String>,
    pub sorting: RwSignal<(usize, bool)>,
    /// The tab that was open before Share. A copied link opens at that one.
    pub last_tab: StoredValue<String>,
    /// What the user had entered for each run that is not shown now: the batch size to project, and
    /// the corrected recorded one.
    batches: StoredValue<HashMap<usize, [Option<u64>; 2]>>,
    /// Rises with each load and each cancellation. A load that finds it changed is out of date, and
    /// stops.
    generation: StoredValue<u64>,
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

type File = (String, Result<Uint8Array, String>);

impl App {
    pub fn start() -> App {
        let (runs, loading, error, explanation, generation) = Default::default();
        let (job, redaction, search, sorting, last_tab, batches) = Default::default();
        let (following, openings) = Default::default();
        let app = App {
            following,
            openings,
            job,
            redaction,
            search,
            sorting,
            last_tab,
            batches,
            runs,
            loading,
            error,
            explanation,
            generation,
            spot: RwSignal::new(Spot::parse(&browser::fragment())),
        };
        app.restart_worker();
        app.load_source(app.spot.get_untracked());
        window_event_listener(ev::hashchange, move |_| match Spot::parse(&browser::fragment()) {
            spot if spot.source == app.spot.read_untracked().source => app.spot.set(spot),
            // The user went Back, from a sample or a link to the page with nothing open.
            spot if spot.source == Source::Local => {
                app.close();
                app.load_source(spot);
            }
            spot => app.load_source(spot),
        });
        address::follow(app.spot);
        app
    }

    pub fn generation(self) -> u64 {
        self.generation.get_value()
    }

    /// Adds a followed run, or replaces its earlier state.
    pub fn set_run(self, index: usize, run: Loaded) {
        self.runs.update(|all| match all.get_mut(index) {
            Some(known) => *known = Arc::new(run),
            None => all.push(Arc::new(run)),
        });
    }

    pub fn choose_run(self, run: usize) {
        self.spot.update(|spot| {
            self.batches.update_value(|all| {
                all.insert(spot.at.run, [spot.batch, spot.recorded_batch]);
            });
            [spot.batch, spot.recorded_batch] =
                self.batches.with_value(|all| all.get(&run).copied().unwrap_or_default());
            (spot.at, spot.range, spot.instant) = (Selection { run, device: 0 }, None, None);
        });
    }

    fn restart_worker(self) {
        client::restart(move |done| {
            self.loading.update(|loading| *loading = loading.map(|_| done))
        });
    }

    pub fn shown(self) -> Option<Shown> {
        let (runs, at) = (self.runs.read(), self.spot.read().at);
        let run = at.run.min(runs.len().checked_sub(1)?);
        let device = at.device.min(runs[run].digest.devices.len().saturating_sub(1));
        Some(Shown { at: Selection { run, device }, run: runs[run].clone() })
    }

    /// A signal of one part of the spot. It notifies its readers only when that part changes.
    pub fn part<T: PartialEq + Send + Sync + 'static>(
        self,
        pick: impl Fn(&Spot) -> T + Send + Sync + 'static,
    ) -> Memo<T> {
        Memo::new(move |_| pick(&self.spot.read()))
    }

    pub fn load_source(self, spot: Spot) {
        let source = spot.source.clone();
        if source == Source::Local && browser::follows() {
            self.spot.set(spot);
            return self.following.set(Some(Following::default()));
        }
        self.load(Some(spot), async move {
            match source {
                Source::Local => {
                    browser::embedded().into_iter().map(|(name, bytes)| (name, Ok(bytes))).collect()
                }
                Source::Url(url) => vec![(
                    url.rsplit('/').next().unwrap_or_default().into(),
                    browser::fetch(&url).await,
                )],
                Source::Capsule(text) => vec![("link".into(), Ok(text.as_bytes().into()))],
                Source::Sample(name) => {
                    let bytes = browser::sample(&name)
                        .map(|decode| decode())
                        .ok_or("this build has no such sample".into());
                    vec![(name, bytes)]
                }
            }
        });
    }

    /// With `add`, the traces already loaded stay.
    pub fn load_files(self, files: Vec<web_sys::File>, add: bool) {
        // After a reload, the user has to choose the file again. The address still has the old
        // view, which is restored.
        let awaits_file =
            |spot: &Spot| spot.source == Source::Local && self.runs.read_untracked().is_empty();
        let spot = Some(self.spot.get_untracked()).filter(awaits_file).unwrap_or_default();
        self.load((!add).then_some(spot), async move {
            let mut all = Vec::new();
            for file in files {
                all.push((file.name(), browser::read(&file).await));
            }
            all
        });
    }

    pub fn load_text(self, text: String) {
        self.load(Some(Spot::default()), async move {
            vec![("pasted text".into(), Ok(text.as_bytes().into()))]
        });
    }

    /// With a `spot`, the files replace what is loaded as soon as the first of them opens. Without,
    /// they are added.
    fn load(self, spot: Option<Spot>, files: impl Future<Output = Vec<File>> + 'static) {
        self.generation.update_value(|generation| *generation += 1);
        let generation = self.generation.get_value();
        self.error.set(None);
        self.following.set(None);
        self.loading.set(Some(0.0));
        spawn_local(async move {
            let files = files.await;
            if self.generation.get_value() == generation {
                self.open_each(files.into_iter(), spot.is_some(), spot);
            }
        });
    }

    fn open_each(self, mut files: std::vec::IntoIter<File>, replace: bool, spot: Option<Spot>) {
        let Some((name, bytes)) = files.next() else { return self.loading.set(None) };
        let query = Open { name: name.clone(), replace };
        let then = move |opened| {
            let has_opened = matches!(opened, Ok(Opened::Runs(..)));
            match opened {
                Ok(Opened::Runs(runs, shown, job)) => {
                    self.job.set(job);
                    self.add_runs(runs, replace, spot.clone(), shown);
                }
                Ok(Opened::Message(explanation)) => self.explanation.set(Some(*explanation)),
                Err(problem) => self
                    .error
                    .set(Some(format!("{}: {problem}.", whyoom_report::words::code(&name)))),
            }
            if spot.is_some() || !has_opened {
                browser::scroll_to_top();
            }
            self.open_each(files, replace && !has_opened, spot);
        };
        match bytes {
            Ok(bytes) => client::ask(query, Some(bytes), then),
            Err(problem) => then(Err(problem)),
        }
    }

    fn add_runs(self, runs: Vec<Loaded>, replace: bool, spot: Option<Spot>, most_important: usize) {
        self.explanation.set(None);
        self.batches.update_value(|all| all.retain(|_, _| !replace));
        if replace {
            self.openings.update(|count| *count += 1);
        }
        self.runs.update(|all| {
            all.retain(|_| !replace);
            all.extend(runs.into_iter().map(Arc::new));
        });
        if let Some(mut spot) = spot {
            spot.prefer_run(most_important);
            self.spot.set(spot);
        }
    }

    /// Stops whatever is loading, and goes back to the start.
    pub fn close(self) {
        self.generation.update_value(|generation| *generation += 1);
        self.restart_worker();
        self.runs.set(Vec::new());
        self.following.set(None);
        self.loading.set(None);
        self.explanation.set(None);
        self.error.set(None);
        self.search.set(String::new());
        self.spot.set(Spot::default());
    }
}
