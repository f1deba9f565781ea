"""What the recorder does at a safe point: search for holders, and sample graphs and inputs.

A safe point is a moment between two of the program's bytecodes. This code then runs on a thread of
its own while the program's thread waits, within a time budget. Clocks and the like are imported by
name, so that the program's mocks do not replace them.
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
from whyoom._record import (
    cuda_allocator,
    endings,
    failures,
    host_memory,
    libraries,
    model_setup,
    samples,
)
from whyoom._record.facts import add_fact, of_lines
from whyoom._record.host_garbage import HostGarbage
from whyoom._record.workers import Workers
from whyoom._search import (
    attribution,
    batch_settings,
    garbage,
    hooks,
    roots,
    stack_frames,
    tensor_info,
)
from whyoom._search.module_names import ModuleNames
from whyoom._search.objects import inner_tensors
from whyoom._search.paths import Holding, Path
from whyoom._search.search import MOST_OTHERS, Search
from whyoom._source.index import SourceIndex, checksum, source_line
from whyoom._text import printable

ALLOWANCE = 1.0
"""Searching may take `SHARE` of the run's time, and this many seconds more: once before the model
is first called, and once after. All budgets are CPU time, so that a busy machine finds the same
holders."""
SHARE = 0.02
USUAL_SEARCH = 0.05
"""Seconds for each part of a search at any other time than an OOM or the end."""
PAUSE = 0.12
"""After this many seconds a usual search starts no new part, so that it holds the program up for
less than a quarter of a second."""
WEIGHING = 0.005
"""Extra seconds for estimating the size of containers on the host, the longest first."""
THOROUGH_SEARCH = 1.5
"""Seconds for a search at an OOM or at the end."""
MOMENT_SEARCH = 0.5
"""Seconds for each of the three parts of `whyoom.now()`: variables, garbage and graphs."""
THOROUGH_OOMS = 3
"""A batch-size finder may catch hundreds of OOMs. Later ones get a usual search."""
SURE_BACKWARDS = 3
"""The first backward calls get a search even if the time is spent, since only these show a whole
graph. A model's first forward pass may use the allowance up, as its peak rises again and again."""
MOST_SETTINGS = 64
MOST_SETTING_VALUES = 3
"""A third value shows that a name is a counter, and later ones add nothing."""
MOST_FACTS = 50_000
"""Facts that are recorded only once each, such as names, stop at this many."""
WIDEN_AGAIN_AT = 4
"""Every library is searched again only if this many times as much memory has no holder."""

_HOST = printable(node())
_groups: Any = getattr(distributed, "distributed_c10d", None)
_Then = Callable[[], None] | None


class Owner(Protocol):
    """The session, as far as the probe needs it."""

    def before_searching(self) -> bool:
        """Returns whether to go on."""

    def follows(self) -> set[str]:
        """torch's names for the devices that are on the portable route."""

    def counts_disagree(self) -> bool: ...

    def fall_back(self) -> None: ...

    def end_program(self) -> None: ...


