"""A snapshot of the state that a module's call can read and change, beside its input tensors.

It covers the attributes of modules and of the program's own objects, the containers in them, the
variables that the program's functions and hooks name, small tensors and arrays, and random generators.
"""

import argparse
import contextlib
import contextvars
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from whyoom import _native
from whyoom._remedies import writes
from whyoom._remedies.notes import Declined

MOST_OBJECTS = 50_000
"""A snapshot is taken at each call, so it must stay quick."""
MOST_ELEMENTS = 1 << 16
"""A tensor of up to this size is copied, as batch norm's statistics are. A larger one must not
change."""
_ATOMS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_MISSING = object()


@dataclass(slots=True)
class Slot:
    """One piece of state, and what it was."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]
    saved: Any = None


def _write_dict(target: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key in target.keys() - items.keys():
        del target[key]
    for key, value in items.items():  # A Counter's `update` would add.
        target[key] = value


def _write_collection(target: Any, items: list[Any]) -> None:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(items)


def _write_global(variables: dict[str, Any], name: str, value: Any) -> None:
    variables.pop(name, None) if value is _MISSING else variables.update({name: value})


def _are_same(one: Any, other: Any) -> bool:
    """For what a slot has read, by identity."""
    if one is other or type(one) not in (dict, list) or len(one) != len(other):
        return one is other
    if type(one) is dict:
        return all(value is other.get(key, _MISSING) for key, value in one.items())
    return all(a is b for a, b in zip(one, other, strict=True))


@functools.cache
def _is_programs(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and not _native.is_library(file))


@functools.cache
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _generator_slot(value: Any) -> Slot | None:
    numpy: Any = sys.modules.get("numpy.random")
    if isinstance(value, torch.Generator):
        return Slot(value.get_state, value.set_state)
    if type(value) is random.Random or value is random:
        return Slot(value.getstate, value.setstate)
    if numpy and isinstance(value, numpy.Generator):
        bits = value.bit_generator
        return Slot(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    if numpy and (isinstance(value, numpy.RandomState) or value is numpy):
        return Slot(value.get_state, value.set_state)
    return None


def _is_small_array(value: Any) -> bool:
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return is_array and value.size <= MOST_ELEMENTS and value.flags.writeable


class State:
    def __init__(self, module: nn.Module, given: list[Any]) -> None:
        """`given` has the call's arguments that are no tensors. Raises `Declined`."""
        self._variables: list[Slot] = []
        self._generators: list[Slot] = []
        self._values: list[Slot] = []
        self._large: list[Tensor] = []
        self._seen: dict[int, Any] = {}
        self._pending = deque[Any]([module, random, sys.modules.get("numpy.random")])
        self._pending += contextvars.copy_context().values()  # transformers collects outputs there.
        for value in given:  # An argument is there to be used, whichever library it is from.
            self._pending.append(value)
            if type(value) not in _ATOMS and not callable(value) and hasattr(value, "__dict__"):
                self._pending.append(vars(value))
        while self._pending:
            value = self._pending.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
            if len(self._seen) + len(self._pending) > MOST_OBJECTS:
                raise Declined("it can reach too many of the program's objects")
        self._seen.clear()
        self._watch = writes.Watch(self._large)
        for slot in self._generators:
            slot.saved = slot.read()

    def _add(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> Any:
        self._variables.append(slot := Slot(read, write, read()))
        return slot.saved

    def _visit(self, value: Any) -> None:
        pending = self._pending
        if isinstance(value, Tensor):
            self._visit_tensor(value)
        elif isinstance(value, dict):
            pending += self._add(partial(dict, value), partial(_write_dict, value)).values()
        elif isinstance(value, list | set | deque):
            pending += self._add(partial(list, value), partial(_write_collection, value))
        elif isinstance(value, tuple):
            pending += value
        elif isinstance(value, types.MethodType):
            pending += [value.__self__, value.__func__]
        elif isinstance(value, partial):
            pending += [value.func, value.args, value.keywords]
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif _is_small_array(value):
            self._values.append(Slot(value.copy, partial(value.__setitem__, ...)))
        elif slot := _generator_slot(value):
            self._generators.append(slot)
        elif _holds_state(value):
            pending += [vars(value), type(value)]

    def _visit_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise Declined("a lazy layer has yet to make its weights")
        if isinstance(tensor, nn.Parameter):  # A GAN's loop freezes and thaws them.
            self._add(partial(getattr, tensor, "requires_grad"), tensor.requires_grad_)
        is_small = tensor.numel() <= MOST_ELEMENTS and not tensor.requires_grad
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if tensor.is_inference():
            return  # It cannot be changed while gradients are recorded.
        if is_small and is_plain and tensor.is_contiguous():
            self._values.append(Slot(tensor.clone, partial(_write_values, tensor)))
        else:
            self._large.append(tensor)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._pending.append(getattr(function, "__wrapped__", None))
        if _native.is_library(function.__code__.co_filename):
            return
        variables = function.__globals__
        for name in _names(function.__code__) & variables.keys():
            read = partial(variables.get, name, _MISSING)
            self._pending.append(self._add(read, partial(_write_global, variables, name)))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                read = partial(getattr, cell, "cell_contents")
                self._pending.append(self._add(read, partial(setattr, cell, "cell_contents")))

    def _visit_class(self, kind: type) -> None:
        if not _is_programs(kind):
            return
        self._pending += kind.__bases__
        for name, member in vars(kind).items():
            if name == "__call__" or not name.startswith("__"):
                self._add(partial(vars(kind).get, name), partial(setattr, kind, name))
                self._pending.append(getattr(member, "__func__", member))

    def copy_tensors(self) -> None:
        for slot in self._values:
            slot.saved = slot.read()

    def large_tensors_changed(self) -> bool:
        return self._watch.have_changed()

    def undo_changes(self) -> bool:
        """Of variables and generators. Returns whether there were any."""
        changed = [slot for slot in self._variables if not _are_same(slot.read(), slot.saved)]
        changed += [slot for slot in self._generators if _text(slot.read()) != _text(slot.saved)]
        for slot in changed:
            slot.write(slot.saved)
        return bool(changed)

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        """Goes back to the snapshot, and afterwards to the present."""
        slots = [*self._variables, *self._generators, *self._values]
        present = [slot.read() for slot in slots]
        try:
            _write_all(slots, [slot.saved for slot in slots])
            yield
        finally:
            _write_all(slots, present)


def _write_all(slots: list[Slot], contents: list[Any]) -> None:
    for slot, content in zip(slots, contents, strict=True):
        if not _are_same(slot.read(), content):
            slot.write(content)


def _write_values(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape:
        writes.write_unseen(tensor, values)


def _text(generator_state: Any) -> str:
    def listed(part: Any) -> Any:
        return part.tolist() if hasattr(part, "tolist") else part

    is_tuple = isinstance(generator_state, tuple)
    return repr([listed(part) for part in (generator_state if is_tuple else [generator_state])])


def _holds_state(value: Any) -> bool:
    """Other libraries' objects, such as loggers, may be at work on threads of their own."""
    kind: type = type(value)
    is_known = isinstance(value, nn.Module | types.SimpleNamespace | argparse.Namespace)
    is_cache = kind.__module__ == "transformers.cache_utils"
    return (is_known or is_cache or _is_programs(kind)) and hasattr(value, "__dict__")
