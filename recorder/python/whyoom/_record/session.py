"""One recording in this process, from start to stop. Importing this imports torch."""

import functools
import getpass
import os
import platform
import sys
from collections.abc import Callable
from contextvars import ContextVar
from json import dumps
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import get_worker_info

from whyoom import _native
from whyoom._record import backends, endings
from whyoom._record.probe import Probe
from whyoom._text import printable

listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)
"""What takes this thread's messages, if they are not to go to the program's stderr."""


def say(message: str) -> None:
    if (listen := listener.get()) is not None:
        listen(message)
    else:
        print(f"whyoom: {message}", file=sys.stderr)


class Session:
    """Owns the backend and the probe. `Probe` calls the methods of its `Owner` protocol here."""

    current: "Session | None" = None

    def __init__(
        self,
        path: Path,
        capacity: int | None = None,
        from_the_start: bool = False,
        steps: int | None = None,
        ends_when_settled: bool = False,
    ) -> None:
        if Session.current is not None:
            raise RuntimeError(
                f"whyoom is already recording to {Session.current.path}; stop that first"
            )
        self.path: Path = path
        self._capacity, self._steps, self._ends_when_settled = capacity, steps, ends_when_settled
        self.before_stopping: list[Callable[[bool], None]] = []
        """Each is told whether whyoom itself is ending the program."""
        self._is_worker = self._is_ready = self._sees_cuda = False
        try:
            self._start(from_the_start)
        except BlockingIOError:
            self.path = _native.claim_trace_for_process(path)
            say(f"another process is recording to {path}, so this one writes {self.path.name}.")
            self._start(from_the_start)

    def _start(self, from_the_start: bool, cuda_obstacle: str | None = None) -> None:
        self._backend = backends.choose(say, cuda_obstacle)
        environment = dumps(_environment(self._backend.origin, self._capacity))
        self.probe = Probe(self)
        sees_reads = self._backend.sees_reads
        _native.start(
            self.path, environment, sees_reads, self._steps, self._ends_when_settled, self.probe
        )
        Session.current = self
        self._engine = torch.autograd.Variable._execution_engine
        torch.autograd.Variable._execution_engine = _watched(self._engine)
        self.probe.workers.attach()
        self._backend.start(from_the_start)
        torch.cuda._lazy_call(self._watch_cuda)
        self._is_ready = True

    def _watch_cuda(self) -> None:
        if Session.current is not self:
            return
        try:
            self._backend.watch_cuda()
            if torch.cuda.get_allocator_backend() == "native":  # No other has observers.
                _observe_ooms()
            self._sees_cuda = True
        except RuntimeError as error:
            say(f"CUDA memory is not recorded, because {error}.")

    def before_searching(self) -> bool:
        """Brings the trace up to date, and returns whether a search makes sense now."""
        if get_worker_info() is not None and not self._is_worker:
            # A spawned DataLoader worker. Like a forked one, it gets no trace.
            self._is_worker = True
            self.path.unlink(missing_ok=True)
        return self._is_ready and self._backend.catch_up() and not self._is_worker

    def follows(self) -> set[str]:
        return self._backend.follows()

    def counts_disagree(self) -> bool:
        return self._is_ready and self._sees_cuda and self._backend.counts_disagree()

    def fall_back(self) -> None:
        """Restarts the recording without CUDA's hooks. They are checked so early that little is
        lost."""
        self._is_ready = False
        self.stop()
        try:
            self._start(False, "the hooks' count of CUDA memory is not torch's own")
        except Exception as error:
            say(f"not recording, because of {error!r}. The program goes on.")

    def end_program(self) -> None:
        """The program has run the steps that were asked for."""
        self.stop(is_early=True)
        if self._ends_when_settled:
            say("ending the rehearsal here. `--steps all` lets the program finish.")
        else:
            say(f"ending the program after {self._steps} step{'s' * (self._steps != 1)}, as asked.")
        raise SystemExit(0)

    def stop(self, error: BaseException | None = None, is_early: bool = False) -> None:
        if Session.current is not self:
            return
        try:
            for callback in self.before_stopping:
                callback(is_early)
            self._backend.finish()
        finally:
            self.probe.error = error
            _native.stop(dumps(endings.ending(error)))
            self.probe.error = None
            self.detach()
            self._backend.stop()

    def fatal_error(self) -> BaseException | None:
        """At exit: the exception that the program died of."""
        return getattr(sys, "last_value", None) if self.probe.has_died() else None

    def detach(self) -> None:
        """Undoes the changes to torch, and leaves the trace's file alone."""
        Session.current = None
        torch.autograd.Variable._execution_engine = self._engine
        self.probe.workers.detach()
        self._backend.detach()


def _forget_parents_session() -> None:
    """A forked child records nothing."""
    if Session.current is not None:
        Session.current.probe.workers.after_fork()
        Session.current.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_session)


def _watched(engine: Any) -> Any:
    """An autograd engine that tells the recorder of each backward call. It is a subclass of the
    original's type, because torch.compile checks that."""
    hook = _native.BackwardHook(engine.run_backward)
    return type("Engine", (type(engine),), {"run_backward": hook})()


@functools.cache
def _observe_ooms() -> None:
    torch._C._cuda_attach_out_of_memory_observer(_native.on_out_of_memory)  # type: ignore[attr-defined]


def _platform() -> str:
    """WSL's GPU is Windows's, with the same limits."""
    is_wsl = sys.platform == "linux" and "microsoft" in platform.release().lower()
    return f"{'WSL' if is_wsl else platform.system()} {platform.machine()}"


def _environment(origin: str, capacity: int | None) -> dict[str, object]:
    """The JSON of `whyoom_trace::Environment`. Sharing removes the `private` names from a trace."""
    try:
        private = [getpass.getuser()]
    except (KeyError, OSError):  # A container's user may have no name.
        private = []
    private += [
        platform.node(),
        platform.node().split(".")[0],
        os.path.basename(os.path.expanduser("~")),
    ]
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return {
        "origin": origin,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "",
        "platform": _platform(),
        "script": printable("".join(sys.argv[:1])),
        "arguments": [printable(word) for word in sys.argv[1:]],
        "allocator_settings": printable(settings),
        "capacity": capacity,
        "private": [printable(name) for name in private],
    }
