//! All of the recorder's `unsafe` code, behind small safe types.
#![allow(unsafe_code)]

pub mod attach;
pub mod driver;
pub mod frames;
pub mod heap;
pub mod hooks;
pub mod interpreter;
pub mod interrupts;
mod memory;
pub mod observer;
pub mod platform;
pub mod process;
pub mod termination;
