"""Finds a model's blocks: the units that are checkpointed, and whose weights are streamed."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from whyoom._patching import replace

_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_moved = weakref.WeakSet[nn.Module]()
"""The modules that were moved to a device. A loop over `model.layers` calls no model as a whole,
but has moved one."""


def _is_composite(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _repeats(module: nn.Module) -> bool:
    """Whether it is a list that has two composite modules of one class."""
    kinds = Counter(type(child) for child in module.children() if _is_composite(child))
    return isinstance(module, _LISTS) and any(count > 1 for count in kinds.values())


def find(model: nn.Module) -> Iterator[nn.Module]:
    """The largest composite parts that have no list of repeated parts inside.

    In a ResNet, `layer1` is such a list, so the blocks are `layer1.0`, `layer1.1` and so on.
    """
    for child in filter(_is_composite, model.children()):
        has_forward = type(child).forward is not nn.Module.forward
        if has_forward and not any(map(_repeats, child.modules())):
            yield child
        else:
            yield from find(child)


def _named(model: nn.Module, names: list[str]) -> Iterator[nn.Module]:
    for path, module in model.named_modules():
        if type(module).__name__ in names or any(f".{path}".endswith(f".{it}") for it in names):
            yield module


class Blocks:
    """Answers `module in blocks`, for modules in the order in which they are called."""

    def __init__(self, names: str = "") -> None:
        """`names` has classes and modules, with commas between. With none, blocks are found."""
        self._names = [name for name in names.split(",") if name]
        self._seen, self._blocks = weakref.WeakSet[nn.Module](), weakref.WeakSet[nn.Module]()

    def __contains__(self, module: nn.Module) -> bool:
        if module not in self._seen:
            model = _model_of(module)
            self._blocks.update(_named(model, self._names) if self._names else find(model))
            self._seen.update(model.modules())
        return module in self._blocks


def _model_of(module: nn.Module) -> nn.Module:
    parents = {child: parent for parent in list(_moved) for child in parent.children()}
    while module in parents:
        module = parents.pop(module)
    return module


def _note_move(original: Callable[..., Any], module: nn.Module, *rest: Any, **more: Any) -> Any:
    _moved.add(module)
    return original(module, *rest, **more)


def install() -> None:
    replace(nn.Module, "_apply", _note_move)
