"""Finds how high the peak would be if float32 convolutions had large workspaces.

An H200 transposes the input, the filter and the output, as it does in half precision. What older cards
take for a large convolution has not been measured, so the virtual GPU gives it no workspace there.
"""

from typing import Any

import torch

from whyoom import _native
from whyoom._record.facts import add_fact

CONVOLUTIONS = {"cudnn_convolution": 1, "cudnn_convolution_transpose": 1, "convolution_backward": 2}
"""For each operator, the position of its filter. The tensors before that are the others."""

_peaks: dict[int, int] = {}
"""By the device's ordinal."""


def note(name: str, arguments: tuple[Any, ...], result: Any) -> None:
    """Call this after a convolution's kernel."""
    *others, weights = arguments[: CONVOLUTIONS[name] + 1]
    is_transposed = (
        weights.shape[1] > 1 and weights.shape[2:].numel() > 1 and others[0].is_contiguous()
    )
    if weights.is_cuda and weights.dtype == torch.float32 and is_transposed:
        tensors = [weights, *others, *([result] if isinstance(result, torch.Tensor) else [])]
        ordinal = weights.device.index
        peak = _native.counts(ordinal)[0] + sum(4 * tensor.numel() for tensor in tensors)
        _peaks[ordinal] = max(_peaks.get(ordinal, 0), peak)


def tell() -> None:
    for ordinal, peak in _peaks.items():
        add_fact("PeakWithWorkspaces", {"device": {"Cuda": ordinal}, "bytes": peak})
