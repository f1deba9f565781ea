//! cuDNN's graph interface, through which torch convolves and attends.
//!
//! Every graph is supported by one engine, and with `WHYOOM_GPU_FASTEST`, by a faster one too.

use std::ffi::c_int;

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t::*,
    cudnnBackendDescriptorType_t::*, cudnnDataType_t::*,
};

use super::{NOT_SUPPORTED, destroy};
use crate::{
    exports::{OK, Status, Word, answer, answer_if_asked},
    machine::MILLISECONDS,
    remarks,
    settings::SETTINGS,
};

pub const WORKSPACES: &str = "the workspaces of cuDNN";

// Callers pass these as integers, which may have values that cudarc's enums lack.
const HEURISTIC_RESULTS: c_int = CUDNN_ATTR_ENGINEHEUR_RESULTS as _;
const CONFIG_ENGINE: c_int = CUDNN_ATTR_ENGINECFG_ENGINE as _;
const CONFIG_KNOBS: c_int = CUDNN_ATTR_ENGINECFG_KNOB_CHOICES as _;
const CONFIG_WORKSPACE: c_int = CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE as _;
const CONFIG_SHARED_MEMORY: c_int = CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED as _;
const PLAN_WORKSPACE: c_int = CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE as _;
const GRAPH_ENGINE_COUNT: c_int = CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT as _;
const TENSOR_DTYPE: c_int = CUDNN_ATTR_TENSOR_DATA_TYPE as _;
const TENSOR_DIMS: c_int = CUDNN_ATTR_TENSOR_DIMENSIONS as _;
const TENSOR_STRIDES: c_int = CUDNN_ATTR_TENSOR_STRIDES as _;
const ENGINE_INDEX: c_int = CUDNN_ATTR_ENGINE_GLOBAL_INDEX as _;
const ENGINE_KNOBS: c_int = CUDNN_ATTR_ENGINE_KNOB_INFO as _;
const ENGINE_NUMERICAL_NOTES: c_int = CUDNN_ATTR_ENGINE_NUMERICAL_NOTE as _;
const ENGINE_BEHAVIOUR_NOTES: c_int = CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE as _;
const DESCRIPTOR: c_int = CUDNN_TYPE_BACKEND_DESCRIPTOR as _;
const INT32: c_int = CUDNN_TYPE_INT32 as _;
const CONVOLUTIONS: [c_int; 3] = [
    CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR as _,
    CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR as _,
    CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR as _,
];

const HALVES: [c_int; 2] = [CUDNN_DATA_HALF as _, CUDNN_DATA_BFLOAT16 as _];

/// The indexes of the two engines.
const USUAL: i64 = 0;
const FASTEST: i64 = 1;

/// What the estimate of a workspace needs to know of a descriptor. cuDNN builds descriptors from
/// others, such as an operation from its tensors, and each gathers these facts from its parts.
#[derive(Clone, Copy, Default)]
struct Descriptor {
    convolves: bool,
    engine: i64,
    /// The sum of the elements of all its tensors.
    elements: i64,
    /// Each of these three is true if it is true of any of its tensors.
    is_half: bool,
    is_channels_first: bool,
    has_one_channel: bool,
}

impl Descriptor {
    fn add_part(&mut self, part: &Descriptor) {
        self.convolves |= part.convolves;
        self.engine = self.engine.max(part.engine);
        self.elements += part.elements;
        self.is_half |= part.is_half;
        self.is_channels_first |= part.is_channels_first;
        self.has_one_channel |= part.has_one_channel;
    }

    /// Tensor cores want the channels last, so cuDNN transposes the input, the filter and the output
    /// into its workspace. A depthwise filter, which has one channel, does not use them.
    fn transposed_bytes(self) -> i64 {
        let is_transposed = self.is_half && self.is_channels_first && !self.has_one_channel;
        if is_transposed { 2 * self.elements } else { 0 }
    }

    fn workspace(self) -> i64 {
        remarks::estimated(WORKSPACES);
        let fastest = SETTINGS.fastest.filter(|_| self.engine == FASTEST);
        let bytes = fastest.unwrap_or(SETTINGS.workspace) as i64 + self.transposed_bytes();
        if self.convolves { bytes } else { 0 }
    }

    /// The engines on offer. Like cuDNN's heuristics, it lists the fastest first, whatever that
    /// needs.
    fn engines(self) -> &'static [i64] {
        if self.convolves && SETTINGS.fastest.is_some() { &[FASTEST, USUAL] } else { &[USUAL] }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendCreateDescriptor(kind: c_int, out: &mut *mut Descriptor) -> Status {
    let descriptor =
        Descriptor { convolves: CONVOLUTIONS.contains(&kind), ..Descriptor::default() };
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
        let numbers = || std::slice::from_raw_parts(values, count as usize);
        match name {
            ENGINE_INDEX => descriptor.engine = *values,
            TENSOR_DTYPE => descriptor.is_half = HALVES.contains(&*values.cast()),
            TENSOR_STRIDES => descriptor.is_channels_first = numbers().get(1) != Some(&1),
            TENSOR_DIMS => {
                descriptor.elements = numbers().iter().product();
                descriptor.has_one_channel = numbers().get(1) == Some(&1);
            }
            _ if kind == DESCRIPTOR && count > 0 => {
                let parts = numbers().iter().filter_map(|&at| (at as *const Descriptor).as_ref());
                parts.for_each(|part| descriptor.add_part(part));
            }
            _ => {}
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
    let all = parts.len() as i64;
    answer_if_asked(count, if room > 0 { all.min(room) } else { all })
}

// Under `cudnn.benchmark`, the engine that was listed as the fastest turns out to be the slower
// one.
export!("cudnnBackendExecute", (_handle: Word, plan: &Descriptor) {
    MILLISECONDS.set(if plan.engine == FASTEST { 2.0 } else { 1.0 });
    OK
});
no_result!(cudnnBackend[Finalize]);