class Probe:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.error: BaseException | None = None
        """The exception that ended the recording. It is set only during the final search."""
        self._started = _native.millis()
        self._spent = 0.0
        self._until = inf
        self._has_called_model = False
        self._is_moment = False
        self._ooms = self._backwards = 0
        self._widened_at = 0
        self._sources = SourceIndex()
        self._module_names = ModuleNames()
        self._told: set[object] = set()
        self._settings: dict[Path, set[int]] = {}
        self._survived = id(getattr(sys, "last_traceback", None))
        self._job, self._place = _native.job_id(), _native.rank_and_world_size()
        self._host_garbage = HostGarbage(self._sources)
        self.workers = Workers(self._started, self._sources)

    def has_died(self) -> bool:
        """Whether an uncaught exception has ended the program.

        A console or a test runner sets `sys.last_traceback` too, and goes on. So a traceback does
        not count if the main program was seen running after it.
        """
        return id(getattr(sys, "last_traceback", None)) not in (self._survived, id(None))

    def __call__(self, occasion: str, detail: Any) -> _Then:
        """`occasion` is the name of a `whyoom_trace::Occasion`, or `Inputs` for a sample of the
        model's inputs, or `Enough` once `--steps` have run. Returns what the program's own thread
        is to call next."""
        if occasion == "Enough":
            return self._owner.end_program
        if lock_held():  # The program is importing, and torch's own functions may import too.
            return None
        start = thread_time()
        # The search's own objects could set a garbage collection off, which would free the
        # program's memory earlier than it would be freed without whyoom.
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
        """`seconds`, or less if the current search is about to reach its time limit."""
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
            if images := batch_settings.of_pipeline(stack_frames.running()):
                self._tell_setting(images)
            return
        failed = getattr(sys, "last_traceback", None) if self.has_died() else None
        for raised in [self.error, *roots.handled()]:
            error = failures.unseen(raised, self._owner.follows())
            if error and self._is_new(("Failure", id(error), endings.text(error))):
                failures.record(error)
                failed = failed or error.__traceback__
                occasion = occasion if occasion == "End" else "OutOfMemory"
        self._ooms += occasion == "OutOfMemory"
        thorough = occasion == "End" or (occasion == "OutOfMemory" and self._ooms <= THOROUGH_OOMS)
        self._until = inf if thorough else start + PAUSE
        self._read_sources()
        libraries.record_new()
        is_spent = self._spent > ALLOWANCE + SHARE * (_native.millis() - self._started) / 1000
        self._backwards += occasion == "Backward"
        if (
            is_spent
            and not thorough
            and (occasion != "Backward" or self._backwards > SURE_BACKWARDS)
        ):
            return
        seconds = THOROUGH_SEARCH if thorough else USUAL_SEARCH
        if occasion == "Collection":
            search = garbage.search(detail, self._until)
            self._report(occasion, search, *attribution.fill([search], self._sources, seconds))
            return
        if thorough:
            cuda_allocator.record_settings()
        if occasion == "Backward":
            samples.report_graph(detail, start + USUAL_SEARCH)
        self._sources.read_files(self._deadline(seconds), thorough)
        search = Search(self._deadline(seconds), self._until)
        roots.search_all(search, self._sources, failed)
        for setting in search.batch_settings:  # Before the search widens to libraries' globals.
            self._tell_setting(setting)
        self._sources.read_files(self._deadline(seconds), thorough)
        found = self._widen(occasion, search, seconds, thorough)
        search.name_aliases()
        self._report(occasion, search, *found)
        self._tell_names(search)
        self._tell_host(search)
        if self._has_called_model and self._left(seconds) and (kept := self._host_garbage.look()):
            add_fact("HostGarbage", kept)
        if occasion in ("Backward", "OutOfMemory"):
            self._tell_models(search, thread_time() + seconds)

    def _search_moment(self) -> None:
        """The one search of `whyoom.now()`."""
        self._is_moment = True
        for file in roots.cells():
            self._sources.add_file(file)
        search = Search(thread_time() + MOMENT_SEARCH)
        search.sharing = {}
        roots.search_all(search, self._sources, None)
        in_garbage = garbage.search(2, thread_time() + MOMENT_SEARCH, garbage.THOROUGH)
        self._sources.read_files(thread_time() + MOMENT_SEARCH, thorough=True)
        holdings, finished = attribution.fill([search, in_garbage], self._sources, MOMENT_SEARCH)
        for holding in holdings:
            holding.others = search.sharers(holding)[:MOST_OTHERS]
        self._report("Now", search, holdings, finished)
        self._tell_names(search)
        self._tell_host(search)

    def _widen(
        self, occasion: str, search: Search, seconds: float, thorough: bool
    ) -> tuple[list[Holding], bool]:
        """Works out what the search's paths hold, and searches further while much memory has no
        holder: in new garbage, which is quick, and if `thorough`, in older garbage, every
        library's globals, and autograd's hooks."""
        holdings, finished = attribution.fill([search], self._sources, seconds)
        if occasion != "OutOfMemory" and _is_building_model():
            return holdings, finished  # The layers so far are in no variable yet, which is no leak.
        is_wanted = not tensor_info.may_read_saved() or attribution.unexplained(holdings)
        if search.being_built and is_wanted and self._left(seconds) == seconds:
            # Such a list is on the interpreter's stack, and in no variable.
            for unowned in garbage.unowned_lists():
                search.add_variable(unowned, *search.being_built)
            search.deadline = self._deadline(seconds)
            search.run()
            holdings, finished = attribution.fill([search], self._sources, seconds)
        if finished and self._left(seconds) == seconds and attribution.unexplained(holdings):
            in_garbage = garbage.search(1, self._deadline(seconds))
            if in_garbage.tensors:
                holdings, finished = attribution.fill([search, in_garbage], self._sources, seconds)
        share = attribution.THOROUGHLY_UNEXPLAINED_SHARE
        unexplained = attribution.unexplained(holdings, share) if finished and thorough else 0
        if unexplained > WIDEN_AGAIN_AT * self._widened_at:
            self._widened_at = unexplained
            in_garbage = garbage.search(2, self._deadline(seconds), garbage.THOROUGH)
            search.deadline = self._deadline(seconds)
            search.add_every_module()
            search.run()
            search.deadline = self._deadline(seconds)
            hooks.add_all(search, garbage.THOROUGH[0])
            search.run()
            holdings, finished = attribution.fill([search, in_garbage], self._sources, seconds)
        return holdings, finished

    def _report(
        self, occasion: str, search: Search, holdings: list[Holding], finished: bool
    ) -> None:
        for holding in holdings:
            holding.writes = self._sources.lines(search.targets(holding))
            if holding.path[0][0] == "Hook":
                holding.writes += self._sources.registering_hooks()
            for file, _, _ in holding.writes:
                self._tell_checksum(file)
            holding.feeds_backward = self._sources.feeds_backward(search.targets(holding))
        _native.add_search(occasion, finished, holdings)

    def _is_new(self, key: object) -> bool:
        """True only the first time for each key, so that each fact is recorded once."""
        new = key not in self._told and len(self._told) < MOST_FACTS
        if new:
            self._told.add(key)
        return new

    def _tell_names(self, search: Search) -> None:
        self._tell_modules(search)
        facts: list[tuple[str, object]] = [
            ("BatchSize", size) for size in search.batch_sizes if size > 0
        ]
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

    def _tell_modules(self, search: Search) -> None:
        names = self._module_names.of(search)
        _native.name_modules(
            [(key, id(type(it)), names[key]) for key, it in search.modules.items()]
        )
        new = []
        for kind, module, key, tensor in search.named:
            name, is_plain = f"{names[module]}.{key}", tensor_info.is_plain(type(tensor))
            # A shard's dimensions are not its parameter's, so it is named as a mere tensor.
            told = "Other" if kind == "Parameter" and not is_plain else kind
            for part in [tensor] if is_plain else inner_tensors(tensor):
                address = tensor_info.address(part)
                # Parameters and buffers move when their model does.
                may_move = kind not in ("Gradient", "OptimizerState")
                if self._is_new((kind, name, may_move and address)):
                    new.append((told, printable(name), tensor_info.dims(part), address))
        _native.add_tensors(new)

    def _tell_setting(self, setting: batch_settings.BatchSetting) -> None:
        if setting.name not in self._settings and len(self._settings) == MOST_SETTINGS:
            return
        sizes = self._settings.setdefault(setting.name, set())
        if setting.size not in sizes and len(sizes) < MOST_SETTING_VALUES:
            sizes.add(setting.size)
            number = list(self._settings).index(setting.name)
            add_fact("BatchSetting", setting._asdict() | {"name": number})

    def _membership(self) -> dict[str, object]:
        """This process's place in a distributed job. torch's process group wins over the
        environment."""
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
            if self._is_new((found["worker"], found["millis"])):
                add_fact("WorkerMemory", found)
                if found["holders"]:
                    add_fact("HostSearch", found)

    def _tell_models(self, search: Search, deadline: float) -> None:
        if unoptimized := model_setup.unoptimized(search, self._sources, deadline):
            add_fact("Unoptimized", unoptimized)
        if (found := model_setup.checkpointing(search, self._sources)) and self._is_new(str(found)):
            add_fact("Checkpointing", found)
        if (lines := self._sources.switching_sync_off()) and self._is_new(tuple(lines)):
            add_fact("SyncSwitches", {"lines": of_lines(lines)})

    def _tell_checksum(self, file: str) -> None:
        is_wanted = self._is_new(("Checksum", file)) and not _native.is_library(file)
        if is_wanted and (crc32 := checksum(file)) is not None:
            add_fact("Checksum", {"file": file, "crc32": crc32})

    def _read_sources(self) -> None:
        """Records the source of the user's lines that have appeared in stacks since the last
        time."""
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
