"""Walks from the program's variables through its objects, breadth first and under a deadline.

Going breadth first gives each object the shortest path that leads to it. What is inside an object
is found by the visitor for its type, which adds the parts to the queue.
"""

import contextlib
import sys
import types
from collections import deque
from collections.abc import Callable
from time import thread_time
from traceback import walk_tb
from typing import Any

import torch

from whyoom import _native
from whyoom._search import batch_settings, stack_frames
from whyoom._search.objects import class_name, file_of, is_atom, is_users, module_of
from whyoom._search.paths import Holding, Path, local, path
from whyoom._source.target import Target

DEEPEST = 14
"""The most parts that a path may have."""
_CHECK_CLOCK_EVERY = 64
"""Reading the clock takes a system call, so it is done only after this many objects."""
_SHAREABLE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
"""If two variables reach one of these, both must be deleted to free its memory."""
_MODELS = (torch.nn.Module, torch.optim.Optimizer)
_CODE = (type, types.FunctionType, types.ModuleType)

Visitor = Callable[[Any, Any, Holding], None]
"""Takes the traversal, an object, and the path that has led to the object."""


class Traversal:
    def __init__(
        self, visitors: list[tuple[Any, Visitor]], deadline: float, within: dict[int, Any] | None
    ) -> None:
        """An object goes to the first of `visitors` whose type it has. `deadline` is in this
        thread's CPU time. If `within` is given, only the objects with those ids are entered."""
        self.deadline = deadline
        self.finished = True
        """False once the deadline has cut the traversal short."""
        self.containers: list[tuple[Holding, list[Any]]] = []
        """Each outermost container with a sample of its items, and each array that is in none."""
        self.files: set[str] = set()
        """The files that define those of the user's classes that were met."""
        self.keys: set[str] = set()
        """Attribute names that the program gave as keys. They may be data, so sharing hides them."""
        self.sharing: dict[Path, dict[Path, None]] | None = None
        """For each `Holding.owner`, the later ones that reach some of the same tensors, as an ordered set.
        It is collected only if the caller sets this to a dictionary."""
        self.model_paths: dict[int, dict[Path, None]] = {}
        """By the id of a model or an optimizer, the paths to it, as an ordered set."""
        self.batch_settings: set[batch_settings.BatchSetting] = set()
        self.aliases: dict[int, list[Target]] = {}
        """By an object's id, all the variables that refer to it."""
        self.being_built: tuple[Path, Target] | None = None
        """The variable that a running list comprehension will be assigned to."""
        self.tracebacks: list[tuple[types.TracebackType, Holding]] = []
        """Those that were met, and that wait for `run_tracebacks`."""
        self._visitors = visitors
        self._visitor_by_type: dict[int, Visitor] = {}
        self._within = within
        self._queue: deque[tuple[Any, Holding]] = deque()
        self._classes: list[tuple[type, Holding]] = []
        self._seen: dict[int, Any] = {}
        """By id. It holds each object, so that no other can get the same id meanwhile."""
        self._first_holding: dict[int, Holding] = {}
        self._library_locals: set[Path] = set()
        self._hidden: tuple[object, dict[str, Any]] = None, {}

    def add(self, value: object, holding: Holding) -> None:
        """Queues an object, unless an earlier path has reached it."""
        if self.sharing is not None and issubclass(type(value), _SHAREABLE):
            self._note_sharing(value, holding)
        if is_atom(value):
            return
        self.note_path(value, holding.path)
        if id(value) in self._seen or holding.depth > DEEPEST:
            return
        if self._within is None or id(value) in self._within:
            self._seen[id(value)] = value
            self._queue.append((value, holding))

    def note_path(self, value: object, to: Path) -> None:
        """Notes one more name of a model or an optimizer, if the user could delete that name."""
        if issubclass(type(value), _MODELS) and to[:2] not in self._library_locals:
            self.model_paths.setdefault(id(value), {})[to] = None

    def note_number(self, owner: Path, name: object, value: object) -> None:
        if type(value) is int and (setting := batch_settings.named(owner, name, value)):
            self.batch_settings.add(setting)

    def _note_sharing(self, value: object, holding: Holding) -> None:
        self.share(self._first_holding.setdefault(id(value), holding), holding)

    def share(self, first: Holding, later: Holding) -> None:
        """Notes that two paths reach the same memory."""
        can_be_deleted = later.variable() not in self._library_locals
        if self.sharing is not None and first.owner() != later.owner() and can_be_deleted:
            self.sharing.setdefault(first.owner(), {})[later.owner()] = None

    def sharers(self, holding: Holding) -> list[Path]:
        """The other owners of a holding's memory, and theirs: a loss keeps the graph of the outputs
        that it was computed from, also through a tensor between them."""
        found = dict.fromkeys([holding.owner()])
        for _ in range(DEEPEST):
            found |= {later: None for one in found for later in (self.sharing or {}).get(one, ())}
        return list(found)[1:]

    def hide(self, namespace: object, names: dict[str, Any]) -> None:
        """Leaves out the globals that a notebook has put among the user's."""
        self._hidden = namespace, names

    def targets(self, holding: Holding) -> tuple[Target, ...]:
        """The names under which the source may write to a holding: its own, and its container's."""
        aliases = self.aliases.get(holding.container or 0, ())
        return tuple(dict.fromkeys([holding.target, *aliases])) if holding.target else ()

    def add_variable(self, value: object, root: Path, target: Target) -> None:
        if not is_atom(value):
            self.aliases.setdefault(id(value), []).append(target)
            if id(value) not in self._seen:
                holding = Holding(root, target._replace(kind=class_name(value)))
                self._first_holding[id(value)] = holding
                self.add(value, holding)
                return
            self.note_path(value, root)
            if self.sharing is not None:
                self._note_sharing(value, Holding(root))

    def add_frame(self, frame: types.FrameType) -> None:
        """Starts a path at each local variable of a running function."""
        code = frame.f_code
        is_library = _native.is_library(code.co_filename)
        for name, value in stack_frames.variables(frame):
            if not is_atom(value):
                root = local(code.co_name, name)
                if is_library:
                    self._library_locals.add(root)
                self.add_variable(value, root, Target(name, code))
            elif not is_library:
                self.note_number((("Call", code.co_name),), name, value)

    def add_locals(self, frame: types.FrameType, holding: Holding) -> None:
        """Continues a path into a frame that an object keeps, as a generator or a traceback does."""
        for name, value in stack_frames.variables(frame):
            if not is_atom(value):
                self.add(value, holding.child(("Local", name)))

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
            self.note_number((("Root", prefix),), name, value)
            if type(name) is str and not name.startswith("__") and not is_atom(value):
                root = (
                    path(("Root", prefix), ("Attribute", name)) if prefix else path(("Root", name))
                )
                self.add_variable(value, root, Target(name, file=file if type(file) is str else ""))

    def add_every_module(self) -> None:
        """Adds the globals of every library too, but for its classes, functions and imports."""
        for name, module in list(sys.modules.items()):
            if type(module) is types.ModuleType and not name.startswith("whyoom"):
                data = {
                    key: value
                    for key, value in list(module.__dict__.items())
                    if not issubclass(type(value), _CODE)
                }
                self.add_globals(data)

    def run(self) -> None:
        """Visits all that is queued, and all that it leads to, until the deadline."""
        count, checked_at = 0, len(self._seen)
        while self._queue or self._classes:
            # A class that an instance has led to comes last, since its own name is the better path.
            if not self._queue:
                self.add(*self._classes.pop())
                continue
            count += 1
            if count + len(self._seen) > checked_at + _CHECK_CLOCK_EVERY:
                checked_at = count + len(self._seen)
                if thread_time() > self.deadline:
                    self.finished = False
                    self._queue.clear()
                    break
            # Whatever is odd about one object, the others are still searched.
            with contextlib.suppress(Exception):
                self._visit(*self._queue.popleft())

    def _visit(self, value: object, holding: Holding) -> None:
        kind = type(value)
        visit = self._visitor_by_type.get(id(kind))
        if visit is None:
            # By id, since comparing or hashing a class could run code of its metaclass.
            bases = {id(base) for base in type.__dict__["__mro__"].__get__(kind)}
            visit = next(visitor for base, visitor in self._visitors if id(base) in bases)
            self._visitor_by_type[id(kind)] = visit
            if is_users(module := module_of(kind)):
                self.files.add(file_of(module))
                self._classes.append((kind, holding))
        visit(self, value, holding)

    def run_tracebacks(self) -> None:
        """Finishes the queue, and then enters the frames of the tracebacks that were met.

        As they come last, a traceback is blamed only for tensors that no running code can reach.
        """
        self.run()
        while self.tracebacks and self.finished:
            traceback, holding = self.tracebacks.pop(0)
            frames = [frame for frame, _ in walk_tb(traceback)]
            users = (one for one in frames if not _native.is_library(one.f_code.co_filename))
            if holding.container is None and (first := next(users, None)):
                line = first.f_code.co_filename, first.f_lineno
                holding.target = (holding.target or Target(""))._replace(line=line)
            holding.container = holding.container or id(traceback)
            for frame in frames:
                self.add_locals(frame, holding.child(("Raised", frame.f_code.co_name)))
            self.run()
