//! The analysis in a Web Worker. It owns the loaded traces, and answers the page's [`queries`].
//!
//! A message is a postcard [`queries::Request`], with a file's bytes beside it if it opens one.
//! Each gets one reply, in order. Numbers in between are the progress of the work.

mod drawing;
mod opening;
pub mod queries;
mod session;

use std::cell::RefCell;

use js_sys::Uint8Array;
use wasm_bindgen::prelude::*;
use web_sys::DedicatedWorkerGlobalScope;

use crate::session::Session;

thread_local! {
    static SESSION: RefCell<Session> = RefCell::default();
}

#[wasm_bindgen]
pub fn serve(request: &[u8], file: Option<Vec<u8>>) -> Result<(), JsValue> {
    let scope: DedicatedWorkerGlobalScope = js_sys::global().unchecked_into();
    let request: queries::Request =
        postcard::from_bytes(request).map_err(|error| error.to_string())?;
    let reply = SESSION.with_borrow_mut(|session| {
        session.file = file;
        request.answer(session, &mut |done| drop(scope.post_message(&done.into())))
    });
    scope.post_message(&Uint8Array::from(&reply[..]))
}
