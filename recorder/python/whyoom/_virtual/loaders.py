"""Cuts each pass over a DataLoader short once its steps repeat, and ends it with its largest batch.

The program then goes on to what follows the loop: validation, saving, and the next epoch. The loader
keeps its length, so that schedules and intervals are those of a real run.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, dataloader

from whyoom import _native
from whyoom._patching import replace
from whyoom._record.facts import add_fact
from whyoom._virtual import remarks
from whyoom._virtual.batches import MOST_KEPT, Batches, unshared

LOOK_SECONDS = 10
QUICK_LOOK_SECONDS = 2
"""How long to look through a loader. The second holds for as long as all batches are alike."""
LOOP_SECONDS = 10
"""A loop that does not train runs for this long, if it keeps its results or if nothing has trained
yet. What follows may depend on all its rows. One whose results may not fit is not cut."""
SHORT_REST_SECONDS = 3
"""Any other loop that does not train runs to its end, if that is no further off than this."""
LATER_EPOCHS_SECONDS = 15
"""The epochs after the first short one may take this long in all."""
_FEWEST_STEPS = 6
"""The report needs five whole steps to rule growth out."""
_MOST_PLANNED = 3 * MOST_KEPT
"""A pass that has no more batches left than this runs whole, or it could come out longer."""
_FEW_SCALARS = 4096
"""A batch that leaves no more bytes behind than this has kept a loss or a count, and no rows."""
_MOST_SHUFFLED = 2_000_000
"""This many of a sampler's rows are put in a random order. A sampler may be endless."""
_MARKEDLY_MORE = 1.1
_CHEAP_LOOK_SECONDS = 1
"""A loader is looked through again if this many times as much memory is in use as the last time, or if
that took no longer than this. Its rows may grow from epoch to epoch."""

Fetch = Callable[[], Any]


def _seconds() -> float:
    return _native.millis() / 1000


def _length(sized: Any) -> int | None:
    with contextlib.suppress(Exception):  # A dataset may refuse in any way.
        return len(sized)
    return None


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    _native.hide_host_work(True)
    try:
        yield
    finally:
        _native.hide_host_work(False)


_epoch_lengths: dict[int, int | None] = {}
"""For a loader with an endless iterator: its own length, by the id of its dataset."""


def _epoch_length(loader: Any) -> int | None:
    return _length(loader) or _epoch_lengths.get(id(loader._dataset))


def _has_room_for(results: float) -> bool:
    """Whether the GPU could hold results of this many bytes twice, as joining them takes."""
    if not torch.cuda.is_initialized():
        return True
    room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    return torch.cuda.max_memory_allocated() + 2 * results < room


def _shuffle_rest(loader: Any) -> None:
    """Sorted data has its longest rows at one end, so the last batch comes first."""
    length = _epoch_length(loader) or _MOST_SHUFFLED
    drawn = getattr(loader, "_send_idx", loader._num_yielded + 1)  # Workers are sent theirs early.
    rest, rows = [], 0
    for indices in islice(loader._sampler_iter, -drawn % length):
        rest.append(indices)
        if (rows := rows + (_length(indices) or 1)) > _MOST_SHUFFLED:
            break
    last, others = rest[-2:], rest[:-2]
    random.Random(0).shuffle(others)
    loader._sampler_iter = chain(last, others, loader._sampler_iter)


class ShortPassEnded(StopIteration):
    """Its value is the loader's iterator."""

    def __str__(self) -> str:
        return "whyoom has cut this loop short. With `--steps all`, it runs whole."


