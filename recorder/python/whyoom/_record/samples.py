"""Samples a model's inputs, and the graph that a backward call is about to run."""

from itertools import islice
from typing import Any

import torch

from whyoom import _native
from whyoom._search import stack_frames, tensor_info

_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_MOST_INPUTS = 8


def report_inputs() -> None:
    """Records the tensors that the outermost module was called with, also inside a list or a
    dict."""
    if call := next(
        (frame for frame in stack_frames.running() if frame.f_code is _MODULE_CALL), None
    ):
        variables = dict(stack_frames.variables(call))
        parts = [*_parts(variables.get("args")), *_parts(variables.get("kwargs"))]
        parts = [inner for part in parts for inner in (part, *_parts(part))]
        tensors = [part for part in parts if issubclass(type(part), torch.Tensor)]
        _native.add_call(
            [
                (tensor_info.dims(tensor), tensor_info.dtype(tensor), tensor_info.address(tensor))
                for tensor in tensors[:_MOST_INPUTS]
                if tensor_info.is_plain(type(tensor))
            ]
        )


def _parts(value: Any) -> list[Any]:
    for base, items in ((dict, dict.values), (tuple, tuple.__iter__), (list, list.__iter__)):
        if issubclass(type(value), base):
            return list(islice(items(value), 4 * _MOST_INPUTS))
    return []


def report_graph(roots: Any, deadline: float) -> None:
    """Records the nodes of the graph under `roots`, and what each has saved."""
    walk = tensor_info.GraphWalk(deadline)
    tensors = [root for root in roots if issubclass(type(root), torch.Tensor)]
    nodes = [node for root in tensors for node in walk.nodes(tensor_info.grad_fn(root))]
    parameters = [leaf for leaf in walk.leaves if issubclass(type(leaf), torch.nn.Parameter)]
    inputs = [leaf for leaf in walk.leaves if not issubclass(type(leaf), torch.nn.Parameter)]
    # Oldest first, so that a storage counts where it was first saved.
    rows = [
        (node.name, node.number, node.saved) for node in sorted(nodes, key=lambda node: node.number)
    ]
    _native.add_graph(
        walk.finished, rows, tensor_info.addresses(parameters), tensor_info.addresses(inputs)
    )
