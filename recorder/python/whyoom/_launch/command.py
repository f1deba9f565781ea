"""Starts the command of `whyoom run`, with the start-up hook in every Python under it."""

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

from whyoom._launch import aftermath, job, trace_names
from whyoom._launch.order import OUTERMOST, VARIABLE, Order, stderr_identity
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


def make_room(trace: Path, overwrite: bool) -> Path:
    """For the traces of a run that has ended."""
    trace = Path(trace).absolute()
    if overwrite:
        trace_names.clear(trace, None)
        return trace
    unused = trace_names.unused(trace, None)
    unused.unlink()  # The job may have only traces of ranks.
    return unused


def run(
    command: list[str],
    output: Path,
    overwrite: bool,
    capacity: int | None,
    steps: int | None,
    must_return: bool,
) -> tuple[int, list[Path]]:
    """Returns the exit status, negative for a signal, and the traces that were written.

    On Linux this process becomes the command, unless it `must_return`. Nothing short of that
    makes every signal act as usual: one that is passed on may also have arrived directly.
    """
    output, place = Path(output).absolute(), job.place()
    if overwrite:
        trace_names.clear(output, place)
        own = trace_names.of_place(output, place)
        own.open("ab").close()  # Fails now, if it is going to, and not after an hour.
    else:
        output = trace_names.unused(output, place)
    becomes_it = sys.platform == "linux" and not must_return
    folder = tempfile.mkdtemp(prefix="whyoom-")
    process = os.getpid() if becomes_it else None
    order = Order(str(output), capacity, steps, folder, process, stderr_identity())
    environment = _environment(order)
    if becomes_it:
        aftermath.watch_from_outside(order)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has set them to be ignored.
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execve(command[0], command, environment)
        except OSError:
            order.is_first("records")  # The error says why nothing did.
            raise
    # The terminal sends it to the program too.
    interrupt = signal.signal(signal.SIGINT, lambda *_: None)
    status = subprocess.call(command, env=environment, close_fds=False)
    signal.signal(signal.SIGINT, interrupt)
    traces = order.take_listed()
    aftermath.tidy(order)
    return status, traces


def trial_environment(recording: str, trace: Path, folder: Path) -> dict[str, str]:
    """For a run in the sandbox. `recording` is the JSON of `whyoom_cli::Recording`."""
    wanted = json.loads(recording)
    order = Order(
        output=str(trace),
        capacity=wanted["capacity"],
        steps=wanted["steps"],
        folder=str(folder),
        rehearses=wanted["virtual_gpu"] is not None,
        settles=wanted["settles"],
        observes=wanted["observes"],
    )
    # Compiled modules would be discarded, and would crowd the report's list of written files.
    variables = _environment(order) | {"PYTHONDONTWRITEBYTECODE": "1"}
    if order.observes:
        variables.setdefault("PYTHONHASHSEED", "0")
    if order.rehearses:
        return launch.environment(variables | wanted["virtual_gpu"], Path(folder))
    return variables


def _environment(order: Order) -> dict[str, str]:
    """A script may replace PYTHONPATH. In this environment, whyoom.pth then still finds the hook."""
    boot = str(Path(__file__).with_name("boot"))
    variables = os.environ | {
        VARIABLE: json.dumps(dataclasses.asdict(order)),
        "WHYOOM_BOOT": boot,
        "PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")])),
    }
    variables.pop(OUTERMOST, None)
    return variables
