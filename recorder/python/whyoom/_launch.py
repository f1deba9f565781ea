"""Starts a real `python` with the start-up hook, for `whyoom run`."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import webbrowser
from pathlib import Path

from whyoom import _files

VARIABLE = "WHYOOM_RUN"
LIST = "traces"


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
    arguments: list[str], output: Path, overwrite: bool, capacity: int | None
) -> tuple[int, list[str]]:
    """Returns the exit status, negative for a signal, and the traces that were written."""
    output = Path(output).absolute()
    existed = output.exists()
    if overwrite:
        output.open("ab").close()  # Fails now, if it is going to, and not after an hour.
    else:
        output, existed = _files.claim(output), False
    with tempfile.TemporaryDirectory(prefix="whyoom-") as folder:
        order = {
            "output": str(output),
            "capacity": capacity,
            "folder": folder,
            "launcher": os.getpid(),
        }
        paths = [str(Path(__file__).with_name("_boot")), os.environ.get("PYTHONPATH")]
        variables = {
            VARIABLE: json.dumps(order),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        listing = Path(folder, LIST)
        listing.touch()
        status = _wait(
            subprocess.Popen(
                [sys.executable, *arguments], env=os.environ | variables, close_fds=False
            )
        )
        traces = [json.loads(line) for line in listing.read_text(encoding="utf-8").splitlines()]
    if str(output) not in traces and not existed:
        output.unlink(missing_ok=True)
    return status, [trace for trace in traces if os.path.isfile(trace)]


def _wait(child: "subprocess.Popen[bytes]") -> int:
    # The terminal sends Ctrl-C to the program itself. Other signals are meant for it too.
    handlers = {signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if number := getattr(signal, name, None):
            handlers[number] = signal.signal(
                number, lambda received, _: child.send_signal(received)
            )
    try:
        return child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
