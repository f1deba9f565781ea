"""`remote_exec.py PID FOLDER` has that process run `FOLDER/start.py`. It must be of this Python.

It prints nothing if that has been asked for, `missing` if this Python cannot, or else the reason.
"""

import os
import sys
import time

_WAIT_BEFORE_WAKING = 0.5
_WAKING_SIGNAL = 33
"""glibc keeps this signal for itself, and its handler ignores one from another process."""


def _wake(process: int) -> None:
    """An idle Python runs no script. But it looks for one when a signal interrupts its wait."""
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
            return _wake(process) if sys.platform == "linux" else None
        time.sleep(0.01)


_main(int(sys.argv[1]), sys.argv[2])
