"""What `whyoom now PID` runs inside that process, on a thread of its own. `cli/src/now/` starts it.

It takes the request that the command has left in `FOLDER`, and leaves an answer there, which is
empty or says what went wrong. Nothing is ever printed or raised in the process.
"""

import importlib.machinery
import importlib.util
import os
import sys

FOLDER = globals()["FOLDER"]
_PACKAGES = os.path.normpath(os.path.join(__file__, "..", "..", "..", ".."))
_OLDEST_PYTHON = (3, 10)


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


def _look() -> str:
    if sys.version_info < _OLDEST_PYTHON:
        return "its Python is older than 3.10"
    try:
        _import_whyoom()
        from whyoom._record.attached import look

        return look(os.path.join(FOLDER, "now.whyoom"))
    except Exception as error:
        return "whyoom failed inside it, with " + repr(error)


def _answer() -> None:
    try:
        # This fails if the command has given up, and then nothing at all is done.
        os.rename(os.path.join(FOLDER, "request"), os.path.join(FOLDER, "taken"))
        problem = _look()
        with open(os.path.join(FOLDER, "taken"), "w", encoding="utf-8", errors="replace") as file:
            file.write(problem)
        os.rename(os.path.join(FOLDER, "taken"), os.path.join(FOLDER, "answer"))
    except OSError:
        pass


_answer()
