"""`whyoom.now()` for `whyoom now PID`. It runs on a thread of its own, and pauses the main one."""

import sys
from collections.abc import Callable
from threading import main_thread
from time import monotonic, sleep
from traceback import walk_stack

from whyoom import _native
from whyoom._record.api import Recording
from whyoom._record.session import Session, listener

_WAIT_FOR_PAUSE = 0.5
"""A main thread that does not pause in this many seconds is idle, or in one long call. It pauses as
soon as it wakes."""
_WAIT_FOR_BACKWARD = 20
_BUSY = f"it has been in backward calls for {_WAIT_FOR_BACKWARD} seconds; try again later"


def look(path: str, note: Callable[[str], None]) -> str:
    """Writes the trace. Returns why not, or else nothing. `note` gets what is to be said."""
    listener.set(note)
    if Session.current is not None:
        return f"it is being recorded; follow it with `whyoom watch`, in {Session.current.path}"
    try:
        if not _wait_until(_pauses_outside_backward):
            return _BUSY
        with Recording(path, None):
            # Backward frees tensors without the GIL. The recording makes new calls wait for a search.
            if not _wait_until(lambda: not _threads_in_backward()):
                return _BUSY
            _native.search_now()
    finally:
        _native.resume_main_thread()
    return ""


def _wait_until(is_so: Callable[[], bool]) -> bool:
    until = monotonic() + _WAIT_FOR_BACKWARD
    while not is_so():
        if monotonic() > until:
            return False
        sleep(0.001)
    return True


def _pauses_outside_backward() -> bool:
    """A hook is Python code, so a pause may fall in the middle of a backward call."""
    _native.pause_main_thread(_WAIT_FOR_PAUSE)
    if main_thread().ident not in _threads_in_backward():
        return True
    _native.resume_main_thread()
    return False


def _threads_in_backward() -> list[int]:
    """It keeps no frame, since a frame would keep its tensors alive."""
    return [
        thread
        for thread, top in sys._current_frames().items()
        if any(frame.f_code.co_name == "_engine_run_backward" for frame, _ in walk_stack(top))
    ]
