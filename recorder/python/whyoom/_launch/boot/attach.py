"""What `whyoom now PID` runs inside that process, on a thread of its own. `cli/src/now/` starts it.

It takes the request that the command has left in `FOLDER`, and leaves an answer there, which is
empty or says what went wrong. Nothing is ever printed or raised in the process.
"""

import atexit
import importlib.machinery
import importlib.util
import os
import sys
import time

FOLDER = globals()["FOLDER"]
_PACKAGES = os.path.normpath(os.path.join(__file__, "..", "..", "..", ".."))
_OLDEST_PYTHON = (3, 10)
_LONGEST_WAIT_AT_EXIT = 30
_looking_in = [os.getpid()]
"""It is emptied at the end. A forked child has another id."""


def _import_whyoom() -> None:
    """By its path, since the process may be of an environment that lacks it."""
    if "whyoom" not in sys.modules:
        spec = importlib.machinery.PathFinder.find_spec("whyoom", [_PACKAGES])
        assert spec is not None and spec.loader is not None
        sys.modules["whyoom"] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules["whyoom"])
        except BaseException:
            del sys.modules["whyoom"]
            raise


def _note(message: str) -> None:
    with open(os.path.join(FOLDER, "notes"), "a", encoding="utf-8", errors="replace") as file:
        print(message, file=file)


def _look() -> str:
    if sys.version_info < _OLDEST_PYTHON:
        return "its Python is older than 3.10"
    try:
        _import_whyoom()
        from whyoom._record.attached import look

        return look(os.path.join(FOLDER, "now.whyoom"), _note)
    except Exception as error:
        return "whyoom failed inside it, with " + repr(error)


def _answer() -> None:
    try:
        # Once the command has gone, someone else could make a folder of that name.
        if hasattr(os, "geteuid") and os.lstat(FOLDER).st_uid != os.geteuid():
            return
        # This fails if the command has given up, and then nothing at all is done.
        os.rename(os.path.join(FOLDER, "request"), os.path.join(FOLDER, "taken"))
        problem = _look()
        with open(os.path.join(FOLDER, "taken"), "w", encoding="utf-8", errors="replace") as file:
            file.write(problem)
        os.rename(os.path.join(FOLDER, "taken"), os.path.join(FOLDER, "answer"))
    except OSError:
        pass


def _wait_for_answer() -> None:
    """Python would end this thread wherever it is, and inside torch that aborts the process."""
    until = time.monotonic() + _LONGEST_WAIT_AT_EXIT
    while os.getpid() in _looking_in and time.monotonic() < until:
        time.sleep(0.01)


atexit.register(_wait_for_answer)
try:
    _answer()
finally:
    _looking_in.clear()
    atexit.unregister(_wait_for_answer)