def _end_with_pass(original: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
    """Wraps the `__iter__` of a loader that takes each epoch from one endless iterator.

    YOLO and timm keep their workers so. Such a generator expects no end, and Python turns one into
    a RuntimeError.
    """
    _epoch_lengths[id(loader.dataset)] = _length(loader)
    try:
        yield from original(loader)
    except RuntimeError as error:
        if not isinstance(error.__cause__, ShortPassEnded):
            raise
        del error.__cause__.value._whyoom_pass


def _note_subclass(original: Callable[..., None], loader: Any, *rest: Any, **more: Any) -> None:
    """Wraps `DataLoader.__init__`. A wrapped `__iter__` is no generator function any more."""
    if inspect.isgeneratorfunction(type(loader).__iter__):
        replace(type(loader), "__iter__", _end_with_pass)
    original(loader, *rest, **more)


class Loops:
    """What is known across all passes."""

    def __init__(self, end_program: Callable[[], None]) -> None:
        self._end_program = end_program
        self.looked_at: dict[object, int] = {}
        """For each loop that took long to look through, the bytes that were in use then."""
        self.trained: set[object] = set()
        """The loops that have trained until their steps settled."""
        self.unfinished = weakref.WeakSet[Pass]()
        """The passes that were cut short, and have batches left to give."""
        self._later_epochs_began: float | None = None
        self._epoch_is_ending = False

    def next_data(self, original: Callable[[Any], Any], loader: Any) -> Any:
        """Wraps the `_next_data` of a DataLoader's iterator."""
        if loader._num_yielded == 0 or not hasattr(loader, "_whyoom_pass"):
            loader._whyoom_pass = self._begin(loader)
        its_pass: Pass = loader._whyoom_pass
        batch = its_pass.next(self, loader, lambda: original(loader))
        self._epoch_is_ending |= its_pass.key in self.trained and its_pass.is_at_last_batch()
        return batch

    def _begin(self, loader: Any) -> Pass:
        new = Pass(loader)
        if new.key in self.trained:
            self._epoch_is_ending = False
            self._later_epochs_began = self._later_epochs_began or _seconds()
            is_late = _seconds() - self._later_epochs_began > LATER_EPOCHS_SECONDS
            if is_late and threading.current_thread() is threading.main_thread():
                remarks.tell("Settled")
                self._end_program()
        return new

    def take_epoch_is_ending(self) -> bool:
        """True once, after a training loop that has settled has given its epoch's last batch."""
        is_ending, self._epoch_is_ending = self._epoch_is_ending, False
        return is_ending


class Pass:
    """One pass over a loader."""

    def __init__(self, loader: Any) -> None:
        self._line = remarks.line_here()
        self.key = (str(self._line), id(loader._dataset))
        self._batches = Batches()
        self._length = _epoch_length(loader)
        self._started = _seconds()
        self._first: _native.Progress | None = None
        self._calls = self._steps = 0
        self._early: list[int] = []
        self._late = deque[int](maxlen=3)
        """The bytes in use as the first three steps, and the latest three, had ended."""
        self._trains = False
        self._usual: Any = None
        self._waited = 0
        self._planned: list[Any] | None = None
        """Once the pass is cut short: the batches that it has yet to give."""

    def next(self, loops: Loops, loader: Any, fetch: Fetch) -> Any:
        now = _native.progress(self._batches.sizes_vary)
        if self._planned is None and now and self._has_run_enough(now):
            if self._trains:
                loops.trained.add(self.key)
            if self._batches_left() > _MOST_PLANNED:
                self._planned = self._plan(loops, loader, fetch, now)
        if self._planned is None:
            batch = fetch()
            with _unrecorded():
                self._batches.add(batch, is_run=True)
            return batch
        if not self._planned and self._waits_for_another(loops):
            return unshared(self._usual)
        if not self._planned:
            self._usual = None
            remarks.tell("ShortLoopEnded")
            raise ShortPassEnded(loader)
        batch = self._planned.pop(0)
        (loops.unfinished.add if self._planned else loops.unfinished.discard)(self)
        return batch

    def _waits_for_another(self, loops: Loops) -> bool:
        """Loaders that are zipped end together, so each goes on until all have given their largest."""
        self._waited += 1
        is_zipped = any(other._line == self._line for other in loops.unfinished)
        return is_zipped and self._usual is not None and self._waited <= _MOST_PLANNED

    def is_at_last_batch(self) -> bool:
        return self._batches_left() == 0 if self._planned is None else not self._planned

    def _batches_left(self) -> float:
        """In this epoch. An endless iterator's one pass goes on through many."""
        return -self._batches.count % self._length if self._length else math.inf

    def _has_run_enough(self, now: _native.Progress) -> bool:
        """A loop that calls no model, as one that counts words, always runs whole."""
        if self._first is None:
            self._first, self._calls = now, now.calls
        if now.calls > self._calls:
            self._calls, self._steps = now.calls, self._steps + 1
            self._early = [*self._early, now.allocated][:3]
            self._late.append(now.allocated)
        self._trains = now.backwards > self._first.backwards
        if self._trains or self._steps < _FEWEST_STEPS:
            return self._trains and now.has_settled
        seconds = _seconds() - self._started
        if seconds / self._batches.count * self._batches_left() < SHORT_REST_SECONDS:
            return False
        if kept := self._kept_per_batch():
            return seconds > LOOP_SECONDS and _has_room_for(kept * self._batches_left())
        return seconds > LOOP_SECONDS or now.backwards > 0

    def _kept_per_batch(self) -> int:
        if self._trains or self._steps < _FEWEST_STEPS:
            return 0
        has_grown = min(self._late) - max(self._early) > _FEW_SCALARS * self._steps
        return (sum(self._late) - sum(self._early)) // 3 // (self._steps - 3) if has_grown else 0

    def _plan(self, loops: Loops, loader: Any, fetch: Fetch, now: _native.Progress) -> list[Any]:
        """The rest of the pass: each of the largest batches, and a usual one after it.

        With gradient accumulation, the first batch of an update has no gradients beside it. So a
        usual batch takes that place.
        """
        done, in_use = self._batches.count, min(self._late, default=now.allocated)
        self._usual = unshared(usual := fetch())
        if in_use <= loops.looked_at.get(self.key, -1) * _MARKEDLY_MORE:
            return [usual]
        is_sampled, started = not isinstance(loader._dataset, IterableDataset), _seconds()
        with _unrecorded():
            self._batches.add(usual, is_run=False)
            if is_sampled:
                _shuffle_rest(loader)
            saw_all = self._look_through(fetch, is_endless=_length(loader) is None)
        if _seconds() - started > _CHEAP_LOOK_SECONDS:
            loops.looked_at[self.key] = in_use
        largest = self._batches.take_largest()
        planned: list[Any] = []
        for one in largest:
            starts_update = (
                now.steps_per_update > 1 and (done + len(planned)) % now.steps_per_update == 0
            )
            planned += [unshared(usual)] * starts_update + [one.batch, unshared(usual)]
        planned = planned or [usual]
        batch_size = getattr(loader._index_sampler, "batch_size", None)
        found = {
            "line": self._line,
            "trains": self._trains,
            "batches_run": done + len(planned),
            "batches_seen": self._batches.count,
            "batches": self._length,
            "batch_size": batch_size if isinstance(batch_size, int) else None,
            "rows": _length(loader._dataset),
            "saw_all": saw_all,
            "is_sampled": is_sampled,
            "sizes_vary": self._batches.sizes_vary,
            "largest": largest[0].shape if largest else (),
            "kept_per_batch": self._kept_per_batch(),
        }
        if remarks.is_new("ShortLoop", (self.key, found["largest"])):
            add_fact("ShortLoop", found)
        return planned

    def _look_through(self, fetch: Fetch, is_endless: bool) -> bool:
        """Loads batches without running them, and returns whether it came to the end."""
        started = _seconds()
        while _seconds() - started < (
            LOOK_SECONDS if self._batches.sizes_vary else QUICK_LOOK_SECONDS
        ):
            if is_endless and self._batches_left() == 0:
                return True
            try:
                self._batches.add(fetch(), is_run=False)
            except StopIteration:
                return True
        return False


def install(end_program: Callable[[], None]) -> Loops:
    loops = Loops(end_program)
    replace(dataloader.DataLoader, "__init__", _note_subclass)
    for kind in (
        dataloader._SingleProcessDataLoaderIter,
        dataloader._MultiProcessingDataLoaderIter,
    ):
        replace(kind, "_next_data", loops.next_data)
    return loops
