//! All of the recorder's `unsafe` code, behind small safe types.
#![allow(unsafe_code)]

pub mod driver;
pub mod frames;
pub mod heap;
#[cfg_attr(not(all(target_os = "linux", target_arch = "x86_64")), path = "no_hooks.rs")]
pub mod hooks;
pub mod interpreter;
pub mod interrupts;
mod memory;
pub mod observer;
pub mod process;
pub mod termination;
