//! Opens what the user chooses, or what the address names.
//!
//! Whatever is open has an address of its own, so Back and Forward only have to open it again.

use std::sync::Arc;

use leptos::{ev, prelude::*, task::spawn_local};
use whyoom_analyzer_wasm::queries::{Adopt, Analyze, Opened, Unpack, Unpacked};
use whyoom_report::{explain::Explanation, words::code};

use crate::{
    address,
    app::{App, Following},
    browser, client,
    input::Input,
    spot::{Source, Spot},
};

/// A file is told from others by its length and this many of its first bytes.
const CHECKED_BYTES: u32 = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// To show what the address names.
    Visit,
    /// To show this in place of what is open, which stays if nothing of it opens.
    Replace,
    Add,
}

/// What came of reading some inputs.
#[derive(Default)]
struct Read {
    opened: Option<Opened>,
    explanation: Option<Explanation>,
    errors: Vec<String>,
    checksum: u32,
}

impl App {
    pub fn start() -> App {
        let app = App::default();
        app.visit(Spot::parse(&browser::fragment()));
        // `hashchange` comes a task later. A load that ended in between would write its own address
        // over the new one.
        window_event_listener(ev::popstate, move |_| {
            let spot = Spot::parse(&browser::fragment());
            let is_open = !app.runs.read_untracked().is_empty();
            match is_open && spot.source == app.spot.read_untracked().source {
                true => app.spot.set(spot),
                false => app.visit(spot),
            }
        });
        address::follow(app.spot);
        app
    }

    /// Closes what is open, and opens the spot's source.
    pub fn visit(self, spot: Spot) {
        self.clear(spot.clone());
        if spot.source == Source::Page && browser::follows() {
            return self.following.set(Some(Following::default()));
        }
        self.load(self.inputs(&spot.source), Purpose::Visit);
    }

    fn inputs(self, source: &Source) -> Vec<Input> {
        self.chosen.read_value().get(source).cloned().unwrap_or_else(|| Input::of(source))
    }

    /// With `add`, the traces already loaded stay.
    pub fn load_files(self, files: Vec<web_sys::File>, add: bool) {
        let purpose = if add { Purpose::Add } else { Purpose::Replace };
        self.load(files.into_iter().map(Input::File).collect(), purpose);
    }

    pub fn load_text(self, text: String) {
        self.load(vec![Input::Pasted(text)], Purpose::Replace);
    }

    /// Stops whatever is loading, and goes back to the start.
    pub fn close(self) {
        let has_own = browser::follows() || !Input::of(&Source::Page).is_empty();
        self.clear(Spot::of(if has_own { Source::Closed } else { Source::Page }));
    }

    fn clear(self, spot: Spot) {
        *self.generation.write_value() += 1;
        client::restart(move |done| self.loading.update(|it| *it = it.map(|_| done)));
        self.forget_runs();
        self.loading.set(None);
        self.first_look.set(None);
        self.following.set(None);
        self.explanation.set(None);
        self.errors.set(Vec::new());
        self.spot.set(spot);
    }

    fn forget_runs(self) {
        self.runs.set(Vec::new());
        self.other_spots.write_value().clear();
        self.sorting.set(Default::default());
        *self.openings.write() += 1;
    }

    fn load(self, inputs: Vec<Input>, purpose: Purpose) {
        if inputs.is_empty() {
            return;
        }
        *self.generation.write_value() += 1;
        let generation = self.generation.get_value();
        self.errors.set(Vec::new());
        self.following.set(None);
        self.first_look.set(None);
        self.loading.set(Some(0.0));
        spawn_local(async move {
            let is_wanted = || self.generation.get_value() == generation;
            if let Some(read) = self.read(&inputs, purpose, is_wanted).await {
                self.show(read, inputs, purpose);
            }
        });
    }

    /// `None` if the user has asked for something else meanwhile.
    async fn read(
        self,
        inputs: &[Input],
        purpose: Purpose,
        is_wanted: impl Fn() -> bool,
    ) -> Option<Read> {
        let (mut read, mut checksum) = (Read::default(), crc32fast::Hasher::new());
        if purpose == Purpose::Add {
            checksum.update(Spot::of(self.spot.get_untracked().source).to_fragment().as_bytes());
        }
        let mut has_traces = false;
        for input in inputs {
            let (name, bytes) = (input.name(), input.read().await);
            is_wanted().then_some(())?;
            let bytes = match bytes {
                Ok(bytes) => bytes,
                Err(problem) => {
                    read.errors.push(format!("{}: {problem}.", code(&name)));
                    continue;
                }
            };
            checksum.update(&bytes.length().to_le_bytes());
            checksum.update(&bytes.subarray(0, CHECKED_BYTES).to_vec());
            let query = Unpack { name, origin: input.origin(), is_first: !has_traces };
            let unpacked = client::answer(query, Some(bytes)).await;
            is_wanted().then_some(())?;
            match unpacked {
                Ok(Unpacked::Traces(first_look)) => {
                    has_traces = true;
                    if let Some(first_look) = first_look.filter(|_| purpose != Purpose::Add) {
                        self.first_look.set(Some(first_look.into()));
                        browser::scroll_to_top();
                    }
                }
                Ok(Unpacked::Message(explanation)) => read.explanation = Some(*explanation),
                Err(problem) => read.errors.push(problem),
            }
        }
        if has_traces {
            match client::answer(Analyze { replace: purpose != Purpose::Add }, None).await {
                Ok(mut opened) => {
                    read.errors.append(&mut opened.problems);
                    read.opened = Some(opened).filter(|it| !it.runs.is_empty());
                }
                Err(problem) => read.errors.push(problem),
            }
        }
        read.checksum = checksum.finalize();
        is_wanted().then_some(read)
    }

    fn show(self, read: Read, inputs: Vec<Input>, purpose: Purpose) {
        let Read { opened, explanation, errors, checksum } = read;
        let mut spot = self.spot.get_untracked();
        self.loading.set(None);
        self.first_look.set(None);
        if purpose != Purpose::Add || !errors.is_empty() || explanation.is_some() {
            browser::scroll_to_top();
        }
        self.errors.set(errors);
        if opened.is_none() && explanation.is_none() {
            return;
        }
        let source = Source::Chosen(checksum);
        match purpose {
            Purpose::Visit => {}
            Purpose::Add if opened.is_none() => {}
            Purpose::Add => {
                let all = [self.inputs(&spot.source), inputs].concat();
                self.chosen.write_value().insert(source.clone(), all);
                spot = Spot { source, run: spot.run.or(Some(0)), ..spot };
            }
            Purpose::Replace => {
                // After a reload, the address still has the spot that belongs to these files.
                let awaits_them = self.runs.read_untracked().is_empty()
                    && [&source, &Source::Page].contains(&&spot.source);
                spot = Spot {
                    source: source.clone(),
                    ..if awaits_them { spot } else { Spot::default() }
                };
                self.chosen.write_value().insert(source, inputs);
                self.forget_runs();
            }
        }
        self.explanation.set(explanation);
        if let Some(Opened { runs, job, .. }) = opened {
            client::ask(Adopt { replace: purpose != Purpose::Add }, None, drop);
            self.runs.write().extend(runs.into_iter().map(Arc::new));
            if job.names.len() > 1 && purpose != Purpose::Add {
                spot.prefer_run(job.worst);
            }
            self.job.set(job);
        }
        // Naming the run is no step of the user's, so it must not become one in the history.
        if purpose == Purpose::Visit && spot != self.spot.get_untracked() {
            browser::set_fragment(&spot.to_fragment(), false);
        }
        self.spot.set(spot);
    }
}
