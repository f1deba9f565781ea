"""Lets remedies wrap every call of a module, and knows which calls are running."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from whyoom._import_hook import when_imported
from whyoom._patching import replace


class _Thread(threading.local):
    depth = 0
    """How many calls of modules are running."""


_thread = _Thread()


def wrap(wrapper: Callable[..., Any]) -> None:
    """Each call goes to `wrapper(original, module, *arguments, **keywords)`. A later wrapper goes
    around an earlier one."""
    _run_eagerly()
    replace(nn.Module, "_call_impl", wrapper)


def are_wrapped() -> bool:
    return hasattr(nn.Module._call_impl, "__wrapped__")


def track() -> None:
    """Call this after the last `wrap`."""
    replace(nn.Module, "_call_impl", _track)


def _track(original: Callable[..., Any], module: nn.Module, /, *rest: Any, **more: Any) -> Any:
    _thread.depth += 1
    try:
        return original(module, *rest, **more)
    finally:
        _thread.depth -= 1


@functools.cache
def _run_eagerly() -> None:
    """Switches torch.compile off. A compiled model would run without a remedy's wrappers."""
    when_imported("torch._dynamo")(lambda dynamo: setattr(dynamo.config, "disable", True))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_outermost() -> bool:
    """For a wrapper: whether the program itself makes this call, and no module or backward pass."""
    return _thread.depth == 1 and not in_backward()


def in_transform() -> bool:
    """Under `torch.func`, which takes no hooks for saved tensors."""
    return bool(torch._C._are_functorch_transforms_active())


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would now take it. Autocast leaves float64 alone."""
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def lacks_bfloat16(device: Any = None) -> bool:
    """Before Ampere, a card only emulates it, and has no fused attention for it."""
    return has_gpu() and torch.cuda.get_device_capability(device) < (8, 0)


def is_sharded(module: nn.Module) -> bool:
    """By FSDP or DeepSpeed, whose weights are whole only at moments of their choosing."""
    by_fsdp = any(vars(one).get("_is_fsdp_managed_module") for one in module.modules())
    return by_fsdp or any(hasattr(one, "ds_id") for one in module.parameters())


def is_checkpointed_by_program() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


@functools.cache
def has_gpu() -> bool:
    """`is_available()` would start CUDA, before the program may have chosen its devices."""
    return torch.cuda.device_count() > 0


def is_accelerator(device: torch.device) -> bool:
    """With no GPU, the CPU stands in. That saves nothing, but lets results be compared."""
    return device.type == "cuda" or (device.type == "cpu" and not has_gpu())


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor on the accelerator."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    return type(tensor) is Tensor and is_dense and is_accelerator(tensor.device)
