"""Searches the dataset inside a forked DataLoader worker, which has no recording of its own.

A thread there leaves what it finds in memory that it shares with its parent.
"""

import contextlib
import mmap
import os
import threading
from collections.abc import Iterator
from json import dumps, loads
from time import sleep, thread_time
from typing import Any

import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from whyoom import _native
from whyoom._record import host_memory
from whyoom._search import stack_frames
from whyoom._search.paths import path
from whyoom._search.search import Search
from whyoom._source.index import SourceIndex
from whyoom._source.target import Target

SLOTS = 8
SLOT_BYTES = 1 << 16
KEPT_SEARCHES = 8
SECONDS = 0.05
"""For one search."""
FIRST_WAIT = 0.02
PATIENCE = 50
"""A search waits for at least this many times what the last one took, once the first
ones have taken `FIRST_SEARCHES` seconds. So a short run has enough of them."""
FIRST_SEARCHES = 0.15
LONGEST_WAIT = 30

_STARTS_WORKERS = _MultiProcessingDataLoaderIter.__init__.__code__


class Workers:
    def __init__(self, started: int, sources: SourceIndex) -> None:
        self._started, self._sources = started, sources
        self._shared = mmap.mmap(-1, SLOTS * SLOT_BYTES)

    def searches(self) -> Iterator[dict[str, Any]]:
        """The latest of each worker, as `whyoom_trace::HostSearch`."""
        for start in range(0, len(self._shared), SLOT_BYTES):
            with contextlib.suppress(ValueError):  # It is empty, or being written.
                yield from loads(self._shared[start : self._shared.find(b"\0", start)])

    def after_fork(self) -> None:
        if any(frame.f_code is _STARTS_WORKERS for frame in stack_frames.running()):
            threading.Thread(target=self._watch, name="whyoom", daemon=True).start()

    def _watch(self) -> None:
        """A loader's workers are alike, so the first stands for all."""
        wait, found = FIRST_WAIT, list[dict[str, object]]()
        while (worker := torch.utils.data.get_worker_info()) is None or worker.id == 0:
            sleep(wait)
            start = thread_time()
            # The dataset changes under the search, and nothing here may harm the worker.
            with contextlib.suppress(Exception), torch._C.DisableTorchFunction():
                found = [*found[-KEPT_SEARCHES:], self._search(worker)]
                text = dumps(found).encode()[: SLOT_BYTES - 1] + b"\0"
                at = os.getpid() % SLOTS * SLOT_BYTES
                self._shared[at : at + len(text)] = text
            rest = PATIENCE * (thread_time() - start) if start > FIRST_SEARCHES else 0
            wait = min(max(1.3 * wait, rest), LONGEST_WAIT)

    def _search(self, worker: Any) -> dict[str, object]:
        search = Search(thread_time() + SECONDS)
        search.add_variable(worker.dataset, path(("Root", "dataset")), Target("dataset", file=""))
        search.run()
        for file in search.files:
            self._sources.add_file(file)
        self._sources.read_files(thread_time() + SECONDS, thorough=False)
        return {
            "millis": max(_native.millis() - self._started, 0),
            "worker": os.getpid(),
            "workers": worker.num_workers,
            "holders": host_memory.holders(search, self._sources, thread_time() + SECONDS),
        }
