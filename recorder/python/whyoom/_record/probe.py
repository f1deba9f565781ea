"""What the recorder does at a safe point: search for holders, and sample graphs and inputs.

It runs on a thread of its own while the program's waits, and within a time budget. Clocks and the
like are imported by name, so that the program's mocks do not replace them.
"""

import sys
from _imp import lock_held
from collections.abc import Callable
from gc import disable, enable, isenabled
from math import inf
from platform import node
from time import thread_time
from types import FrameType
from typing import Any, Protocol

import torch
from torch import distributed

from whyoom import _native
from whyoom._record import cuda_allocator, endings, host_memory, model_setup, samples
from whyoom._record.facts import add_fact
from whyoom._record.workers import Workers
from whyoom._search import attribution, garbage, roots, stack_frames, tensor_info
from whyoom._search.paths import Holding
from whyoom._search.search import Search
from whyoom._source.index import SourceIndex, checksum, source_line
from whyoom._text import printable

ALLOWANCE = 1.0
"""Seconds that searching may take beyond its share of the run: once before the first call of a model,
and once after. All are CPU time, so that a busy machine finds the same holders."""
SHARE = 0.02
USUAL_SEARCH = 0.05
PAUSE = 0.12
"""Seconds after which a usual search begins nothing more, so that it ends within a quarter of one."""
WEIGHING = 0.005
"""Seconds more, for the host's containers. The longest come first."""
THOROUGH_SEARCH = 1.5
"""Seconds for a search at an OOM or at the end."""
MOMENT_SEARCH = 0.5
"""Seconds for each of the three parts of `whyoom.now()`: variables, garbage and graphs."""
THOROUGH_OOMS = 3
"""A batch-size finder may catch hundreds of OOMs. Later ones get a usual search."""
MOST_OTHERS = 8

_HOST = printable(node())
_groups: Any = getattr(distributed, "distributed_c10d", None)
_Then = Callable[[], None] | None


class Owner(Protocol):
    def before_searching(self) -> bool:
        """Returns whether to go on."""

    def counts_disagree(self) -> bool: ...

    def fall_back(self) -> None: ...

    def end_program(self) -> None: ...


