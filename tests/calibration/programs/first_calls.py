"""A small first call of each CUDA library, which loads its kernels and makes its handle."""

import os

import torch
import torch.distributed as distributed
import torch.nn.functional as F
from operations import BACKENDS, random
from torch.nn.attention import sdpa_kernel


def matrix(dtype="float32", **options):
    return random((256, 256), dtype, **options)


def convolve(dtype):
    F.conv2d(random((8, 64, 32, 32), dtype), random((64, 64, 3, 3), dtype))


def attend(backend):
    with sdpa_kernel(BACKENDS[backend]):
        F.scaled_dot_product_attention(*[random((2, 8, 256, 64), "float16")] * 3)


def reduce_alone():
    """With one rank. NCCL's buffers for other ranks need more GPUs than the check has."""
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    distributed.all_reduce(matrix())


FIRST_CALLS = {
    "context": lambda: torch.empty(1, device="cuda"),
    "torch's kernels": lambda: matrix().relu().softmax(0).sum(),
    "cuBLAS": lambda: matrix() @ matrix(),
    "cuBLASLt": lambda: F.linear(matrix("float16"), matrix("float16"), matrix("float16")[0]),
    "backward pass": lambda: (matrix(requires_grad=True) @ matrix()).sum().backward(),
    "cuDNN, float32": lambda: convolve("float32"),
    "cuDNN, float16": lambda: convolve("float16"),
    "efficient attention": lambda: attend("efficient"),
    "flash attention": lambda: attend("flash"),
    "cuDNN's attention": lambda: attend("cudnn"),
    "cuDNN's RNNs": lambda: torch.nn.LSTM(256, 256, device="cuda")(matrix()),
    "cuFFT": lambda: torch.fft.rfft(matrix()),
    "cuSOLVER": lambda: torch.linalg.qr(matrix()),
    "cuSPARSE": lambda: torch.eye(256).to_sparse_csr().cuda() @ matrix(),
    "NCCL, one rank": reduce_alone,
}


def first_call(library):
    FIRST_CALLS[library]()
