//! The recorder: hooks add to one [`state::State`], and a background thread streams it to the file.

pub mod api;
mod dataflow;
mod devices;
mod disk;
mod events;
mod facts;
mod followed;
mod host;
mod interception;
mod listener;
mod nodes;
mod operands;
mod probes;
mod reads;
mod rehearsing;
mod repeats;
mod routes;
mod schedule;
mod searcher;
mod settling;
mod sites;
mod state;
mod step_limit;
mod stream;
mod thread;
