"""`offload` and `stream`: decides which weights are on the GPU. `paging.py` moves them.

Weights come a unit at a time. Under `offload` a unit is a model that the program calls, and under
`stream` it is a block, or a layer outside any block. When a unit comes, the idle ones leave.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._remedies import calls, notes, paging
from whyoom._remedies.blocks import Blocks

_CONVERSIONS = {"to", "cuda", "cpu", "half", "float", "double", "bfloat16"}
"""The methods of `nn.Module` that change only a weight's device, dtype or memory format."""


class Residence:
    def __init__(self, remedy: str, kept_bytes: int) -> None:
        self._remedy, self._kept_bytes = remedy, kept_bytes
        self._blocks = Blocks()
        self._in_use = Counter[int]()
        """For each weight's id, how many running calls need it."""
        self._kept: set[int] = set()
        """The ids of the weights that stay between the calls of the latest model."""

    def call(self, original: Any, module: nn.Module, /, *rest: Any, **more: Any) -> Any:
        weights = self._unit(module)
        ids = Counter(map(id, weights))
        with paging.lock:
            if calls.is_outermost():
                self._start_model(module)
            self._in_use += ids
        try:
            paging.fetch(weights)
            return original(module, *rest, **more)
        finally:
            with paging.lock:
                self._in_use -= ids

    def _unit(self, module: nn.Module) -> list[Tensor]:
        is_whole = calls.is_outermost() if self._remedy == "offload" else module in self._blocks
        weights: list[Tensor] = list(module.parameters(recurse=is_whole))
        if isinstance(module, nn.TransformerEncoder):
            # It looks at its first layer's weights to choose a path, and the paths pad differently.
            weights += module.layers[0].parameters()
        return weights

    def _start_model(self, model: nn.Module) -> None:
        self._kept, room = set(), self._kept_bytes
        for weight in model.parameters():
            paging.adopt(weight)
            if paging.is_paged(weight) and weight.nbytes <= room:
                self._kept.add(id(weight))
                room -= weight.nbytes
        self.make_room(model.parameters() if self._remedy == "offload" else [])

    def make_room(self, wanted: Iterable[Tensor]) -> None:
        if self._remedy == "offload" and calls.in_backward():
            return  # A block that is computed again would push the rest of its model out.
        staying = {*map(id, wanted), *self._in_use, *self._kept}
        if paging.evict(one for one in paging.present() if id(one) not in staying):
            notes.acted(self._remedy)

    def note_new(self, weight: Tensor | None) -> None:
        """For a model that is built or loaded on the GPU: each weight pushes the earlier ones out."""
        if weight is not None and not calls.in_backward():
            paging.adopt(weight)
            if paging.is_paged(weight):
                self.make_room([weight])

    def apply(self, original: Any, module: nn.Module, fn: Any, *rest: Any, **more: Any) -> Any:
        """Wraps `Module._apply`, which `.to()`, `.cuda()` and `.half()` share."""
        owner, _, name = getattr(fn, "__qualname__", "").partition(".<locals>")[0].partition(".")
        if owner != "Module" or name not in _CONVERSIONS:
            return original(module, fn, *rest, **more)

        def convert(tensor: Tensor) -> Tensor:
            if paging.can_page(tensor) or paging.is_paged(tensor):
                paging.move(tensor, fn)
            if paging.is_paged(tensor):
                notes.acted(self._remedy)
                return tensor
            return fn(tensor)  # type: ignore[no-any-return]

        return original(module, convert, *rest, **more)

    def set_tensor(self, original: Any, module: nn.Module, tensor_name: str, *rest: Any, **more: Any) -> None:  # fmt: skip
        """Wraps the function with which Accelerate and diffusers load each weight."""
        original(module, tensor_name, *rest, **more)
        path, _, name = tensor_name.rpartition(".")
        self.note_new(module.get_submodule(path)._parameters.get(name))


def _keep_trained(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer writes to weights without counting that as a change."""
    weights = (one for group in optimizer.param_groups for one in group["params"])
    paging.keep_for_good([one for one in weights if one.grad is not None])


def _keep_given_model(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Wraps a function that hands a model's weights to compiled code."""
    for given in (*arguments, *keywords.values()):
        if isinstance(given, nn.Module) and "_parameters" in vars(given):
            paging.keep_for_good(given.parameters())
    return original(*arguments, **keywords)


def _new_parameter(original: Any, cls: type, data: Any = None, *rest: Any, **more: Any) -> Any:
    """`nn.Parameter(other.weight)` refuses a subclass."""
    if type(data) in (paging.Absent, paging.Present, paging.AbsentAlias):
        paging.fetch_arguments([data])
        data = data.detach()
    return original(cls, data, *rest, **more)


def install(remedy: str, kept_bytes: int = 0) -> None:
    if not hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        raise notes.Unsupported(f"`{remedy}` needs torch 2.6 or later")
    residence = Residence(remedy, kept_bytes)
    paging.make_room = residence.make_room
    calls.wrap(residence.call)
    replace(nn.Module, "_apply", residence.apply)
    replace(nn.Parameter, "__new__", _new_parameter)
    nn.modules.module.register_module_parameter_registration_hook(
        lambda _module, _name, weight: residence.note_new(weight)
    )
    register_optimizer_step_pre_hook(_keep_trained)
    replace(nn.parallel.DistributedDataParallel, "__init__", _keep_given_model)
    replace(nn.DataParallel, "replicate", _keep_given_model)
    for name in ("script", "trace", "trace_module"):
        replace(torch.jit, name, _keep_given_model)
    _install_in_loaders(residence)


def _install_in_loaders(residence: Residence) -> None:
    """`from_pretrained` would otherwise reserve the whole model's room, and read ahead into it."""
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    when_imported("accelerate.utils.modeling")(
        lambda module: replace(module, "set_module_tensor_to_device", residence.set_tensor)
    )
    when_imported("transformers.modeling_utils")(
        lambda module: replace(module, "caching_allocator_warmup", lambda *_, **__: None)
    )
    when_imported("diffusers.models.model_loading_utils")(
        lambda module: replace(module, "_caching_allocator_warmup", lambda *_, **__: None)
    )
