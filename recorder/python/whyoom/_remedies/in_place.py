"""`in-place`: without gradients, an activation overwrites the result of the layer before it.

That is right only if the program does not read that result again. So the first call from each place
in the code is made as usual, and watched. Later inputs are marked as spent, and raise if they are read.
"""

import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from whyoom._remedies import calls, moving, notes

_ACTIVATIONS = {nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.Mish, nn.Hardswish}
_Place = tuple[object, ...]
_is_harmless: dict[_Place, bool] = {}
"""For each place that has been watched. It is true once an input has been freed unread."""


class _Thread(threading.local):
    last_result: Any = staticmethod(lambda: None)
    """A weak reference to what the latest module returned."""


_thread = _Thread()


class Watched(Tensor):
    on_free: weakref.finalize  # type: ignore[type-arg]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        for tensor in tree_leaves((given, named)):
            if type(tensor) is Watched:
                vars(tensor).pop("on_free").detach()
                tensor.__class__ = Tensor
        return function(*given, **named or {})


class Spent(Tensor):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise notes.Unsupported("the program reads a tensor that `--with in-place` has overwritten")


def _place(activation: nn.Module) -> _Place:
    """The instruction that calls it. A Sequential calls all its layers from one."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "_wrapped_call_impl":
        frame = frame.f_back
    caller = frame.f_back
    is_in_list = caller.f_code is nn.Sequential.forward.__code__
    return caller.f_code, caller.f_lasti, id(activation) if is_in_list else type(activation)


def _may_overwrite(activation: Any, arguments: tuple[Any, ...]) -> bool:
    if type(activation) not in _ACTIVATIONS or activation.inplace or torch.is_grad_enabled():
        return False
    if (
        len(arguments) != 1
        or arguments[0] is not _thread.last_result()
        or activation._forward_hooks
    ):
        return False
    given = arguments[0]
    if not calls.is_plain(given) or given.nbytes <= moving.SMALLEST or given.is_inference() != torch.is_inference_mode_enabled():  # fmt: skip
        return False
    return not moving.has_aliases(given) and not moving.is_held_by_torch(given)


def _activate(original: Any, activation: Any, given: Any) -> Any:
    place = _place(activation)
    if not _is_harmless.get(place):
        result = original(activation, given)
        if place not in _is_harmless:
            _is_harmless[place] = False
            given.on_free = weakref.finalize(given, _is_harmless.__setitem__, place, True)
            given.__class__ = Watched
        return result
    result = given.detach()
    given.data = given.new_empty(0)
    given.__class__ = Spent
    notes.acted("in-place")
    return type(activation).forward(_InPlace(activation), result)


class _InPlace:
    """An activation's settings, with `inplace` on."""

    def __init__(self, activation: nn.Module) -> None:
        vars(self).update(vars(activation), inplace=True)


def _call(original: Any, module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    if not keywords and _may_overwrite(module, arguments):
        result = _activate(original, module, *arguments)
    else:
        result = original(module, *arguments, **keywords)
    # A layer that returns its input, as dropout does, has made nothing of its own.
    is_new = isinstance(result, Tensor) and not any(result is one for one in arguments)
    _thread.last_result = weakref.ref(result) if is_new else lambda: None
    return result


def install() -> None:
    calls.wrap(_call)