class Probe:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.error: BaseException | None = None
        """During the last search: what ended the recording."""
        self._started = _native.millis()
        self._spent = 0.0
        self._until = inf
        self._has_called_model = False
        self._is_moment = False
        self._ooms = 0
        self._widened_at = 0
        self._sources = SourceIndex()
        self._told: set[object] = set()
        self._survived = id(getattr(sys, "last_traceback", None))
        self._job, self._place = _native.job_id(), _native.rank_and_world_size()
        self.workers = Workers(self._started, self._sources)

    def has_died(self) -> bool:
        """Whether `sys.last_traceback` is new. One that the program ran on after was handled."""
        return id(getattr(sys, "last_traceback", None)) not in (self._survived, id(None))

    def __call__(self, occasion: str, detail: Any) -> _Then:
        """Returns what the program's own thread is to call next."""
        if occasion == "Enough":
            return self._owner.end_program
        if lock_held():  # The program is importing, and torch's own functions may import too.
            return None
        start = thread_time()
        # A collection in the middle would free memory that the program's own would have freed
        # later, and ours are the only objects that could set one off.
        collecting = isenabled()
        disable()
        try:
            if occasion in ("Schedule", "Peak") and self._owner.counts_disagree():
                return self._owner.fall_back
            if self._owner.before_searching():
                with torch._C.DisableTorchFunction():
                    self._search(occasion, detail, start)
        except (RecursionError, MemoryError):
            pass  # The program is near a limit. There will be other searches.
        except RuntimeError as error:
            if "changed size during" not in str(error) and "mutated during" not in str(error):
                raise
        finally:
            self._spent += thread_time() - start
            if collecting:
                enable()
        return None

    def _left(self, seconds: float) -> float:
        return max(min(seconds, self._until - thread_time()), 0)

    def _deadline(self, seconds: float) -> float:
        return thread_time() + self._left(seconds)

    def _search(self, occasion: str, detail: Any, start: float) -> None:
        if occasion != "End" and any(map(_is_main_program, stack_frames.running())):
            self._survived = id(getattr(sys, "last_traceback", None))
        if occasion == "Now":
            self._search_moment()
        if self._is_moment:
            return
        if occasion == "Inputs":
            self._spent *= self._has_called_model
            self._has_called_model = True
            samples.report_inputs()
            return
        failed = getattr(sys, "last_traceback", None) if self.has_died() else None
        for error in filter(None, map(endings.library_ran_out, [self.error, *roots.handled()])):
            if self._is_new(("Failure", id(error), error.args[0])):
                cuda_allocator.tell_library_failure(error)
                failed = failed or error.__traceback__
                occasion = occasion if occasion == "End" else "OutOfMemory"
        self._ooms += occasion == "OutOfMemory"
        thorough = occasion == "End" or (occasion == "OutOfMemory" and self._ooms <= THOROUGH_OOMS)
        self._until = inf if thorough else start + PAUSE
        self._read_sources()
        is_spent = self._spent > ALLOWANCE + SHARE * (_native.millis() - self._started) / 1000
        if is_spent and not thorough:
            return
        seconds = THOROUGH_SEARCH if thorough else USUAL_SEARCH
        if occasion == "Collection":
            search = garbage.search(detail, self._until)
            self._report(occasion, search, *attribution.fill([search], seconds))
            return
        if thorough:
            cuda_allocator.tell_allocator()
        if occasion == "Backward":
            samples.report_graph(detail, start + USUAL_SEARCH)
        self._sources.read_files(self._deadline(seconds), thorough)
        search = Search(self._deadline(seconds), self._until)
        roots.search_all(search, self._sources, failed)
        found = self._widen(occasion, search, seconds, thorough)
        self._sources.read_files(self._deadline(seconds), thorough)
        self._report(occasion, search, *found)
        self._tell_names(search)
        self._tell_host(search)
        if occasion in ("Backward", "OutOfMemory"):
            self._tell_models(search, thread_time() + seconds)

    def _search_moment(self) -> None:
        self._is_moment = True
        for file in roots.cells():
            self._sources.add_file(file)
        search = Search(thread_time() + MOMENT_SEARCH)
        search.sharing = {}
        roots.search_all(search, self._sources, None)
        in_garbage = garbage.search(2, thread_time() + MOMENT_SEARCH, garbage.THOROUGH)
        holdings, finished = attribution.fill([search, in_garbage], MOMENT_SEARCH)
        self._sources.read_files(thread_time() + MOMENT_SEARCH, thorough=True)
        for holding in holdings:
            holding.others = list(search.sharing.get(holding.variable(), ()))[:MOST_OTHERS]
        self._report("Now", search, holdings, finished)
        self._tell_names(search)
        self._tell_host(search)

    def _widen(
        self, occasion: str, search: Search, seconds: float, thorough: bool
    ) -> tuple[list[Holding], bool]:
        """While much memory has no holder, searches further: in new garbage, which is quick, and
        if it is `thorough`, in older garbage and every library's globals."""
        holdings, finished = attribution.fill([search], seconds)
        if occasion != "OutOfMemory" and _is_building_model():
            return holdings, finished  # Its new layers are on the interpreter's stack.
        is_wanted = not tensor_info.may_read_saved() or attribution.unexplained(holdings)
        if search.being_built and is_wanted and self._left(seconds) == seconds:
            # Such a list is on the interpreter's stack, and in no variable.
            for unowned in garbage.unowned_lists():
                search.add_variable(unowned, *search.being_built)
            search.deadline = self._deadline(seconds)
            search.run()
            holdings, finished = attribution.fill([search], seconds)
        if finished and self._left(seconds) == seconds and attribution.unexplained(holdings):
            in_garbage = garbage.search(1, self._deadline(seconds))
            if in_garbage.tensors:
                holdings, finished = attribution.fill([search, in_garbage], seconds)
        unexplained = attribution.unexplained(holdings) if finished and thorough else 0
        if unexplained > 4 * self._widened_at:
            self._widened_at = unexplained
            in_garbage = garbage.search(2, self._deadline(seconds), garbage.THOROUGH)
            search.deadline = self._deadline(seconds)
            search.add_every_module()
            search.run()
            holdings, finished = attribution.fill([search, in_garbage], seconds)
        return holdings, finished

    def _report(
        self, occasion: str, search: Search, holdings: list[Holding], finished: bool
    ) -> None:
        for holding in holdings:
            holding.writes = self._sources.lines(search.targets(holding))
            for file, _, _ in holding.writes:
                self._tell_checksum(file)
            holding.feeds_backward = self._sources.feeds_backward(search.targets(holding))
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
            if tensor_info.is_plain(type(tensor)):
                address = tensor_info.address(tensor)
                # A parameter moves when its model does.
                if self._is_new((kind, name, kind == "Parameter" and address)):
                    new.append((kind, printable(name), tensor_info.dims(tensor), address))
        _native.add_tensors(new)
        facts: list[tuple[str, object]] = [("BatchSize", size) for size in search.batch_sizes if size > 0]
        facts += [("Feature", one) for some in search.features.values() for one in some]
        if self._has_called_model and (unseen := model_setup.unseen_weights(search)):
            facts.append(("UnseenWeights", unseen))
        keys = (("Key", printable(key)) for key in search.keys)
        for fact in [*facts, *keys, *(("Optimizer", name) for name in search.optimizers)]:
            if self._is_new(fact):
                add_fact(*fact)
        if (place := self._membership()) and self._is_new(("Membership", *place.values())):
            add_fact("Membership", place | {"started": self._started})
        for file, number in roots.cells().items():
            if self._is_new(("Cell", file)):
                add_fact("Cell", {"file": file, "number": number})

    def _membership(self) -> dict[str, object]:
        place = self._place
        if distributed.is_available() and _groups.is_initialized():
            place = _groups.get_rank(), _groups.get_world_size()
        if place is None:
            return {}
        return {"job": self._job, "host": _HOST, "rank": place[0], "world_size": place[1]}

    def _tell_host(self, search: Search) -> None:
        deadline = thread_time() + WEIGHING
        holders, pinned = (
            host_memory.holders(search, self._sources, deadline),
            host_memory.pinned_bytes(),
        )
        add_fact(
            "HostSearch", {"position": _native.position(), "pinned": pinned, "holders": holders}
        )
        for found in self.workers.searches():
            if found["holders"] and self._is_new((found["worker"], found["millis"])):
                add_fact("HostSearch", found)

    def _tell_models(self, search: Search, deadline: float) -> None:
        if unoptimized := model_setup.unoptimized(search, self._sources, deadline):
            add_fact("Unoptimized", unoptimized)
        if (found := model_setup.checkpointing(search, self._sources)) and self._is_new(str(found)):
            add_fact("Checkpointing", found)

    def _tell_checksum(self, file: str) -> None:
        is_wanted = self._is_new(("Checksum", file)) and not _native.is_library(file)
        if is_wanted and (crc32 := checksum(file)) is not None:
            add_fact("Checksum", {"file": file, "crc32": crc32})

    def _read_sources(self) -> None:
        for file, line in _native.take_unread_lines():
            self._sources.ran.add((file, line))
            self._sources.add_file(file)
            self._tell_checksum(file)
            if source := source_line(file, line):
                add_fact("Source", {"file": file, "line": line, "source": source})


def _is_main_program(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def _is_building_model() -> bool:
    constructors = (frame for frame in stack_frames.running() if frame.f_code.co_name == "__init__")
    objects = (dict(stack_frames.variables(frame)).get("self") for frame in constructors)
    return any(issubclass(type(one), torch.nn.Module) for one in objects)
