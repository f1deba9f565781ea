"""`remote_exec.py PID FOLDER` has that process run `FOLDER/start.py`. It must be of this Python.

It prints nothing if that has been asked for, `missing` if this Python cannot, `waiting` if the
process would not run it now, or else the reason.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable

_PATIENCE = 0.5
_WAKING_SIGNAL = 33
"""glibc keeps this signal for itself, and its handler ignores one from another process."""
_RETRIED_CALLS = {"x86_64": {7, 23, 230, 232, 270, 281, 288}, "aarch64": {22, 72, 115, 242}}
"""The numbers of `poll`, `select`, `clock_nanosleep`, `epoll_wait` and `accept4`, which a signal
interrupts and Python makes again. Other waits go on, or end for good as `signal.pause()` does."""


def _can_be_reached(process: int) -> bool:
    """Whether it is busy, or in a wait from which it can be woken."""
    if sys.platform != "linux":
        return True
    with open(f"/proc/{process}/syscall") as call:
        number = call.read().split()[0]
    return not number.isdigit() or int(number) in _RETRIED_CALLS.get(os.uname().machine, ())


def _wake(process: int) -> None:
    """An idle Python runs no script. But it looks for one when a signal interrupts its wait."""
    with open(f"/proc/{process}/status") as status:
        caught = next(line.split()[1] for line in status if line.startswith("SigCgt:"))
    if int(caught, 16) >> (_WAKING_SIGNAL - 1) & 1 and _can_be_reached(process):
        os.kill(process, _WAKING_SIGNAL)


def _comes_true(is_so: Callable[[], bool]) -> bool:
    until = time.monotonic() + _PATIENCE
    while not is_so():
        if time.monotonic() > until:
            return False
        time.sleep(0.005)
    return True


def _main(process: int, folder: str) -> None:
    if not hasattr(sys, "remote_exec"):
        return print("missing")
    try:
        # A script that is left pending runs at the next signal, and swallows its handler's exception.
        if not _comes_true(lambda: _can_be_reached(process)):
            return print("waiting")
        sys.remote_exec(process, os.path.join(folder, "start.py"))
    except Exception as error:
        return print(repr(error))
    is_taken = _comes_true(lambda: not os.path.exists(os.path.join(folder, "request")))
    if not is_taken and sys.platform == "linux":
        with contextlib.suppress(OSError):
            _wake(process)


_main(int(sys.argv[1]), sys.argv[2])
