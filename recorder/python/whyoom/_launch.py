"""Starts the command of `whyoom run`, with the start-up hook in every Python under it."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import webbrowser
from pathlib import Path

from whyoom import _aftermath, _files, _job, _order
from whyoom._virtual import launch


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def open_in_browser(page: Path) -> bool:
    """Does nothing without a display, where a text browser would take over the terminal."""
    if sys.platform == "linux" and not any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    ):
        return False
    return webbrowser.open(Path(page).absolute().as_uri())


def run(
    command: list[str],
    output: Path,
    overwrite: bool,
    capacity: int | None,
    steps: int | None,
    must_return: bool,
    log: Path | None,
    rehearsal: tuple[bool, list[tuple[str, str]]] | None,
) -> tuple[int, list[Path]]:
    """Returns the exit status, negative for a signal, and the traces that were written.

    A `rehearsal` is whether it settles, and the virtual GPU's settings.
    On Linux this process becomes the command, unless it `must_return`. Nothing short of that
    makes every signal act as usual: one that is passed on may also have arrived directly.
    """
    output, place = Path(output).absolute(), _job.place()
    if overwrite:
        _files.clear(output, place)
        own = _files.of_place(output, place)
        own.open("ab").close()  # Fails now, if it is going to, and not after an hour.
    else:
        output = _files.unused(output, place)
    becomes_it = sys.platform == "linux" and not must_return
    folder = tempfile.mkdtemp(prefix="whyoom-")
    process = os.getpid() if becomes_it else None
    settles, settings = rehearsal or (False, [])
    terminal = _order.stderr_identity()
    order = _order.Order(
        str(output), capacity, steps, folder, process, terminal, bool(rehearsal), settles
    )
    environment = _environment(order)
    if rehearsal:
        environment = launch.environment(environment | dict(settings), Path(folder))
    if becomes_it:
        _aftermath.watch_from_outside(order)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has set them to be ignored.
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execve(command[0], command, environment)
        except OSError:
            order.is_first("records")  # The error says why nothing did.
            raise
    # The terminal sends it to the program too.
    interrupt = signal.signal(signal.SIGINT, lambda *_: None)
    with open(log, "wb") if log else contextlib.nullcontext() as said:
        status = subprocess.call(
            command, env=environment, close_fds=False, stdout=said, stderr=said
        )
    signal.signal(signal.SIGINT, interrupt)
    traces = order.take_listed()
    _aftermath.tidy(order)
    return status, traces


def _environment(order: _order.Order) -> dict[str, str]:
    """A script may replace PYTHONPATH. In this environment, whyoom.pth then still finds the hook."""
    boot = str(Path(__file__).with_name("_boot"))
    variables = os.environ | {
        _order.VARIABLE: json.dumps(dataclasses.asdict(order)),
        "WHYOOM_BOOT": boot,
        "PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")])),
    }
    variables.pop(_order.OUTERMOST, None)
    return variables
