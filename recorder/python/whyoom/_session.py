"""One recording in this process, from start to stop. Importing this imports torch."""

import functools
import getpass
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from whyoom import _backends, _endings, _native
from whyoom._paths import printable
from whyoom._probe import Probe


def say(message: str) -> None:
    print(f"whyoom: {message}", file=sys.stderr)


class Session:
    current: "Session | None" = None

    def __init__(
        self, path: Path, capacity: int | None = None, from_the_start: bool = False
    ) -> None:
        if Session.current is not None:
            raise RuntimeError(
                f"whyoom is already recording to {Session.current.path}; stop that first"
            )
        self.path: Path = path
        self._is_worker = False
        self._backend = _backends.choose(say)
        environment = json.dumps(_environment(self._backend.origin, capacity))
        set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
        self.probe = Probe(self._before_searching)
        _native.start(
            path,
            environment,
            self._backend.sees_reads,
            self.probe,
            set_eval_frame,
        )
        Session.current = self
        self._engine = torch.autograd.Variable._execution_engine
        torch.autograd.Variable._execution_engine = _watched(self._engine)
        self._backend.start(from_the_start)
        torch.cuda._lazy_call(self._watch_cuda)
        _backends.add_present_cuda_state()

    def _watch_cuda(self) -> None:
        if Session.current is not self:
            return
        try:
            self._backend.watch_cuda()
            _observe_ooms()
        except RuntimeError as error:
            say(f"CUDA memory is not recorded, because {error}.")

    def _before_searching(self) -> bool:
        if torch.utils.data.get_worker_info() is not None and not self._is_worker:
            # A spawned DataLoader worker. Like a forked one, it gets no trace.
            self._is_worker = True
            self.path.unlink(missing_ok=True)
        self._backend.catch_up()
        return not self._is_worker

    def stop(self, error: BaseException | None = None) -> None:
        if Session.current is not self:
            return
        try:
            _native.stop(json.dumps(_endings.ending(error)))
        finally:
            self.detach()
            self._backend.stop()

    def fatal_error(self) -> BaseException | None:
        """At exit: the exception that the program died of."""
        return getattr(sys, "last_value", None) if self.probe.has_died() else None

    def detach(self) -> None:
        Session.current = None
        torch.autograd.Variable._execution_engine = self._engine
        self._backend.detach()


def _forget_parents_session() -> None:
    if Session.current is not None:
        Session.current.probe.workers.after_fork()
        Session.current.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_session)


def _watched(engine: Any) -> Any:
    """An engine of the same type, which torch.compile checks, that tells us of each backward."""
    hook = _native.BackwardHook(engine.run_backward)
    return type("Engine", (type(engine),), {"run_backward": hook})()


@functools.cache
def _observe_ooms() -> None:
    torch._C._cuda_attach_out_of_memory_observer(_native.on_out_of_memory)  # type: ignore[attr-defined]


def _environment(origin: str, capacity: int | None) -> dict[str, object]:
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
        "platform": f"{platform.system()} {platform.machine()}",
        "script": printable("".join(sys.argv[:1])),
        "arguments": [printable(word) for word in sys.argv[1:]],
        "allocator_settings": printable(settings),
        "capacity": capacity,
        "private": [printable(name) for name in private],
    }
