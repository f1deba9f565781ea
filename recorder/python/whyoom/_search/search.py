"""Searches from the program's variables to its tensors, breadth first, under a deadline."""

import argparse
import contextlib
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from math import inf
from time import thread_time
from traceback import walk_tb
from typing import Any

import torch
from torch.utils.data import BatchSampler

from whyoom import _native
from whyoom._search import features, stack_frames, tensor_info
from whyoom._search.objects import (
    MOST_ITEMS,
    array_base,
    attributes,
    class_name,
    file_of,
    inner_tensors,
    is_array,
    is_atom,
    is_empty,
    is_flat,
    is_users,
    members,
    module_of,
    slots,
)
from whyoom._search.paths import EVERY_ITEM, Holding, Path, local, path
from whyoom._source.index import CHECKPOINT_FLAGS
from whyoom._source.target import Target
from whyoom._text import printable

DEEPEST = 14
SAMPLED_ITEMS = 64
"""A longer container whose sample leads nowhere is skipped: it is a dataset's index."""
NAMED_KEYS = 8
"""A larger dictionary's keys are data, not names, and data is never recorded."""

WEIGHED_ITEMS = 8

_SHAREABLE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
_CODE = (type, types.FunctionType, types.ModuleType)
_NAMESPACES = types.SimpleNamespace, argparse.Namespace, dict
_MODULE_PARTS = {"_parameters", "_buffers", "_modules"}
_Visit = Callable[["Search", Any, Holding], None]


