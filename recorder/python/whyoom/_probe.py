"""What the recorder does at a safe point: search for holders, and sample graphs and inputs, within a time budget."""

import gc
import os
import platform
import signal
import sys
import time
import traceback
from collections.abc import Callable
from itertools import islice
from types import FrameType
from typing import Any

import torch

from whyoom import _frames, _garbage, _host, _models, _native, _roots, _tensors
from whyoom._facts import add_fact
from whyoom._holders import Search
from whyoom._paths import Holding, printable
from whyoom._workers import Workers
from whyoom._writes import Writes, source_line

ALLOWANCE = 1.0
"""Seconds that searching may take beyond its share of the run: once before the first call of a model,
and once after. All are CPU time, so that a busy machine finds the same holders."""
SHARE = 0.02
USUAL_SEARCH = 0.05
WEIGHING = 0.005
"""Seconds more, for the host's containers. The longest come first."""
THOROUGH_SEARCH = 1.5
"""Seconds for a search at an OOM, at the end, or when much memory has no known holder."""
MOMENT_SEARCH = 0.5
"""Seconds for each of the three parts of `whyoom.now()`: variables, garbage and graphs."""
THOROUGH_OOMS = 3
"""A batch-size finder may catch hundreds of OOMs. Later ones get a usual search."""
UNEXPLAINED_SHARE = 0.25
SMALLEST_UNEXPLAINED = 1 << 20
LASTING_SEARCHES = 4
MOST_OTHERS = 8

_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_MOST_INPUTS = 8


