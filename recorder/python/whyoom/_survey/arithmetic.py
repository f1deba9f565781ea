"""Counts an operator's multiplications, for those that do nearly all of a model's work."""

from math import prod
from typing import Any

_PRODUCTS = {"mm": 0, "bmm": 0, "_int_mm": 0, "_scaled_mm": 0, "addmm": 1, "baddbmm": 1}
"""With the position of the left factor."""


def _convolution(result_or_input: Any, weight: Any) -> int:
    """Each element of the side that has the filter's first dimension meets one whole filter."""
    return int(result_or_input.numel() * prod(weight.shape[1:]))


def multiplications(name: str, arguments: tuple[Any, ...]) -> int:
    if name in _PRODUCTS:
        left, right = arguments[_PRODUCTS[name] :][:2]
        return int(left.numel() * right.shape[-1])
    if name.startswith("_scaled_dot_product"):
        is_backward = name.endswith("backward")
        query, key = arguments[is_backward:][:2]
        return int((2 + 2 * is_backward) * query.numel() * key.shape[-2])
    if name in ("cudnn_convolution", "_conv_depthwise2d"):
        image, weight = arguments[:2]
        stride = arguments[3] if name == "cudnn_convolution" else arguments[4]
        return int(image.numel() // image.shape[1] * weight.numel() // prod(stride))
    if name == "cudnn_convolution_transpose":
        return _convolution(*arguments[:2])
    if name == "convolution_backward":
        gradient, image, weight, *_, is_transposed, _, _, wanted = arguments
        return _convolution(image if is_transposed else gradient, weight) * sum(wanted[:2])
    return 0
