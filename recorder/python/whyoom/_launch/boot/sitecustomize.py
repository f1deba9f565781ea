"""The start-up hook, which each Python under a whyoom command runs since it is on PYTHONPATH.

It waits for `import torch`, takes itself off sys.path, and runs the sitecustomize that it hides.
A shell script may run Pythons that are too old for whyoom, and this file must not disturb them.
`cli/src/launch/request.rs` sets the environment variables, and says what each means.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_REQUEST = os.environ.get("WHYOOM_RUN", "")
_IS_TRIAL = "WHYOOM_TRIAL" in os.environ
_PROCESS = os.getpid()
_OLDEST_PYTHON = (3, 10)


def _import_from(folder: str, name: str) -> ModuleType:
    """Imports by path, since the program's folder or another environment may hide whyoom."""
    if name not in sys.modules:
        spec = importlib.machinery.PathFinder.find_spec(name, [folder])
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _run_stage(name: str) -> None:
    _import_from(os.path.dirname(_PACKAGE), "whyoom")
    from whyoom._launch import stages
    from whyoom._native import Request

    getattr(stages, name)(Request(_REQUEST))


def _set_up_trial(stage: str) -> None:
    """A rehearsal, a rerun or a remedy that is half set up would give a wrong answer, so it exits."""
    try:
        _run_stage(stage)
    except Exception as error:
        print(f"whyoom: cannot set this run up, because of {error!r}.", file=sys.stderr, flush=True)
        os._exit(2)


def _after_torch(_: ModuleType) -> None:
    try:
        _run_stage("start_recording")
    except Exception as error:
        print(f"whyoom: not recording, because of {error!r}. The program goes on.", file=sys.stderr)
    if _IS_TRIAL:
        _set_up_trial("after_torch")


def _report() -> None:
    if os.getpid() == _PROCESS and sys.version_info >= _OLDEST_PYTHON:
        # If this Python cannot load whyoom's extension, as PyPy cannot, the watcher reports.
        with contextlib.suppress(ImportError):
            _run_stage("report")


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    sys.path_importer_cache.pop(_HERE, None)
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if _REQUEST:
    # Only this one file, so that the rest of whyoom loads no earlier than it is needed.
    _import_from(_PACKAGE, "whyoom._import_hook").when_imported("torch")(_after_torch)
    if os.environ.setdefault("WHYOOM_PYTHON", str(_PROCESS)) == str(_PROCESS):
        atexit.register(_report)  # The first handler to be registered is the last to run.
    if _IS_TRIAL and sys.version_info >= _OLDEST_PYTHON:
        _set_up_trial("before_torch")
_run_hidden_sitecustomize()