class Probe:
    def __init__(self, before_searching: Callable[[], bool]) -> None:
        """`before_searching` returns whether to go on."""
        self._before_searching = before_searching
        self._started = time.monotonic()
        self._started_at = time.time_ns() // 10**6
        self._spent = 0.0
        self._has_called_model = False
        self._is_moment = False
        self._ooms = 0
        self._unexplained_searches = 0
        self._widened_at = 0
        self._writes = Writes()
        self._told: set[object] = set()
        self._survived = id(getattr(sys, "last_traceback", None))
        self.workers = Workers(self._started, self._writes)

    def has_died(self) -> bool:
        """Whether `sys.last_traceback` is new. One that the program ran on after was handled."""
        return id(getattr(sys, "last_traceback", None)) not in (self._survived, id(None))

    def __call__(self, occasion: str, detail: Any) -> str | None:
        """Returns a description of our own bug, if it hits one."""
        start = time.thread_time()
        # A collection in the middle would free memory that the program's own would have freed
        # later, and ours are the only objects that could set one off.
        collecting = gc.isenabled()
        gc.disable()
        try:
            if self._before_searching():
                with torch._C.DisableTorchFunction():
                    self._search(occasion, detail, start)
        except (RecursionError, MemoryError):
            pass  # The program is near a limit. There will be other searches.
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if _is_from_signal_handler(error):
                raise
            if "changed size during" not in str(error) and "mutated during" not in str(error):
                return f"{error!r} at {os.path.basename(last.filename)}:{last.lineno}"
        finally:
            self._spent += time.thread_time() - start
            if collecting:
                gc.enable()
        return None

    def _search(self, occasion: str, detail: Any, start: float) -> None:
        if occasion != "End" and any(map(_is_main_program, _frames.running())):
            self._survived = id(getattr(sys, "last_traceback", None))
        if occasion == "Now":
            self._search_moment()
        if self._is_moment:
            return
        if occasion == "Inputs":
            self._spent *= self._has_called_model
            self._has_called_model = True
            _report_inputs()
            return
        self._ooms += occasion == "OutOfMemory"
        thorough = occasion == "End" or (occasion == "OutOfMemory" and self._ooms <= THOROUGH_OOMS)
        self._read_sources()
        is_spent = self._spent > ALLOWANCE + SHARE * (time.monotonic() - self._started)
        if is_spent and not thorough:
            return
        seconds = THOROUGH_SEARCH if thorough else USUAL_SEARCH
        if occasion == "Collection":
            search = _garbage.search(detail, start + THOROUGH_SEARCH)
            self._report(occasion, search, *_holdings([search], seconds))
            return
        if occasion == "Backward":
            _report_graph(detail, start + 4 * USUAL_SEARCH)
        search = Search(time.thread_time() + seconds)
        _roots.search_all(search, self._writes, self.has_died())
        self._report(occasion, search, *self._widen(occasion, search, seconds))
        self._tell_names(search)
        self._tell_host(search)
        if occasion in ("Backward", "OutOfMemory"):
            self._tell_models(search, time.thread_time() + 4 * seconds)

    def _search_moment(self) -> None:
        self._is_moment = True
        for file in _roots.cells():
            self._writes.add_file(file)
        search = Search(time.thread_time() + MOMENT_SEARCH)
        search.sharing = {}
        _roots.search_all(search, self._writes, has_died=False)
        garbage = _garbage.search(2, time.thread_time() + MOMENT_SEARCH)
        holdings, finished = _holdings([search, garbage], MOMENT_SEARCH)
        for holding in holdings:
            holding.others = list(search.sharing.get(holding.variable(), ()))[:MOST_OTHERS]
        self._report("Now", search, holdings, finished)
        self._tell_names(search)
        self._tell_host(search)

    def _widen(self, occasion: str, search: Search, seconds: float) -> tuple[list[Holding], bool]:
        """While much memory has no holder, searches further: at young garbage, which is quick, then
        at all garbage and in every library's globals, which is slow and so is done rarely."""
        searches = [search]
        holdings, finished = _holdings(searches, seconds)
        if occasion != "OutOfMemory" and _is_building_model():
            return holdings, finished  # Its new layers are on the interpreter's stack.
        if search.being_built and (not _tensors.may_read_saved() or _unexplained(holdings)):
            # Such a list is on the interpreter's stack, and in no variable.
            for unowned in _garbage.unowned_lists():
                search.add_variable(unowned, *search.being_built)
            search.deadline = time.thread_time() + seconds
            search.run()
            holdings, finished = _holdings(searches, seconds)
        if finished and _unexplained(holdings):
            searches = [search, _garbage.search(1, time.thread_time() + seconds)]
            holdings, finished = _holdings(searches, seconds)
        unexplained = _unexplained(holdings) if finished else 0
        # While a model is being loaded, its tensors are in nobody's hands for a moment.
        self._unexplained_searches = self._unexplained_searches + 1 if unexplained else 0
        lasts = self._unexplained_searches >= LASTING_SEARCHES or occasion == "OutOfMemory"
        if lasts and unexplained > 4 * self._widened_at:
            self._widened_at, start = unexplained, time.thread_time()
            searches = [search, _garbage.search(2, start + THOROUGH_SEARCH)]
            search.deadline = time.thread_time() + THOROUGH_SEARCH
            search.add_every_module()
            search.run()
            holdings, finished = _holdings(searches, seconds)
            self._spent -= time.thread_time() - start  # It must not use up the usual searches.
        return holdings, finished

    def _report(
        self, occasion: str, search: Search, holdings: list[Holding], finished: bool
    ) -> None:
        for holding in holdings:
            holding.writes = self._writes.lines(search.targets(holding))
            holding.feeds_backward = self._writes.feeds_backward(search.targets(holding))
        _native.add_search(occasion, finished, holdings)

    def _is_new(self, key: object) -> bool:
        new = key not in self._told and len(self._told) < 50_000
        if new:
            self._told.add(key)
        return new

    def _tell_names(self, search: Search) -> None:
        _native.name_modules(search.modules)
        new = []
        for kind, name, tensor in search.named:
            if _tensors.is_plain(type(tensor)):
                address = _tensors.address(tensor)
                # A parameter moves when its model does.
                if self._is_new((kind, name, kind == "Parameter" and address)):
                    new.append((kind, printable(name), _tensors.dims(tensor), address))
        _native.add_tensors(new)
        facts = [("BatchSize", size) for size in search.batch_sizes if size > 0]
        if self._has_called_model and (unseen := _models.unseen_weights(search)):
            facts.append(("UnseenWeights", unseen))
        for fact in [*facts, *(("Optimizer", name) for name in search.optimizers)]:
            if self._is_new(fact):
                add_fact(*fact)
        if (place := _place_in_job()) and self._is_new(("Membership", *place.values())):
            add_fact("Membership", place | {"started": self._started_at})
        for file, number in _roots.cells().items():
            if self._is_new(("Cell", file)):
                add_fact("Cell", {"file": file, "number": number})

    def _tell_host(self, search: Search) -> None:
        deadline = time.thread_time() + WEIGHING
        holders, pinned = _host.holders(search, self._writes, deadline), _host.pinned_bytes()
        add_fact(
            "HostSearch", {"position": _native.position(), "pinned": pinned, "holders": holders}
        )
        for found in self.workers.searches():
            if found["holders"] and self._is_new((found["worker"], found["millis"])):
                add_fact("HostSearch", found)

    def _tell_models(self, search: Search, deadline: float) -> None:
        if unoptimized := _models.unoptimized(search, self._writes, deadline):
            add_fact("Unoptimized", unoptimized)
        if (found := _models.checkpointing(search, self._writes)) and self._is_new(str(found)):
            add_fact("Checkpointing", found)

    def _read_sources(self) -> None:
        for file, line in _native.take_unread_lines():
            self._writes.ran.add((file, line))
            self._writes.add_file(file)
            if source := source_line(file, line):
                add_fact("Source", {"file": file, "line": line, "source": source})


