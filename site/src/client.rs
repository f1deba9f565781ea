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

pub type Answer<Q> = Option<Result<Arc<<Q as Query>::Answer>, String>>;

/// A signal with the answer to whatever `query` currently gives. The last answer stays until the
/// next arrives. Queries that change faster than they are answered are skipped, so that dragging
/// stays smooth.
pub fn watch<Q: Query>(
    query: impl Fn() -> Option<Q> + Send + Sync + 'static,
) -> ReadSignal<Answer<Q>> {
    let (answer, set_answer) = signal(None);
    let query = Memo::new(move |_| query());
    let busy = Rc::new(Cell::new(false));
    Effect::new(move || {
        query.track();
        send_latest(query, set_answer, busy.clone());
    });
    answer
}

fn send_latest<Q: Query>(
    query: Memo<Option<Q>>,
    answer: WriteSignal<Answer<Q>>,
    busy: Rc<Cell<bool>>,
) {
    let Some(asked) = query.try_get_untracked().flatten().filter(|_| !busy.replace(true)) else {
        return;
    };
    ask(asked.clone(), None, move |reply| {
        busy.set(false);
        answer.try_set(Some(reply.map(Arc::new)));
        if query.try_get_untracked().flatten() != Some(asked) {
            send_latest(query, answer, busy);
        }
    });
}
