"""How a traversal gets from each kind of Python object to the objects inside it."""

import argparse
import functools
import types
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch

from whyoom import _native
from whyoom._search import stack_frames, tensor_info
from whyoom._search.objects import (
    MOST_ITEMS,
    array_base,
    attributes,
    class_name,
    is_array,
    is_atom,
    is_flat,
    is_users,
    module_of,
    slots,
)
from whyoom._search.paths import Holding
from whyoom._search.traversal import Traversal, Visitor
from whyoom._source.target import Target

SAMPLED_ITEMS = 64
"""A longer container is skipped if this many of its items hold only numbers and strings. It is
probably a dataset's index, and would use up the search's time."""
NAMED_KEYS = 8
"""A dictionary's keys appear in paths only if it has at most this many. The keys of a larger one
are probably data, and data is never recorded."""
MOST_SETTINGS = 256
"""A larger dictionary is not taken for the program's settings."""
WEIGHED_ITEMS = 8
"""About this many of a container's items are kept, from which to estimate its size on the host."""
_NAMESPACES = types.SimpleNamespace, argparse.Namespace, dict
"""The attribute names of these are chosen at run time, like the keys of a dictionary."""


def _add_items(
    traversal: Traversal, items: list[Any], container: object, length: int, holding: Holding
) -> None:
    """Adds the items of a container, which all share one path, such as `losses[*]`."""
    max_length = deque.maxlen.__get__(container) if issubclass(type(container), deque) else None
    if traversal.sharing is not None and issubclass(type(container), tuple | frozenset):
        max_length = 0  # `whyoom.now()` must not advise emptying it.
    inside = holding.items(container, length, max_length)
    if items and holding.container is None:
        traversal.containers.append((inside, items[:: 1 + len(items) // WEIGHED_ITEMS]))
    if len(items) > SAMPLED_ITEMS and all(map(is_flat, items[:: len(items) // SAMPLED_ITEMS])):
        return
    for item in items:
        traversal.add(item, inside)


def _sample(value: Any, base: Any, length: int) -> list[Any]:
    return list(base.__getitem__(value, slice(None, None, length // SAMPLED_ITEMS)))


def _is_index(value: Any, base: Any, length: int) -> bool:
    """Whether a long list holds only numbers and strings, judged without touching the other items.
    A touch writes to an item's reference count, which makes a forked process copy its page."""
    return base in (list, tuple) and all(map(is_flat, _sample(value, base, length)))


def _visit_sequence(traversal: Traversal, value: Any, holding: Holding) -> None:
    """A named tuple's fields get their names. Of a long list, the newest items are taken."""
    kind = type(value)
    base: Any = next(
        base for base in (list, tuple, deque, set, frozenset) if issubclass(kind, base)
    )
    fields = (
        tensor_info.class_attribute(kind, "_fields")
        if base is tuple and kind is not tuple
        else None
    )
    if type(fields) is tuple:
        for name, item in zip(fields, tuple.__iter__(value), strict=False):
            traversal.add(item, holding.attribute(name))
    elif (length := base.__len__(value)) > SAMPLED_ITEMS and _is_index(value, base, length):
        _add_items(traversal, _sample(value, base, length), value, length, holding)
    elif length:
        ordered = (
            base.__iter__(value) if base in (tuple, set, frozenset) else base.__reversed__(value)
        )
        _add_items(traversal, list(islice(ordered, MOST_ITEMS)), value, length, holding)
    if kind is not base:
        visit_instance(traversal, value, holding)


def _visit_mapping(traversal: Traversal, value: Any, holding: Holding) -> None:
    length = dict.__len__(value)
    pairs = list(islice(reversed(dict.items(value)), MOST_ITEMS))
    for key, item in pairs if length <= MOST_SETTINGS else ():
        traversal.note_number(holding.path, key, item)
    if length <= NAMED_KEYS and all(type(key) is str and key.isidentifier() for key, _ in pairs):
        for key, item in pairs:
            if not is_atom(item):
                traversal.add(item, holding.keyed(key))
    else:
        _add_items(traversal, [item for _, item in pairs], value, length, holding)
        _add_items(
            traversal,
            [key for key, _ in pairs if issubclass(type(key), (torch.Tensor, tuple))],
            value,
            length,
            holding,
        )


def add_attributes(
    traversal: Traversal, pairs: Iterable[tuple[Any, Any]], holding: Holding
) -> None:
    for name, item in pairs:
        if type(name) is str and not is_atom(item):
            traversal.add(item, holding.attribute(name, class_name(item)))
        else:
            traversal.note_number(holding.path, name, item)


def visit_instance(traversal: Traversal, value: object, holding: Holding) -> None:
    """For an object of any other class: its attributes and its slots."""
    if is_array(value) or type(value) is bytearray:
        return _visit_array(traversal, value, holding)
    found = attributes(value)
    if issubclass(type(value), _NAMESPACES):
        traversal.keys.update(
            key for key, item in found.items() if type(key) is str and not is_atom(item)
        )
    add_attributes(traversal, found.items(), holding)
    add_attributes(traversal, slots(value), holding)
    if not found:  # A built-in type such as a partial or an iterator.
        for item in _native.referents(value):
            if not issubclass(type(item), type):
                traversal.add(item, holding)


def _visit_array(traversal: Traversal, array: object, holding: Holding) -> None:
    if holding.container is None:
        traversal.containers.append((holding, [array]))
    if is_array(array):
        traversal.add(array_base(array), holding)


def _visit_lru_cache(traversal: Traversal, wrapper: object, holding: Holding) -> None:
    # An lru_cache shows its entries only to the garbage collector.
    own = attributes(wrapper)
    if type(function := own.get("__wrapped__")) is types.FunctionType and holding.target:
        line = function.__code__.co_filename, function.__code__.co_firstlineno
        holding.target = holding.target._replace(line=None if _native.is_library(line[0]) else line)
    entries = [
        item for item in _native.referents(wrapper) if not issubclass(type(item), type | dict)
    ]
    _add_items(traversal, entries, wrapper, len(entries), holding.child(("Attribute", "cache")))
    for table in _native.referents(wrapper):
        if type(table) is dict and "__wrapped__" not in table:
            traversal.add(table, holding.child(("Attribute", "cache")))
    traversal.add(own.get("__wrapped__"), holding)


def _visit_function(traversal: Traversal, function: types.FunctionType, holding: Holding) -> None:
    """A function of the user's may keep tensors in its closure, defaults and attributes."""
    code = function.__code__
    if _native.is_library(code.co_filename):
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        traversal.add(
            stack_frames.cell_contents(cell),
            holding.child(("Closure", name), Target(name, file=code.co_filename)),
        )
    for name, default in zip(
        code.co_varnames[: code.co_argcount][::-1],
        (function.__defaults__ or ())[::-1],
        strict=False,
    ):
        traversal.add(default, holding.child(("Default", name), Target(name, code)))
    add_attributes(traversal, function.__dict__.items(), holding)


def _visit_method(traversal: Traversal, method: types.MethodType, holding: Holding) -> None:
    traversal.add(method.__self__, holding.child(("Attribute", "__self__")))


def _visit_class(traversal: Traversal, kind: type, holding: Holding) -> None:
    namespace = type.__dict__["__dict__"].__get__(kind)
    if is_users(module_of(kind)):
        add_attributes(traversal, list(namespace.items()), holding)


def _visit_python_module(traversal: Traversal, module: types.ModuleType, holding: Holding) -> None:
    if is_users(module):
        traversal.add_globals(module.__dict__)


def _visit_exception(traversal: Traversal, error: BaseException, holding: Holding) -> None:
    for name in ("__traceback__", "__context__", "args"):
        traversal.add(
            BaseException.__dict__[name].__get__(error), holding.child(("Attribute", name))
        )
    add_attributes(traversal, attributes(error).items(), holding)


def _visit_traceback(
    traversal: Traversal, traceback: types.TracebackType, holding: Holding
) -> None:
    traversal.tracebacks.append((traceback, holding))


def _visit_generator(
    traversal: Traversal, generator: "types.GeneratorType[Any, Any, Any]", holding: Holding
) -> None:
    traversal.add(generator.gi_frame, holding)


def _visit_frame(traversal: Traversal, frame: types.FrameType, holding: Holding) -> None:
    traversal.add_locals(frame, holding.child(("Frame", frame.f_code.co_name)))


VISITORS: list[tuple[Any, Visitor]] = [
    (dict, _visit_mapping),
    *((base, _visit_sequence) for base in (list, tuple, deque, set, frozenset)),
    (types.FunctionType, _visit_function),
    (types.MethodType, _visit_method),
    (type, _visit_class),
    (types.ModuleType, _visit_python_module),
    (BaseException, _visit_exception),
    (types.TracebackType, _visit_traceback),
    (types.GeneratorType, _visit_generator),
    (types.FrameType, _visit_frame),
    (type(functools.lru_cache(len)), _visit_lru_cache),
    (object, visit_instance),
]