def _unexplained(holdings: list[Holding]) -> int:
    """The bytes that none of `holdings` has, if they are much of what is alive."""
    if not _tensors.may_read_saved() and any(holding.nodes for holding in holdings):
        return 0  # Those graphs may hold all of it.
    alive, unexplained = _native.unexplained_bytes(
        [at for one in holdings for at in one.direct + one.saved]
    )
    return unexplained if unexplained > max(UNEXPLAINED_SHARE * alive, SMALLEST_UNEXPLAINED) else 0


def _is_main_program(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def _is_building_model() -> bool:
    constructors = (frame for frame in _frames.running() if frame.f_code.co_name == "__init__")
    objects = (dict(_frames.variables(frame)).get("self") for frame in constructors)
    return any(issubclass(type(one), torch.nn.Module) for one in objects)


def _is_from_signal_handler(error: Exception) -> bool:
    """The program's handlers run wherever the main thread is, which may be in a search."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    file = frames[-1].co_filename
    is_users = not file.startswith(_frames.OURS) and not _native.is_library(file)
    return is_users or any(code in codes for code in frames)


def _place_in_job() -> dict[str, object]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank, size = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    else:
        rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not rank.isdecimal():
        return {}
    return {
        "job": printable(os.environ.get("TORCHELASTIC_RUN_ID", "")),
        "rank": int(rank),
        "world_size": int(size) if size.isdecimal() else None,
        "host": printable(platform.node()),
    }


def _report_inputs() -> None:
    """The tensors among the outermost module call's arguments, or in a record that is one."""
    if call := next((frame for frame in _frames.running() if frame.f_code is _MODULE_CALL), None):
        variables = dict(_frames.variables(call))
        parts = [*_parts(variables.get("args")), *_parts(variables.get("kwargs"))]
        parts = [inner for part in parts for inner in (part, *_parts(part))]
        tensors = [part for part in parts if issubclass(type(part), torch.Tensor)]
        _native.add_call(
            [
                (_tensors.dims(tensor), _tensors.dtype(tensor), _tensors.address(tensor))
                for tensor in tensors[:_MOST_INPUTS]
                if _tensors.is_plain(type(tensor))
            ]
        )


def _parts(value: Any) -> list[Any]:
    for base, items in ((dict, dict.values), (tuple, tuple.__iter__), (list, list.__iter__)):
        if issubclass(type(value), base):
            return list(islice(items(value), 4 * _MOST_INPUTS))
    return []


def _holdings(searches: list[Search], seconds: float) -> tuple[list[Holding], bool]:
    """Fills in what each path holds, and says whether there was time for it all."""
    deadline = time.thread_time() + seconds
    found = [pair for search in searches for pair in search.tensors]
    holdings = list(dict.fromkeys(holding for _, holding in found))
    for holding in holdings:
        holding.direct, holding.saved, holding.visible_bytes, holding.nodes = [], [], 0, 0
    roots = []
    for tensor, holding in found:
        if at := _tensors.address(tensor):
            holding.direct.append(at)
            holding.visible_bytes += _tensors.visible_bytes(tensor)
        if (
            not holding.kind.endswith("Parameter")
            and (node := _tensors.grad_fn(tensor)) is not None
        ):
            roots.append((node._sequence_nr(), node, holding))
    # The oldest tensor claims a shared graph: `hidden` holds the chain, not the output after it.
    walk, owners = _tensors.GraphWalk(deadline), dict[int, Holding]()
    for _, root, holding in sorted(roots, key=lambda root: root[0]):
        known_leaves, edges = len(walk.leaves), [id(root)]
        for node in walk.nodes(root):
            owners[node.id] = holding
            edges += node.edges
            holding.nodes += 1
            holding.saved += node.saved or ()
            holding.oldest_node = min(node.number, holding.oldest_node or node.number)
        holding.saved += _tensors.addresses(walk.leaves[known_leaves:])
        for owner in {owners[edge] for edge in edges if edge in owners}:
            searches[0].share(owner, holding)
    holdings.sort(
        key=lambda holding: (not holding.kind.endswith("Parameter"), holding.kind == "Other")
    )
    return holdings, walk.finished and all(search.finished for search in searches)


def _report_graph(roots: Any, deadline: float) -> None:
    walk = _tensors.GraphWalk(deadline)
    tensors = [root for root in roots if issubclass(type(root), torch.Tensor)]
    nodes = [node for root in tensors for node in walk.nodes(_tensors.grad_fn(root))]
    parameters = [leaf for leaf in walk.leaves if issubclass(type(leaf), torch.nn.Parameter)]
    inputs = [leaf for leaf in walk.leaves if not issubclass(type(leaf), torch.nn.Parameter)]
    # Oldest first, so that a storage counts where it was first saved.
    rows = [
        (node.name, node.number, node.saved) for node in sorted(nodes, key=lambda node: node.number)
    ]
    _native.add_graph(
        walk.finished, rows, _tensors.addresses(parameters), _tensors.addresses(inputs)
    )