class Search:
    def __init__(
        self, deadline: float, limit: float = inf, within: dict[int, Any] | None = None
    ) -> None:
        """A model that is begun by the `deadline` may take until the `limit`. `within`, by id, are
        the only objects to enter."""
        self._limit = limit
        self.deadline = deadline
        self.finished = True
        self.tensors: list[tuple[Any, Holding]] = []
        self.named: list[tuple[str, str, Any]] = []
        """Kind, name and tensor."""
        self.modules: list[tuple[int, int, str]] = []
        self.module_holdings: list[Holding] = []
        self.parameters: list[tuple[Any, Holding]] = []
        """Each with its module's holding."""
        self.optimized: dict[int, Any] = {}
        self.checkpointed: list[tuple[Any, Holding]] = []
        self.features: dict[int, set[str]] = {}
        """By the id of a module's class."""
        self.containers: list[tuple[Holding, list[Any]]] = []
        """Outermost containers with a sample of their items, and arrays outside any."""
        self.files: set[str] = set()
        """Of the user's classes that were met."""
        self.sharing: dict[Path, dict[Path, None]] | None = None
        """If it is asked for: by variable, the later ones that reach some of its tensors."""
        self.batch_sizes: set[int] = set()
        self.optimizers: set[str] = set()
        self.keys: set[str] = set()
        """Names of attributes and modules that the program gave as keys, perhaps from its data."""
        self.aliases: dict[int, list[Target]] = {}
        self.being_built: tuple[Path, Target] | None = None
        """The variable that a running list comprehension will be assigned to."""
        self._within = within
        self._library_locals: set[Path] = set()
        self._queue: deque[tuple[Any, Holding]] = deque()
        self._seen: dict[int, Any] = {}
        self._first: dict[int, Holding] = {}
        self._hidden: tuple[object, dict[str, Any]] = None, {}
        self._classes: list[tuple[type, Holding]] = []
        self._tracebacks: list[tuple[types.TracebackType, Holding]] = []
        self._visitors: dict[int, _Visit] = {}
        self._parameter_names: dict[int, str] = {}
        self._optimizer_states: list[tuple[Any, str, Any]] = []

    def add(self, value: object, holding: Holding) -> None:
        if self.sharing is not None and issubclass(type(value), _SHAREABLE):
            self._note_sharing(value, holding)
        if id(value) in self._seen or holding.depth > DEEPEST or is_atom(value):
            return
        if self._within is None or id(value) in self._within:
            self._seen[id(value)] = value
            self._queue.append((value, holding))

    def _note_sharing(self, value: object, holding: Holding) -> None:
        self.share(self._first.setdefault(id(value), holding), holding)

    def share(self, first: Holding, later: Holding) -> None:
        can_be_deleted = later.variable() not in self._library_locals
        if self.sharing is not None and first.variable() != later.variable() and can_be_deleted:
            self.sharing.setdefault(first.variable(), {})[later.variable()] = None

    def hide(self, namespace: object, names: dict[str, Any]) -> None:
        """Leaves out the globals that a notebook has put among the user's."""
        self._hidden = namespace, names

    def targets(self, holding: Holding) -> tuple[Target, ...]:
        """Its own, and those of the other variables that name its container."""
        aliases = self.aliases.get(holding.container or 0, ())
        return tuple(dict.fromkeys([holding.target, *aliases])) if holding.target else ()

    def add_variable(self, value: object, root: Path, target: Target) -> None:
        if not is_atom(value):
            self.aliases.setdefault(id(value), []).append(target)
            if id(value) not in self._seen:
                self._first[id(value)] = holding = Holding(
                    root, target._replace(kind=class_name(value))
                )
                self.add(value, holding)
            elif self.sharing is not None:
                self._note_sharing(value, Holding(root))

    def add_frame(self, frame: types.FrameType) -> None:
        code = frame.f_code
        for name, value in stack_frames.variables(frame):
            if not is_atom(value):
                root = local(code.co_name, name)
                if self.sharing is not None and _native.is_library(code.co_filename):
                    self._library_locals.add(root)
                self.add_variable(value, root, Target(name, code))

    def add_globals(self, namespace: dict[str, Any]) -> None:
        if id(namespace) in self._seen:
            return
        self._seen[id(namespace)] = namespace
        module, file = namespace.get("__name__"), namespace.get("__file__")
        prefix = module if type(module) is str and module not in ("__main__", "__mp_main__") else ""
        hidden = self._hidden[1] if namespace is self._hidden[0] else {}
        for name, value in list(namespace.items()):
            if name in hidden and hidden[name] is value:
                continue
            if type(name) is str and not name.startswith("__") and not is_atom(value):
                root = (
                    path(("Root", prefix), ("Attribute", name)) if prefix else path(("Root", name))
                )
                self.add_variable(value, root, Target(name, file=file if type(file) is str else ""))

    def add_every_module(self) -> None:
        for name, module in list(sys.modules.items()):
            if type(module) is types.ModuleType and not name.startswith("whyoom"):
                data = {
                    key: value
                    for key, value in list(module.__dict__.items())
                    if not issubclass(type(value), _CODE)
                }
                self.add_globals(data)

    def run(self) -> None:
        count, checked_at = 0, len(self._seen)
        while self._queue or self._classes:
            if not self._queue:  # Last, since a class's own name is the better way to it.
                self.add(*self._classes.pop())
                continue
            count += 1
            if count + len(self._seen) > checked_at + 64:
                checked_at = count + len(self._seen)
                if thread_time() > self.deadline:
                    self.finished = False
                    self._queue.clear()
                    break
            # Whatever is odd about one object, the others are still searched.
            with contextlib.suppress(Exception):
                self._visit(*self._queue.popleft())
        for parameter, key, tensor in self._optimizer_states:
            if name := self._parameter_names.get(id(parameter)):
                self.named.append(("OptimizerState", f"{name} {key}", tensor))

    def _visit(self, value: object, holding: Holding) -> None:
        kind = type(value)
        visit = self._visitors.get(id(kind))
        if visit is None:
            visit = self._visitors[id(kind)] = _visitor(kind)
            if is_users(module := module_of(kind)):
                self.files.add(file_of(module))
                self._classes.append((kind, holding))
        visit(self, value, holding)

    def run_tracebacks(self) -> None:
        """They come last, so that they hold only what no running code can reach."""
        self.run()
        while self._tracebacks and self.finished:
            traceback, holding = self._tracebacks.pop(0)
            frames = [frame for frame, _ in walk_tb(traceback)]
            users = (one for one in frames if not _native.is_library(one.f_code.co_filename))
            if holding.container is None and (first := next(users, None)):
                line = first.f_code.co_filename, first.f_lineno
                holding.target = (holding.target or Target(""))._replace(line=line)
            holding.container = holding.container or id(traceback)
            for frame in frames:
                self._variables(frame, holding.child(("Raised", frame.f_code.co_name)))
            self.run()

    def _claim(self, tensor: Any, holding: Holding) -> None:
        """Takes a tensor for a kind, even if a variable has reached it first."""
        self._seen[id(tensor)] = tensor
        self.tensors += [(inner, holding) for inner in inner_tensors(tensor)]

    def _tensor(self, tensor: Any, holding: Holding) -> None:
        if tensor_info.is_plain(type(tensor)):
            if issubclass(type(tensor), torch.nn.Parameter):
                holding = holding.of_kind(("Attribute", "data"), _kind_of_parameter(tensor))
            self.tensors += [(part, holding) for part in tensor_info.dense_parts(tensor)]
            if (grad := tensor_info.grad(tensor)) is not None:
                kind = "" if holding.kind == "Other" else "Gradient"
                self.add(grad, holding.child(("Attribute", "grad"), kind=kind))
        if type(tensor) is not torch.Tensor:
            self._instance(tensor, holding)

    def _items(self, items: list[Any], container: object, length: int, holding: Holding) -> None:
        max_length = deque.maxlen.__get__(container) if issubclass(type(container), deque) else None
        inside = holding.items(container, length, max_length)
        if items and holding.container is None:
            self.containers.append((inside, items[:: 1 + len(items) // WEIGHED_ITEMS]))
        if len(items) > SAMPLED_ITEMS and all(map(is_flat, items[:: len(items) // SAMPLED_ITEMS])):
            return
        for item in items:
            self.add(item, inside)

    def _sequence(self, value: Any, holding: Holding) -> None:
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
                self.add(item, holding.attribute(name))
        elif length := base.__len__(value):
            ordered = (
                base.__iter__(value)
                if base in (tuple, set, frozenset)
                else base.__reversed__(value)
            )
            self._items(list(islice(ordered, MOST_ITEMS)), value, length, holding)
        if kind is not base:
            self._instance(value, holding)

    def _mapping(self, value: Any, holding: Holding) -> None:
        length = dict.__len__(value)
        pairs = list(islice(reversed(dict.items(value)), MOST_ITEMS))
        if length <= NAMED_KEYS and all(
            type(key) is str and key.isidentifier() for key, _ in pairs
        ):
            for key, item in pairs:
                if not is_atom(item):
                    self.add(item, holding.keyed(key))
        else:
            self._items([item for _, item in pairs], value, length, holding)
            self._items(
                [key for key, _ in pairs if issubclass(type(key), (torch.Tensor, tuple))],
                value,
                length,
                holding,
            )

    def _add_attributes(self, pairs: Iterable[tuple[Any, Any]], holding: Holding) -> None:
        for name, item in pairs:
            if type(name) is str and not is_atom(item):
                self.add(item, holding.attribute(name, class_name(item)))

    def _instance(self, value: object, holding: Holding) -> None:
        if is_array(value) or type(value) is bytearray:
            return self._array(value, holding)
        found = attributes(value)
        if issubclass(type(value), _NAMESPACES):
            self.keys.update(
                key for key, item in found.items() if type(key) is str and not is_atom(item)
            )
        self._add_attributes(found.items(), holding)
        self._add_attributes(slots(value), holding)
        if not found:  # A built-in type such as a partial or an iterator.
            for item in _native.referents(value):
                if not issubclass(type(item), type):
                    self.add(item, holding)

    def _array(self, array: object, holding: Holding) -> None:
        if holding.container is None:
            self.containers.append((holding, [array]))
        if is_array(array):
            self.add(array_base(array), holding)

    def _cache(self, wrapper: object, holding: Holding) -> None:
        # An lru_cache shows its entries only to the garbage collector.
        own = attributes(wrapper)
        if type(function := own.get("__wrapped__")) is types.FunctionType and holding.target:
            line = function.__code__.co_filename, function.__code__.co_firstlineno
            holding.target = holding.target._replace(
                line=None if _native.is_library(line[0]) else line
            )
        entries = [
            item for item in _native.referents(wrapper) if not issubclass(type(item), type | dict)
        ]
        self._items(entries, wrapper, len(entries), holding.child(("Attribute", "cache")))
        for table in _native.referents(wrapper):
            if type(table) is dict and "__wrapped__" not in table:
                self.add(table, holding.child(("Attribute", "cache")))
        self.add(own.get("__wrapped__"), holding)

    def _module(self, root: Any, holding: Holding) -> None:
        name = (
            holding.target.name
            if holding.target and holding.target.name != "self"
            else class_name(root)
        )
        every_parameter = ("Call", "parameters")
        gradients = holding.child(every_parameter).child(EVERY_ITEM)
        gradients = gradients.of_kind(("Attribute", "grad"), "Gradient")
        buffers = holding.of_kind(("Call", "buffers"), "Buffer")
        holding.root_parts = len(holding.path)
        pending = [(root, printable(name), holding)]
        while pending:
            if thread_time() > self._limit:
                self.finished = False
                return
            module, name, inside = pending.pop()
            self.modules.append((id(module), id(type(module)), name))
            self.module_holdings.append(inside)
            found = attributes(module)
            if issubclass(type(module), torch.nn.ModuleDict | torch.nn.ParameterDict):
                self.keys.update(key for part in _MODULE_PARTS for key, _ in members(found, part))
            if any(found.get(flag) is True for flag in CHECKPOINT_FLAGS):
                self.checkpointed.append((module, inside))
            if id(type(module)) not in self.features:
                self.features[id(type(module))] = set(features.of_module(type(module), found))
            for key, parameter in members(found, "_parameters"):
                if not issubclass(type(parameter), torch.Tensor):
                    continue
                self._parameter_names[id(parameter)] = f"{name}.{key}"
                self.named.append(("Parameter", f"{name}.{key}", parameter))
                if tensor_info.is_plain(type(parameter)):
                    self.parameters.append((parameter, inside))
                if self.sharing is not None:
                    self._note_sharing(parameter, holding)
                self._claim(
                    parameter, holding.of_kind(every_parameter, _kind_of_parameter(parameter))
                )
                if (grad := tensor_info.grad(parameter)) is not None:
                    self.named.append(("Gradient", f"{name}.{key}.grad", grad))
                    self._claim(grad, gradients)
            for key, buffer in members(found, "_buffers"):
                if not issubclass(type(buffer), torch.Tensor):
                    continue
                # A buffer that the user's own module manages, or one with a graph, may be a leak.
                usual = (
                    not is_users(module_of(type(module))) and tensor_info.grad_fn(buffer) is None
                )
                self._claim(buffer, buffers if usual else inside.attribute(key))
            for key, child in members(found, "_modules"):
                if id(child) not in self._parameter_names:
                    self._seen[id(child)], self._parameter_names[id(child)] = child, ""
                    pending.append((child, printable(f"{name}.{key}"), inside.attribute(key)))
            rest = (
                (key, item)
                for key, item in found.items()
                if key not in _MODULE_PARTS and not is_empty(item)
            )
            self._add_attributes(rest, inside)

    def _optimizer(self, optimizer: object, holding: Holding) -> None:
        found = attributes(optimizer)
        if "state" in found:  # A wrapper has none of its own.
            self.optimizers.add(class_name(optimizer))
        groups = found.get("param_groups")
        for group in groups if type(groups) is list else ():
            if type(group) is dict and type(parameters := group.get("params")) is list:
                tensors = (one for one in parameters if issubclass(type(one), torch.Tensor))
                self.optimized.update((id(one), one) for one in tensors)
        state = holding.of_kind(("Attribute", "state"), "OptimizerState")
        for parameter, entries in members(found, "state"):
            for key, item in members({"": entries}, ""):
                if issubclass(type(item), torch.Tensor) and type(key) is str:
                    self._claim(item, state)
                    self._optimizer_states.append((parameter, key, item))
                else:
                    self.add(item, state)
        self._add_attributes(
            ((key, item) for key, item in found.items() if key != "state"), holding
        )

    def _batch_sampler(self, sampler: object, holding: Holding) -> None:
        if type(size := attributes(sampler).get("batch_size")) is int:
            self.batch_sizes.add(size)

    def _function(self, function: types.FunctionType, holding: Holding) -> None:
        code = function.__code__
        if _native.is_library(code.co_filename):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
            self.add(
                stack_frames.cell_contents(cell),
                holding.child(("Closure", name), Target(name, file=code.co_filename)),
            )
        for name, default in zip(
            code.co_varnames[: code.co_argcount][::-1],
            (function.__defaults__ or ())[::-1],
            strict=False,
        ):
            self.add(default, holding.child(("Default", name), Target(name, code)))
        self._add_attributes(function.__dict__.items(), holding)

    def _method(self, method: types.MethodType, holding: Holding) -> None:
        self.add(method.__self__, holding.child(("Attribute", "__self__")))

    def _class(self, kind: type, holding: Holding) -> None:
        namespace = type.__dict__["__dict__"].__get__(kind)
        if is_users(module_of(kind)):
            self._add_attributes(list(namespace.items()), holding)

    def _python_module(self, module: types.ModuleType, holding: Holding) -> None:
        if is_users(module):
            self.add_globals(module.__dict__)

    def _exception(self, error: BaseException, holding: Holding) -> None:
        for name in ("__traceback__", "__context__", "args"):
            self.add(
                BaseException.__dict__[name].__get__(error), holding.child(("Attribute", name))
            )
        self._add_attributes(attributes(error).items(), holding)

    def _traceback(self, traceback: types.TracebackType, holding: Holding) -> None:
        self._tracebacks.append((traceback, holding))

    def _generator(self, generator: "types.GeneratorType[Any, Any, Any]", holding: Holding) -> None:
        self.add(generator.gi_frame, holding)

    def _frame(self, frame: types.FrameType, holding: Holding) -> None:
        self._variables(frame, holding.child(("Frame", frame.f_code.co_name)))

    def _variables(self, frame: types.FrameType, holding: Holding) -> None:
        for name, value in stack_frames.variables(frame):
            if not is_atom(value):
                self.add(value, holding.child(("Local", name)))


def _kind_of_parameter(parameter: Any) -> str:
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if any(
        "float" not in (name := tensor_info.dtype(part)) and "complex" not in name
        for part in inner_tensors(parameter)
    ):
        return "QuantisedParameter"
    if issubclass(type(parameter), sharded):
        return "ShardedParameter"
    return "Parameter" if tensor_info.requires_grad(parameter) else "FrozenParameter"


_VISITORS: list[tuple[Any, _Visit]] = [
    (torch._C.TensorBase, Search._tensor),
    (torch.nn.Module, Search._module),
    (torch.optim.Optimizer, Search._optimizer),
    (BatchSampler, Search._batch_sampler),
    (dict, Search._mapping),
    *((base, Search._sequence) for base in (list, tuple, deque, set, frozenset)),
    (types.FunctionType, Search._function),
    (types.MethodType, Search._method),
    (type, Search._class),
    (types.ModuleType, Search._python_module),
    (BaseException, Search._exception),
    (types.TracebackType, Search._traceback),
    (types.GeneratorType, Search._generator),
    (types.FrameType, Search._frame),
    (type(functools.lru_cache(len)), Search._cache),
]


def _visitor(kind: type) -> _Visit:
    bases = {id(base) for base in type.__dict__["__mro__"].__get__(kind)}
    return next((visit for base, visit in _VISITORS if id(base) in bases), Search._instance)
