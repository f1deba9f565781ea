"""The start-up hook of `whyoom run`. It is on PYTHONPATH, so child processes get it too.

It takes itself off sys.path, runs the sitecustomize that it hides, and waits for `import torch`.
A shell script may run Pythons that are too old for whyoom, and this file must not disturb them.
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
_ORDER = os.environ.get("WHYOOM_RUN", "")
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


def _call(module: str, function: str) -> None:
    _import_from(os.path.dirname(_PACKAGE), "whyoom")
    order = importlib.import_module("whyoom._launch.order").Order.parse(_ORDER)
    getattr(importlib.import_module(module), function)(order)


def _start_recording() -> None:
    try:
        _call("whyoom._launch.autostart", "start")
    except Exception as error:
        print(f"whyoom: not recording, because of {error!r}. The program goes on.", file=sys.stderr)


def _prepare_trial(function: str) -> None:
    """A trial that is not set up would give a wrong answer, so it does not go on."""
    try:
        if '"rehearses": true' in _ORDER:
            _call("whyoom._virtual.start", function)
        if '"observes": true' in _ORDER:
            _call("whyoom._launch.observe", function)
    except Exception as error:
        print(f"whyoom: cannot set this run up, because of {error!r}.", file=sys.stderr, flush=True)
        os._exit(2)


def _report() -> None:
    if os.getpid() == _PROCESS and sys.version_info >= _OLDEST_PYTHON:
        with contextlib.suppress(ImportError):  # In a Python of another kind. The watcher reports.
            _call("whyoom._launch.aftermath", "at_exit")


def _after_torch(_: ModuleType) -> None:
    _start_recording()
    _prepare_trial("after_torch")


def _chain() -> None:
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


if _ORDER:
    # Only this one file, so that a Python which never imports torch never loads the package.
    _import_from(_PACKAGE, "whyoom._import_hook").when_imported("torch")(_after_torch)
    if os.environ.setdefault("WHYOOM_PYTHON", str(_PROCESS)) == str(_PROCESS):
        atexit.register(_report)  # The first to be registered is the last to run.
    if sys.version_info >= _OLDEST_PYTHON:
        _prepare_trial("before_torch")
_chain()
