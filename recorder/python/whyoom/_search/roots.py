"""Where a search starts. A tensor is named after the first root that reaches it, so the roots come
in order of how well the user knows them."""

import re
import sys
import traceback
from types import FrameType, TracebackType
from typing import Any

from whyoom import _native
from whyoom._search import stack_frames
from whyoom._search.objects import attributes
from whyoom._search.paths import Holding, Path, local, path
from whyoom._search.search import Search
from whyoom._source.index import SourceIndex
from whyoom._source.target import Target

MOST_LIBRARY_FRAMES = 64
"""Only the innermost frames are searched, which bounds the time in a deep stack."""


def shell() -> dict[str, Any]:
    """The attributes of the running IPython, if there is one."""
    module = sys.modules.get("IPython.core.interactiveshell")
    running = getattr(getattr(module, "InteractiveShell", None), "_instance", None)
    return {} if running is None else attributes(running) | {"user_ns": running.user_ns}


def cells() -> dict[str, int]:
    """The files that a notebook's cells are compiled as, and their numbers."""
    return dict(attributes(shell().get("compile")).get("_filename_map", {}))


def results(notebook: dict[str, Any]) -> dict[int, Any]:
    """Cells' results by number. IPython keeps a hidden copy of `_3`, even after `%reset out`."""
    hidden = list(notebook.get("user_ns_hidden", {}).items())
    copies = {int(name[1:]): one for name, one in hidden if re.fullmatch(r"_\d+", name)}
    return copies | dict(notebook.get("user_ns", {}).get("_oh", {}))


def handled() -> list[BaseException | None]:
    """The exception that each thread is handling. Before 3.12, each comes in a triple."""
    errors: Any = sys._current_exceptions().values()
    return [error[1] if type(error) is tuple else error for error in errors]


def search_all(search: Search, sources: SourceIndex, failed: TracebackType | None) -> None:
    """Searches from the user's variables, then a notebook's results, then libraries' frames, and
    last tracebacks.

    `failed` is the traceback of an error that has just ended the program. Its frames count as
    running.
    """
    last = getattr(sys, "last_traceback", None)
    frames = [frame for frame, _ in traceback.walk_tb(failed)]
    frames += stack_frames.running()
    notebook = shell()
    search.hide(notebook.get("user_ns"), notebook.get("user_ns_hidden", {}))
    search.add_globals(vars(sys.modules["__main__"]))
    for frame in frames:
        if not _native.is_library(frame.f_code.co_filename):
            sources.add_file(frame.f_code.co_filename)
            search.add_frame(frame)
            search.add_globals(frame.f_globals)
            search.being_built = search.being_built or _being_built(frame, sources)
    search.run()
    for number, result in results(notebook).items():
        search.add(result, Holding(path(("Output", str(number)))))
    search.run()
    module = Holding(path(("Root", "sys")))
    search.add(last, module.attribute("last_traceback"))  # This name wins over IPython's.
    # The frames outside the user's own cell are only the notebook's machinery.
    cell = next(
        (at for at, frame in enumerate(frames) if frame.f_globals is notebook.get("user_ns")), 0
    )
    for frame in frames[cell:][::-1][:MOST_LIBRARY_FRAMES]:
        search.add_frame(frame)
    search.run()
    for error in handled():
        search.add(error, module.child(("Call", "exception")))
    search.run_tracebacks()
    for file in search.files:
        sources.add_file(file)


def _being_built(frame: FrameType, sources: SourceIndex) -> tuple[Path, Target] | None:
    """If the frame is inside a list comprehension: the variable that will get the list."""
    code = frame.f_code
    name = sources.list_being_built(code.co_filename, frame.f_lineno)
    if name is None:
        return None
    if code.co_name == "<module>":
        return path(("Root", name)), Target(name, file=code.co_filename)
    return local(code.co_name, name), Target(name, code)
