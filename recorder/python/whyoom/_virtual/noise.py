"""Tells which calls are not worth repeating on the host, since they turn noise into noise.

Nearly every operator inside a model is like that, so this is asked first, and has to be quick.
"""

from typing import Any

from torch import Tensor

from whyoom._virtual import values
from whyoom._virtual.schemas import Schema, tensors

NARROWEST_FEATURES = 64
"""A last dimension of this size is taken for a layer's features. Boxes, losses and the scores of a
few actions are narrower."""
_CONSTRAINS = {
    "_softmax",
    "_log_softmax",
    "div",
    "clamp",
    "masked_fill",
    "where",
    "_index_put_impl",
    "scatter",
}
"""Operators that give even made-up scores a form which the program may rely on: they add up to 1,
lie in a range, or rule some choices out."""
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
"""A product with made-up numbers has no such form, however narrow they are."""


def _is_made_up_float(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.is_floating_point() and values.is_made_up(tensor)


def _has_no_values(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.is_floating_point() and not values.has_shadow(tensor)


def _are_features(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and tensor.size(-1) >= NARROWEST_FEATURES and _has_no_values(tensor)


def gives_noise(schema: Schema, arguments: tuple[Any, ...]) -> bool:
    """Whether the call cannot be computed, or could only give made-up floats.

    `scores * 2` gives noise. `scores + mask` does not, if the mask has real values of that shape.
    """
    if not schema.runs_on_host and not schema.written:
        return True
    if not schema.gives_floats or schema.reads_values:
        return False
    given = tensors(arguments)
    if schema.written:
        (position, _, is_overwritten), *others = schema.written
        writes_one = position == 0 and not others and isinstance(arguments[0], Tensor)
        if not (writes_one and _has_no_values(arguments[0])):
            return False
        given = given[1:] if is_overwritten else given
    for tensor in given:
        if tensor.numel() > values.MOST_FLOATS and tensor.is_cuda and tensor.is_floating_point():
            return True
    if schema.name in _PRODUCTS:
        return any(map(_is_made_up_float, given[-2:]))
    features = next(filter(_are_features, given), None)
    if features is None or schema.name.removesuffix("_") in _CONSTRAINS:
        return False
    return all(one.shape != features.shape or values.is_made_up(one) for one in given)
