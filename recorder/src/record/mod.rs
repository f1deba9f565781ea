//! The recorder: hooks add to one [`state::State`], and a background thread streams it to the file.

pub mod api;
mod devices;
mod events;
mod facts;
mod listener;
mod nodes;
mod probes;
mod reads;
mod schedule;
mod sites;
mod state;
mod stream;
mod thread;
