"""Finds the weight that each element of a loss gets in the gradient.

A mean over 16 samples gives each 1/16. So do four means over four samples, if each is divided by 4.
If the weights are the same, accumulation adds up to the same gradient.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from whyoom._survey import graph
from whyoom._virtual import values

_MEAN = 1
"""The value of a loss's `reduction`."""

Weight = dict[str, float] | str


def _weight(kind: str, gradient: Tensor | None, count: float) -> Weight:
    if gradient is None or (gradient.is_cuda and values.is_made_up(gradient)):
        return "FromValues"
    value = float(values.on_host(gradient) if gradient.is_cuda else gradient)
    return {kind: value / max(count, 1)} if abs(value) < float("inf") else "FromValues"


def of_likelihood(arguments: tuple[Any, ...]) -> Weight | None:
    """For `nll_loss_backward`, whose mean leaves ignored targets out."""
    gradient, _, target, class_weights, reduction, ignored = arguments[:6]
    if gradient.dim() > 0 or not gradient.is_cuda:
        return None
    if reduction != _MEAN:
        return _weight("OfElement", gradient, 1)
    if class_weights is not None:
        return "FromValues"
    is_known = not values.is_made_up(target)
    count = int((values.on_host(target) != ignored).sum()) if is_known else target.numel()
    return _weight("OfElement", gradient, count)


def watch(loss: Tensor, note: Callable[[Weight], None]) -> None:
    """As backward runs, `note` gets the weight of each sum or mean that the loss is made of."""
    for node in graph.walk(loss.grad_fn, lambda node: graph.input_elements(node) == 1):
        name, elements = node.name(), graph.input_elements(node)
        if elements == 1 or name.startswith("NllLoss"):
            continue
        reduction = getattr(node, "_saved_reduction", None)
        is_mean = name.startswith("MeanBackward") or reduction == _MEAN
        is_known = is_mean or reduction is not None or name.startswith("SumBackward")
        kind, count = "OfElement" if is_known else "OfUnknownReduction", elements if is_mean else 1

        def hook(gradients: Any, kind: str = kind, count: int = count) -> None:
            scalar = next((one for one in gradients if one is not None and one.numel() == 1), None)
            note(_weight(kind, scalar, count))

        node.register_prehook(hook)
