//! cuDNN: its handle, the descriptors of its older interface, and the small operators.

mod convolution;
mod graph;
mod rnn;

use std::ffi::c_int;

use cudarc::cudnn::sys::cudnnStatus_t;

use crate::{
    exports::{OK, Status, Word, answer},
    remarks,
    settings::SETTINGS,
};

const NOT_SUPPORTED: Status = cudnnStatus_t::CUDNN_STATUS_NOT_SUPPORTED as _;
/// One generator's state for each thread of one block on each multiprocessor.
const DROPOUT_STATE_BYTES: usize = 48 * 256;

/// The descriptor of a tensor or a filter.
#[derive(Default)]
struct Layout {
    dtype: c_int,
    dims: Vec<c_int>,
}

impl Layout {
    fn new(dtype: c_int, count: c_int, dims: *const c_int) -> Self {
        // SAFETY: the caller gives that many dimensions.
        Layout { dtype, dims: unsafe { std::slice::from_raw_parts(dims, count as usize) }.into() }
    }

    /// Writes the layout to the caller's pointers, with the strides of a contiguous tensor.
    fn write_out(
        &self,
        room: c_int,
        dtype: &mut c_int,
        count: &mut c_int,
        dims: *mut c_int,
        strides: *mut c_int,
    ) -> Status {
        for (axis, &dim) in self.dims.iter().enumerate().take(room as usize) {
            // SAFETY: the caller has said that there is room. A filter has no strides.
            unsafe {
                dims.add(axis).write(dim);
                if !strides.is_null() {
                    strides.add(axis).write(self.dims[axis + 1..].iter().product());
                }
            }
        }
        *dtype = self.dtype;
        answer(count, self.dims.len() as c_int)
    }
}

fn create<T: Default>(descriptor: &mut *mut T) -> Status {
    answer(descriptor, Box::into_raw(Box::default()))
}

fn destroy<T>(descriptor: Option<Box<T>>) -> Status {
    drop(descriptor);
    OK
}

export_all!(cudnnCreate [TensorDescriptor FilterDescriptor], (layout: &mut *mut Layout) { create(layout) });
export_all!(cudnnDestroy [TensorDescriptor FilterDescriptor], (layout: Option<Box<Layout>>) { destroy(layout) });
export!("cudnnSetTensorNdDescriptor", (layout: &mut Layout, dtype: c_int, count: c_int, dims: *const c_int) {
    answer(layout, Layout::new(dtype, count, dims))
});
export!("cudnnSetFilterNdDescriptor", (layout: &mut Layout, dtype: c_int, _format: c_int, count: c_int, dims: *const c_int) {
    answer(layout, Layout::new(dtype, count, dims))
});
export!(
    "cudnnGetTensorNdDescriptor",
    (layout: &Layout, room: c_int, dtype: &mut c_int, count: &mut c_int, dims: *mut c_int, strides: *mut c_int) {
        layout.write_out(room, dtype, count, dims, strides)
    }
);
export!(
    "cudnnGetFilterNdDescriptor",
    (layout: &Layout, room: c_int, dtype: &mut c_int, format: &mut c_int, count: &mut c_int, dims: *mut c_int) {
        *format = 0;
        layout.write_out(room, dtype, count, dims, std::ptr::null_mut())
    }
);

export!("cudnnGetStream", (_handle: Word, stream: &mut Word) { answer(stream, 0) });
export!("cudnnDropoutGetStatesSize", (_handle: Word, bytes: &mut usize) {
    answer(bytes, DROPOUT_STATE_BYTES * SETTINGS.gpu.multiprocessors as usize)
});

/// Functions that give a workspace's size in bytes, after one argument for each `_`.
macro_rules! sizes_workspace {
    ($names:tt after $($skipped:tt)*) => {
        export_all!(cudnnGet $names, ($($skipped: Word,)* bytes: &mut usize) {
            remarks::estimated(graph::WORKSPACES);
            answer(bytes, 0)
        });
    };
}

sizes_workspace!([BatchNormalizationTrainingExReserveSpaceSize CTCLossWorkspaceSize_v8] after _ _ _ _ _);
sizes_workspace!([BatchNormalizationForwardTrainingExWorkspaceSize CTCLossWorkspaceSize] after _ _ _ _ _ _ _ _);
sizes_workspace!([BatchNormalizationBackwardExWorkspaceSize] after _ _ _ _ _ _ _ _ _ _);

makes_handle!(cudnn[Create]);
makes_handle!(cudnnCreate [
    ActivationDescriptor CTCLossDescriptor ConvolutionDescriptor DropoutDescriptor
    PoolingDescriptor SpatialTransformerDescriptor
]);
no_result!(cudnnDestroy [
    ActivationDescriptor CTCLossDescriptor ConvolutionDescriptor DropoutDescriptor
    SpatialTransformerDescriptor
]);
no_result!(cudnnSet [
    Stream ActivationDescriptor CTCLossDescriptorEx CTCLossDescriptor_v9 ConvolutionGroupCount
    ConvolutionMathType ConvolutionNdDescriptor DropoutDescriptor Pooling2dDescriptor
    SpatialTransformerNdDescriptor
]);
no_result!(cudnn [
    Destroy RestoreDropoutDescriptor BatchNormalizationBackwardEx BatchNormalizationForwardInference
    BatchNormalizationForwardTrainingEx CTCLoss CTCLoss_v8 PoolingForward
    SpatialTfGridGeneratorBackward SpatialTfGridGeneratorForward SpatialTfSamplerBackward
    SpatialTfSamplerForward
]);
// torch convolves through these only under TORCH_CUDNN_V8_API_DISABLED.
not_modelled!(NOT_SUPPORTED, cudnnConvolution [Forward BackwardData BackwardFilter BiasActivationForward]);
not_modelled!(NOT_SUPPORTED, cudnnFindConvolution [ForwardAlgorithmEx BackwardDataAlgorithmEx BackwardFilterAlgorithmEx]);
not_modelled!(
    NOT_SUPPORTED,
    [cudnnGetConvolutionForward cudnnGetConvolutionBackwardData cudnnGetConvolutionBackwardFilter] * [Algorithm_v7 WorkspaceSize]
);
