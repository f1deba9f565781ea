//! The page: it draws what the worker answers, and computes nothing about memory itself.

mod address;
mod app;
mod browser;
mod chart;
mod client;
mod follow;
mod input;
mod loading;
mod spot;
mod views;
mod widgets;

use js_sys::Function;
use wasm_bindgen::prelude::*;
pub use whyoom_analyzer_wasm::serve;

/// The arguments are `boot.js`'s, and are described in [`browser::Host`].
#[wasm_bindgen]
pub fn start(spawn_worker: Function, decode: Function, blank_page: Function) {
    browser::Host { spawn_worker, decode, blank_page }.install();
    leptos::mount::mount_to_body(views::Page);
}
