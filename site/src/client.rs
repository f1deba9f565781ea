//! Sends queries to the Web Worker that runs the analysis, and delivers its answers.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
    sync::Arc,
};

use futures_channel::oneshot;
use js_sys::{Array, Uint8Array};
use leptos::prelude::*;
use wasm_bindgen::prelude::*;
use web_sys::{MessageEvent, Worker};
use whyoom_analyzer_wasm::queries::{Query, Request};

use crate::browser;

type Callback = Box<dyn FnOnce(Result<Vec<u8>, String>)>;

thread_local! {
    static WORKER: RefCell<Option<Worker>> = const { RefCell::new(None) };
    /// The callbacks of the queries that have been sent. The worker answers in the same order.
    static WAITING: RefCell<VecDeque<Callback>> = RefCell::default();
}

/// Starts a worker. Any earlier one is stopped in the middle of its work, and its traces are gone.
pub fn restart(progress: impl Fn(f64) + 'static) {
    let on_message = Closure::<dyn Fn(MessageEvent)>::new(move |event: MessageEvent| {
        match event.data().as_f64() {
            Some(done) => progress(done),
            None => deliver(Ok(Uint8Array::new(&event.data()).to_vec())),
        }
    });
    let on_error = Closure::<dyn Fn()>::new(|| {
        deliver(Err("the analysis stopped, probably for lack of memory; reload the page, or use `whyoom report`".into()));
    });
    let worker = browser::spawn_worker();
    worker.set_onmessage(Some(on_message.into_js_value().unchecked_ref()));
    worker.set_onerror(Some(on_error.into_js_value().unchecked_ref()));
    WAITING.take();
    WORKER.replace(Some(worker)).iter().for_each(Worker::terminate);
}

fn deliver(reply: Result<Vec<u8>, String>) {
    if let Some(callback) = WAITING.with_borrow_mut(VecDeque::pop_front) {
        callback(reply);
    }
}

pub fn ask<Q: Query>(
    query: Q,
    file: Option<Uint8Array>,
    then: impl FnOnce(Result<Q::Answer, String>) + 'static,
) {
    let request: Request = query.into();
    let request =
        Uint8Array::from(&postcard::to_stdvec(&request).expect("plain data always serializes")[..]);
    let decode = |bytes: Vec<u8>| {
        postcard::from_bytes(&bytes).unwrap_or_else(|error| Err(error.to_string()))
    };
    WAITING.with_borrow_mut(|waiting| {
        waiting.push_back(Box::new(move |reply| then(reply.and_then(decode))))
    });
    let (message, moved) = (Array::of1(&request), Array::new());
    if let Some(file) = file {
        message.push(&file);
        moved.push(&file.buffer());
    }
    WORKER.with_borrow(|worker| {
        worker.as_ref().map(|worker| worker.post_message_with_transfer(&message, &moved))
    });
}

/// As [`ask`], for code that waits.
pub async fn answer<Q: Query>(query: Q, file: Option<Uint8Array>) -> Result<Q::Answer, String> {
    let (send, answer) = oneshot::channel();
    ask(query, file, move |reply| _ = send.send(reply));
    answer.await.unwrap_or(Err("the analysis was stopped".into()))
}

type Reply<Q> = Result<Arc<<Q as Query>::Answer>, String>;
pub type Answer<Q> = Option<Reply<Q>>;

/// The latest answer to a query that changes.
#[derive(Clone)]
pub struct Watched<Q: Query> {
    query: Memo<Option<Q>>,
    /// With the query that it answers.
    latest: RwSignal<Option<(Q, Reply<Q>)>>,
}

impl<Q: Query> Watched<Q> {
    pub fn get(&self) -> Answer<Q> {
        self.latest.read().as_ref().map(|(_, reply)| reply.clone())
    }

    /// The attribute for the element that shows the answer, which fades while the answer is to an
    /// earlier query.
    pub fn aria_busy(self) -> Signal<String> {
        Signal::derive(move || {
            let (query, latest) = (self.query.read(), self.latest.read());
            latest.as_ref().is_some_and(|(asked, _)| query.as_ref() != Some(asked)).to_string()
        })
    }

    fn send_latest(self, busy: Rc<Cell<bool>>) {
        let query = self.query.try_get_untracked().flatten();
        let Some(asked) = query.filter(|_| !busy.replace(true)) else { return };
        ask(asked.clone(), None, move |reply| {
            busy.set(false);
            self.latest.try_set(Some((asked.clone(), reply.map(Arc::new))));
            if self.query.try_get_untracked().flatten() != Some(asked) {
                self.send_latest(busy);
            }
        });
    }
}

impl<Q: Query> Copy for Watched<Q> {}

/// Keeps asking whatever `query` currently gives. The last answer stays until the next arrives.
/// Queries that change faster than they are answered are skipped, so that dragging stays smooth.
pub fn watch<Q: Query>(query: impl Fn() -> Option<Q> + Send + Sync + 'static) -> Watched<Q> {
    let watched = Watched { query: Memo::new(move |_| query()), latest: RwSignal::new(None) };
    let busy = Rc::new(Cell::new(false));
    Effect::new(move || {
        watched.query.track();
        watched.send_latest(busy.clone());
    });
    watched
}
