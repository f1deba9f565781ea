"""How each family of `calibration/cases.py` is run.

Each function makes its inputs, and passes the calls that are to be measured to `measure`.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "tf32": torch.float32,
    "float32": torch.float32,
    "float64": torch.float64,
    "complex64": torch.complex64,
    "complex128": torch.complex128,
}
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
CELLS = {"LSTM": nn.LSTM, "GRU": nn.GRU, "RNN": nn.RNN}
TRANSFORMS = {"fft": torch.fft.fftn, "rfft": torch.fft.rfftn, "irfft": torch.fft.irfftn}
SOLVERS = {
    "cholesky": torch.linalg.cholesky,
    "lu": torch.linalg.lu_factor,
    "inv": torch.linalg.inv,
    "qr": torch.linalg.qr,
    "eigh": torch.linalg.eigh,
    "svd": partial(torch.linalg.svd, full_matrices=False),
}
SOLVERS_OF_EQUATIONS = {"solve": torch.linalg.solve, "lstsq": torch.linalg.lstsq}


def random(shape, dtype, **options):
    return torch.randn(shape, dtype=DTYPES[dtype], device="cuda", **options)


def warm_up():
    """cuBLAS's workspaces stay once they are made, and would count as kept by the first case."""
    nn.Linear(64, 64, device="cuda")(random((64, 64), "float32")).sum().backward()


def convolution(measure, input, filter, stride, groups, transposed, dtype, layout, benchmark):
    torch.backends.cudnn.allow_tf32 = dtype != "float32"
    torch.backends.cudnn.benchmark = benchmark
    sides = len(input) - 2
    channels_last = torch.channels_last if sides == 2 else torch.channels_last_3d
    order = channels_last if layout == "channels last" else torch.contiguous_format
    x, weight = (random(shape, dtype).to(memory_format=order) for shape in (input, filter))
    padding = [(side - stride + 1) // 2 for side in filter[2:]]
    settings = [stride] * sides, padding, [1] * sides, transposed, [0] * sides, groups

    def call(name, function, *arguments):
        if benchmark:  # The first call tries every algorithm, and later ones take the fastest.
            measure(f"search for {name}", function, *arguments)
        return measure(name, function, *arguments)

    output = call("forward", torch.ops.aten.convolution, x, weight, None, *settings)
    backward = partial(torch.ops.aten.convolution_backward, output, x, weight, None, *settings)
    call("input gradient", backward, [True, False, False])
    call("weight gradient", backward, [False, True, False])


def attention(measure, backend, query, key, mask, dropout, dtype):
    inputs = [random(shape, dtype, requires_grad=True) for shape in (query, key, key)]
    attend = partial(
        F.scaled_dot_product_attention,
        *inputs,
        attn_mask=random((query[0], 1, query[2], key[2]), dtype) if mask == "bias" else None,
        dropout_p=dropout,
        is_causal=mask == "causal",
        enable_gqa=query[1] != key[1],
    )
    with sdpa_kernel(BACKENDS[backend]):
        with torch.no_grad():
            measure("inference", attend)
        output = measure("forward", attend)
        measure("backward", torch.autograd.grad, output, inputs, torch.ones_like(output))


def rnn(measure, cell, input, hidden, layers, bidirectional, dropout, dtype):
    options = {"bidirectional": bidirectional, "dropout": dropout, "dtype": DTYPES[dtype]}
    network = CELLS[cell](input[2], hidden, layers, device="cuda", **options)
    x = random(input, dtype, requires_grad=True)
    with torch.no_grad():
        measure("inference", network.eval(), x)
    output, _ = measure("forward", network.train(), x)
    inputs = [x, *network.parameters()]
    measure("backward", torch.autograd.grad, output, inputs, torch.ones_like(output))


def fft(measure, transform, input, dimensions, dtype):
    function = partial(TRANSFORMS[transform], dim=tuple(range(-dimensions, 0)))
    measure("forward", function, random(input, dtype))


def solver(measure, function, input, dtype):
    matrix = random(input, dtype)
    if input[-1] == input[-2]:  # Symmetric and positive definite, which suits every solver.
        matrix = matrix @ matrix.mT
        matrix.diagonal(dim1=-2, dim2=-1).add_(input[-1])
    if function in SOLVERS:
        measure("forward", SOLVERS[function], matrix)
    else:
        measure("forward", SOLVERS_OF_EQUATIONS[function], matrix, random([*input[:-1], 8], dtype))


OPERATIONS = {run.__name__: run for run in (convolution, attention, rnn, fft, solver)}
