//! cuDNN's graph interface, through which torch convolves and attends.
//!
//! Every graph is supported by one engine. A convolution also has one that needs no workspace for its
//! tensors, perhaps one for TF32, and with `WHYOOM_GPU_FASTEST`, a faster one.

use std::ffi::c_int;

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t::*,
    cudnnBackendDescriptorType_t::*, cudnnBackendNumericalNote_t::*, cudnnDataType_t::*,
};

use super::{
    NOT_SUPPORTED,
    convolution::{Convolution, Pass, Tensor},
    destroy,
};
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
const NUMERICAL_NOTE: c_int = CUDNN_TYPE_NUMERICAL_NOTE as _;
const FILTER_STRIDES: c_int = CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES as _;
const PASSES: [(c_int, Pass); 3] = [
    (CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR as _, Pass::Forward),
    (CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR as _, Pass::InputGradient),
    (CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR as _, Pass::FilterGradient),
];
// A convolution's three tensors, or their gradients, in each pass.
const INPUTS: [c_int; 3] = [
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X as _,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX as _,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X as _,
];
const FILTERS: [c_int; 3] = [
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W as _,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W as _,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW as _,
];
const OUTPUTS: [c_int; 3] = [
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y as _,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY as _,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY as _,
];

const HALVES: [c_int; 2] = [CUDNN_DATA_HALF as _, CUDNN_DATA_BFLOAT16 as _];

/// The indexes of the engines.
const USUAL: i64 = 0;
const FASTEST: i64 = 1;
const FRUGAL: i64 = 2;
/// torch passes it over unless `allow_tf32` is on.
const TF32: i64 = 3;

/// What the estimate of a workspace needs to know of a descriptor. cuDNN builds descriptors from
/// others, such as an operation from its tensors, and each gathers these facts from its parts.
#[derive(Clone, Copy, Default)]
struct Descriptor {
    engine: i64,
    /// Only a tensor's own descriptor has this.
    tensor: Tensor,
    /// Only that of a convolution's settings has this.
    is_strided: bool,
    convolution: Option<Convolution>,
}

impl Descriptor {
    /// `name` is the attribute that `part` is set as.
    fn add_part(&mut self, name: c_int, part: &Descriptor) {
        self.engine = self.engine.max(part.engine);
        match &mut self.convolution {
            None => self.convolution = part.convolution,
            Some(own) if INPUTS.contains(&name) => own.input = part.tensor,
            Some(own) if FILTERS.contains(&name) => own.filter = part.tensor,
            Some(own) if OUTPUTS.contains(&name) => own.output = part.tensor,
            Some(own) => own.is_strided |= part.is_strided,
        }
    }

    fn workspace(self) -> i64 {
        remarks::estimated(WORKSPACES);
        let fastest = SETTINGS.fastest.filter(|_| self.engine == FASTEST);
        let further = fastest.unwrap_or(SETTINGS.workspace) as i64;
        match self.convolution {
            None => 0,
            Some(_) if self.engine == FRUGAL => further,
            Some(it) => further + it.workspace(SETTINGS.gpu.capability.0, self.engine == TF32),
        }
    }

    /// The engines on offer. Like cuDNN's heuristics, it lists the fastest first, whatever that
    /// needs.
    fn engines(self) -> &'static [i64] {
        let has_tf32 = self.convolution.map(|it| it.transposes_tf32(SETTINGS.gpu.capability.0));
        match (has_tf32, SETTINGS.fastest) {
            (None, _) => &[USUAL],
            (Some(false), None) => &[USUAL, FRUGAL],
            (Some(true), None) => &[TF32, USUAL, FRUGAL],
            (Some(false), Some(_)) => &[FASTEST, USUAL, FRUGAL],
            (Some(true), Some(_)) => &[FASTEST, TF32, USUAL, FRUGAL],
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendCreateDescriptor(kind: c_int, out: &mut *mut Descriptor) -> Status {
    let pass = PASSES.into_iter().find(|&(its, _)| its == kind);
    let convolution = pass.map(|(_, pass)| Convolution { pass, ..Convolution::default() });
    let descriptor = Descriptor { convolution, ..Descriptor::default() };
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
            TENSOR_DTYPE => descriptor.tensor.is_half = HALVES.contains(&*values.cast()),
            TENSOR_STRIDES => descriptor.tensor.is_channels_first = numbers().get(1) != Some(&1),
            TENSOR_DIMS => {
                let dim = |axis: usize| numbers().get(axis).copied().unwrap_or(1);
                let (count, channels, sides) = (dim(0), dim(1), [2, 3, 4].map(dim));
                descriptor.tensor = Tensor { count, channels, sides, ..descriptor.tensor };
            }
            FILTER_STRIDES => descriptor.is_strided = numbers().iter().any(|&stride| stride > 1),
            _ if kind == DESCRIPTOR && count > 0 => {
                let parts = numbers().iter().filter_map(|&at| (at as *const Descriptor).as_ref());
                parts.for_each(|part| descriptor.add_part(name, part));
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
        ENGINE_NUMERICAL_NOTES if descriptor.engine != TF32 => &[],
        CONFIG_KNOBS | ENGINE_KNOBS | ENGINE_BEHAVIOUR_NOTES => &[],
        _ => {
            let value = match name {
                ENGINE_NUMERICAL_NOTES => CUDNN_NUMERICAL_NOTE_TENSOR_CORE as i64,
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
                    INT32 | NUMERICAL_NOTE => {
                        answer_if_asked(out.cast::<i32>().as_mut(), value as i32)
                    }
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

// Under `cudnn.benchmark`, the engine that was listed as the fastest turns out to be slower
// than the usual one.
export!("cudnnBackendExecute", (_handle: Word, plan: &Descriptor) {
    MILLISECONDS.set(match plan.engine { TF32 => 0.5, USUAL => 1.0, _ => 2.0 });
    OK
});
no_result!(cudnnBackend[Finalize]);
