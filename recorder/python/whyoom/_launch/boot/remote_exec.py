"""`remote_exec.py PID FOLDER` has that process run `FOLDER/start.py`. It must be of this Python.

It prints nothing if that has been asked for, `missing` if this Python cannot, or else the reason.
"""

import contextlib
import os
import sys
import time

_WAIT_BEFORE_WAKING = 0.5
_WAKING_SIGNAL = 33
"""glibc keeps this signal for itself, and its handler ignores one from another process."""
_RETRIED_CALLS = {"x86_64": {7, 23, 230, 232, 270, 281, 288}, "aarch64": {22, 72, 115, 242}}
"""The numbers of `poll`, `select`, `clock_nanosleep`, `epoll_wait` and `accept4`, which Python makes again
after a signal. Other waits are left alone: `signal.pause()`, for one, would return."""


def _wake(process: int) -> None:
    """An idle Python runs no script. But it looks for one when a signal interrupts its wait."""
    if sys.platform != "linux":
        return
    with open(f"/proc/{process}/syscall") as call:
        number = call.read().split()[0]
    if number not in map(str, _RETRIED_CALLS.get(os.uname().machine, ())):
        return
    with open(f"/proc/{process}/status") as status:
        caught = next(line.split()[1] for line in status if line.startswith("SigCgt:"))
    if int(caught, 16) >> (_WAKING_SIGNAL - 1) & 1:
        os.kill(process, _WAKING_SIGNAL)


def _main(process: int, folder: str) -> None:
    if not hasattr(sys, "remote_exec"):
        return print("missing")
    try:
        sys.remote_exec(process, os.path.join(folder, "start.py"))
    except Exception as error:
        return print(repr(error))
    until = time.monotonic() + _WAIT_BEFORE_WAKING
    while os.path.exists(os.path.join(folder, "request")):
        if time.monotonic() > until:
            # The request stands in any case, so nothing here may look like a refusal.
            with contextlib.suppress(OSError):
                _wake(process)
            return
        time.sleep(0.01)


_main(int(sys.argv[1]), sys.argv[2])
