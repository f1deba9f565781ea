"""Gives values to the results of collectives, as if every rank held the same as this one."""

from typing import Any

import torch
from torch import Tensor

from whyoom._virtual import remarks, values
from whyoom._virtual.call import Call
from whyoom._virtual.schemas import tensors

_SUM = 0
"""The number of `ReduceOp.SUM`."""


def _read(tensor: Tensor) -> Tensor:
    return values.on_host(tensor) if tensor.is_cuda else tensor


def _write(output: Tensor, source: Tensor, factor: int) -> None:
    """Repeats the source to fill the output, or takes its first part."""
    if output.is_cuda and not (values.is_small(output) and values.is_small(source)):
        return values.mark(output, True)
    if source.numel():
        flat = _read(source).flatten().repeat(-(-output.numel() // source.numel()))
        result = flat[: output.numel()].view(output.shape)
        result = result if factor == 1 or result.dtype == torch.bool else result * factor
        if output.is_cuda:
            values.store(output, result, values.is_made_up(source))
        else:
            output.copy_(result)


def complete(call: Call) -> None:
    """Call this after a collective's kernel. A sum is multiplied by the number of ranks."""
    names = (argument.name for argument in call.op._schema.arguments)
    given: dict[str, Any] = dict(zip(names, call.arguments, strict=False))
    if "process_group" not in given:
        return
    if call.name in ("send", "recv_", "recv_any_source_") or given.get("root_rank"):
        return remarks.tell_here("RanksDiffer")
    outputs, sources = (list(tensors(argument)) for argument in call.arguments[:2])
    is_sum = "reduce_op" in given and given["reduce_op"].op() == _SUM
    factor = torch.distributed.ProcessGroup.unbox(given["process_group"]).size() if is_sum else 1
    if not sources and not is_sum:
        return
    for index, output in enumerate(outputs):
        _write(output, sources[index * len(sources) // len(outputs)] if sources else output, factor)
