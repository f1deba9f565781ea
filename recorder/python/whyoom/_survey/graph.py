"""Describes an autograd graph by its distinct nodes, to be compared with one of a smaller batch."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

MOST_NODES = 5000
_ALONG_AXIS = ("Sort", "Topk", "Kthvalue", "Cum", "Softmax", "LogSoftmax", "Roll", "Flip")
"""How the names start of the nodes that relate the entries along one axis."""
_WRAP_AROUND = 1 << 64
"""Some versions give a saved dimension of -1 as an unsigned number."""


def walk(root: Any, goes_past: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    pending, seen = [root], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            if goes_past(node):
                pending += [child for child, _ in node.next_functions]


def _result(node: Any, index: int = 0) -> tuple[str, tuple[int, ...]]:
    metadata = node._input_metadata[index : index + 1]
    is_plain = metadata and not metadata[0].is_nested_tensor
    return node.name(), tuple(metadata[0].shape) if is_plain else ()


def _inputs(node: Any) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple(_result(*edge) for edge in node.next_functions if edge[0] is not None)


def input_elements(node: Any) -> int:
    return max((prod(shape) for _, shape in _inputs(node)), default=1)


def _axis(node: Any) -> int | None:
    if not node.name().startswith(_ALONG_AXIS):
        return None
    dims = getattr(node, "_saved_dims", None) or [getattr(node, "_saved_dim", 0)]
    dim = dims[0] - _WRAP_AROUND if dims[0] >= _WRAP_AROUND // 2 else dims[0]
    return int(dim % max(len(_result(node)[1]), 1))


def describe(root: Any) -> list[dict[str, Any]]:
    def only_adds_up(node: Any) -> bool:
        return input_elements(node) == 1 or node.name().startswith(("SumBack", "MeanBack"))

    in_loss = set(walk(root, only_adds_up))
    nodes = {
        (
            _result(node),
            _inputs(node),
            _axis(node),
            node in in_loss and (only_adds_up(node) or prod(_result(node)[1]) == 1),
        ): None
        for node in walk(root)
    }
    fields = "result", "inputs", "axis", "sums_loss"
    return [dict(zip(fields, node, strict=True)) for node in list(nodes)[:MOST_NODES]]
