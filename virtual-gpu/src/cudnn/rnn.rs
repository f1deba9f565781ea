//! cuDNN's recurrent networks: where their weights lie, and an estimate of what they keep.

use std::ffi::c_int;

use cudarc::cudnn::sys::{cudnnDataType_t, cudnnForwardMode_t, cudnnRNNMode_t};

use super::{Layout, create, destroy};
use crate::{
    exports::{Status, Word, answer, answer_if_asked},
    remarks,
};

const LSTM: c_int = cudnnRNNMode_t::CUDNN_LSTM as _;
const GRU: c_int = cudnnRNNMode_t::CUDNN_GRU as _;
const TRAINING: c_int = cudnnForwardMode_t::CUDNN_FWD_MODE_TRAINING as _;
const FLOAT: c_int = cudnnDataType_t::CUDNN_DATA_FLOAT as _;
const DOUBLE: c_int = cudnnDataType_t::CUDNN_DATA_DOUBLE as _;
const WORKSPACE_PER_PASS: usize = 8 << 20;

#[derive(Default)]
struct Network {
    dtype: c_int,
    cell: c_int,
    gates: usize,
    directions: usize,
    layers: usize,
    input: usize,
    hidden: usize,
    /// The hidden size, unless it is projected to a smaller one.
    output: usize,
}

#[derive(Default)]
struct Batch {
    tokens: usize,
}

impl Network {
    fn element_bytes(&self) -> usize {
        match self.dtype {
            FLOAT => 4,
            DOUBLE => 8,
            _ => 2,
        }
    }

    /// The rows and columns of each matrix of one direction of one layer: each gate's for the
    /// input, each gate's for the state, and then the projection.
    fn matrices(&self, pass: usize) -> Vec<[usize; 2]> {
        let input = if pass < self.directions { self.input } else { self.directions * self.output };
        let mut all =
            [input, self.output].map(|columns| vec![[self.hidden, columns]; self.gates]).concat();
        all.extend((self.output != self.hidden).then_some([self.output, self.hidden]));
        all
    }

    /// The offset of a matrix in the weights, in elements. A pass is one direction of one layer.
    /// All matrices lie before all biases.
    fn elements_before(&self, pass: usize, matrix: usize) -> usize {
        let earlier = (0..pass).flat_map(|pass| self.matrices(pass));
        let all = earlier.chain(self.matrices(pass).into_iter().take(matrix));
        all.map(|[rows, columns]| rows * columns).sum()
    }

    fn elements_before_bias(&self, pass: usize, bias: usize) -> usize {
        self.elements_before(self.passes(), 0) + (2 * self.gates * pass + bias) * self.hidden
    }

    fn weight_bytes(&self) -> usize {
        self.elements_before_bias(self.passes(), 0) * self.element_bytes()
    }

    fn passes(&self) -> usize {
        self.layers * self.directions
    }
}

export!("cudnnCreateRNNDescriptor", (network: &mut *mut Network) { create(network) });
export!("cudnnDestroyRNNDescriptor", (network: Option<Box<Network>>) { destroy(network) });
export!("cudnnCreateRNNDataDescriptor", (batch: &mut *mut Batch) { create(batch) });
export!("cudnnDestroyRNNDataDescriptor", (batch: Option<Box<Batch>>) { destroy(batch) });

#[unsafe(no_mangle)]
extern "C" fn cudnnSetRNNDescriptor_v8(
    network: &mut Network,
    _algorithm: c_int,
    cell: c_int,
    _bias: c_int,
    is_bidirectional: c_int,
    _input_mode: c_int,
    dtype: c_int,
    _precision: c_int,
    _math: c_int,
    input: u32,
    hidden: u32,
    output: u32,
    layers: u32,
) -> Status {
    let gates = match cell {
        LSTM => 4,
        GRU => 3,
        _ => 1,
    };
    let [input, hidden, output, layers] = [input, hidden, output, layers].map(|size| size as usize);
    let directions = 1 + is_bidirectional as usize;
    answer(network, Network { dtype, cell, gates, directions, layers, input, hidden, output })
}

export!("cudnnSetRNNDataDescriptor", (batch: &mut Batch, _dtype: c_int, _layout: c_int, longest: u32, size: u32) {
    answer(batch, Batch { tokens: longest as usize * size as usize })
});
export!("cudnnGetRNNWeightSpaceSize", (_handle: Word, network: &Network, bytes: &mut usize) {
    answer(bytes, network.weight_bytes())
});

#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNWeightParams(
    _handle: Word,
    network: &Network,
    pass: u32,
    _bytes: usize,
    weights: Word,
    index: u32,
    matrix: Option<&mut Layout>,
    matrix_at: Option<&mut Word>,
    bias: Option<&mut Layout>,
    bias_at: Option<&mut Word>,
) -> Status {
    let (pass, index, dtype) = (pass as usize, index as usize, network.dtype);
    let [rows, columns] = network.matrices(pass)[index].map(|size| size as c_int);
    answer_if_asked(matrix, Layout { dtype, dims: vec![1, rows, columns] });
    answer_if_asked(bias, Layout { dtype, dims: vec![1, rows, 1] });
    answer_if_asked(
        matrix_at,
        weights + network.elements_before(pass, index) * network.element_bytes(),
    );
    answer_if_asked(
        bias_at,
        weights + network.elements_before_bias(pass, index) * network.element_bytes(),
    )
}

/// An estimate, since cuDNN does not document its sizes. It was fitted to 126 networks on an H200.
///
/// For the backward pass, each layer keeps some values for every token and hidden unit, and the last
/// layer one fewer, as its output is the program's. The workspace has one layer's gates and two of
/// its states, a copy of the weights, and a fixed part for each direction of each layer.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNTempSpaceSizes(
    _handle: Word,
    network: &Network,
    mode: c_int,
    batch: &Batch,
    workspace: &mut usize,
    reserve: Option<&mut usize>,
) -> Status {
    remarks::estimated("the memory of recurrent layers");
    let state = batch.tokens * network.hidden * network.element_bytes();
    let per_layer = match network.cell {
        LSTM => 6,
        GRU => 7,
        _ => 2,
    };
    let values = (per_layer * network.layers - 1) * network.directions;
    let kept = if mode == TRAINING { values * state } else { 0 };
    *workspace = (network.gates + 2) * network.directions * state
        + network.weight_bytes()
        + WORKSPACE_PER_PASS * network.passes();
    answer_if_asked(reserve, kept)
}

no_result!(cudnnRNN [Forward BackwardData_v8 BackwardWeights_v8]);
