//! cuDNN's graph interface, through which torch convolves and attends.
//!
//! Every graph is supported by one engine, and with `WHYOOM_GPU_FASTEST`, by a faster one too.

use std::ffi::c_int;

use super::{NOT_SUPPORTED, destroy};
use crate::{
    exports::{OK, Status, answer, answer_if_asked},
    remarks,
    settings::SETTINGS,
};

pub const WORKSPACES: &str = "cuDNN's workspaces";

/// Of `cudnnBackendAttributeName_t`.
const HEURISTIC_RESULTS: c_int = 202;
const CONFIG_ENGINE: c_int = 300;
const CONFIG_KNOBS: c_int = 302;
const CONFIG_WORKSPACE: c_int = 303;
const CONFIG_SHARED_MEMORY: c_int = 304;
const PLAN_WORKSPACE: c_int = 402;
const GRAPH_ENGINE_COUNT: c_int = 802;
const ENGINE_INDEX: c_int = 1301;
const ENGINE_KNOBS: c_int = 1302;
const ENGINE_NUMERICAL_NOTES: c_int = 1303;
const ENGINE_BEHAVIOUR_NOTES: c_int = 1305;
/// Of `cudnnBackendAttributeType_t`.
const DESCRIPTOR: c_int = 15;
const INT32: c_int = 23;
/// Of `cudnnBackendDescriptorType_t`: forward, and backward for the filter and for the data.
const CONVOLUTIONS: std::ops::RangeInclusive<c_int> = 10..=12;

const USUAL: i64 = 0;
const FASTEST: i64 = 1;

/// All that matters of a descriptor, which it takes over from those that it is made of.
#[derive(Clone, Copy, Default)]
struct Descriptor {
    convolves: bool,
    engine: i64,
}

impl Descriptor {
    fn workspace(self) -> i64 {
        remarks::left_out(WORKSPACES);
        let fastest = SETTINGS.fastest.filter(|_| self.engine == FASTEST);
        if self.convolves { fastest.unwrap_or(SETTINGS.workspace) as i64 } else { 0 }
    }

    /// As cuDNN's heuristics do, it puts the fastest first, whatever that needs.
    fn engines(self) -> &'static [i64] {
        if self.convolves && SETTINGS.fastest.is_some() { &[FASTEST, USUAL] } else { &[USUAL] }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendCreateDescriptor(kind: c_int, out: &mut *mut Descriptor) -> Status {
    let descriptor = Descriptor { convolves: CONVOLUTIONS.contains(&kind), engine: USUAL };
    answer(out, Box::into_raw(Box::new(descriptor)))
}

export!("cudnnBackendDestroyDescriptor", (descriptor: Option<Box<Descriptor>>) { destroy(descriptor) });

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendSetAttribute(
    descriptor: &mut Descriptor,
    name: c_int,
    kind: c_int,
    count: i64,
    values: *const i64,
) -> Status {
    // SAFETY: the caller gives `count` values of this kind, and descriptors that are alive.
    unsafe {
        if name == ENGINE_INDEX {
            descriptor.engine = *values;
        }
        for index in 0..if kind == DESCRIPTOR { count as usize } else { 0 } {
            if let Some(part) = values.cast::<*const Descriptor>().add(index).read().as_ref() {
                descriptor.convolves |= part.convolves;
                descriptor.engine = descriptor.engine.max(part.engine);
            }
        }
    }
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendGetAttribute(
    descriptor: &Descriptor,
    name: c_int,
    kind: c_int,
    room: i64,
    count: Option<&mut i64>,
    out: *mut i64,
) -> Status {
    let parts = match name {
        HEURISTIC_RESULTS => descriptor.engines(),
        CONFIG_ENGINE => &[descriptor.engine],
        CONFIG_KNOBS | ENGINE_KNOBS | ENGINE_NUMERICAL_NOTES | ENGINE_BEHAVIOUR_NOTES => &[],
        _ => {
            let value = match name {
                PLAN_WORKSPACE | CONFIG_WORKSPACE => descriptor.workspace(),
                GRAPH_ENGINE_COUNT => descriptor.engines().len() as i64,
                ENGINE_INDEX => descriptor.engine,
                CONFIG_SHARED_MEMORY => 0,
                _ => {
                    remarks::refuse(format!("cudnnBackendGetAttribute({name})").leak());
                    return NOT_SUPPORTED;
                }
            };
            // SAFETY: the caller gives room for one value of this kind.
            unsafe {
                match kind {
                    INT32 => answer_if_asked(out.cast::<i32>().as_mut(), value as i32),
                    _ => answer_if_asked(out.as_mut(), value),
                }
            };
            return answer_if_asked(count, 1);
        }
    };
    for (index, &engine) in parts.iter().enumerate().take(room as usize) {
        // SAFETY: the caller gives `room` descriptors of its own to fill.
        unsafe {
            **out.cast::<*mut Descriptor>().add(index) = Descriptor { engine, ..*descriptor }
        };
    }
    answer_if_asked(count, parts.len() as i64)
}

no_result!(cudnnBackend [Finalize Execute]);
