"""Starts and ends the recording in a process under `whyoom run`."""

import atexit
import json
import os
from pathlib import Path

from whyoom import _files, _launch
from whyoom._session import Session


def start() -> None:
    order = json.loads(os.environ[_launch.VARIABLE])
    path = Path(order["output"])
    if not _is_first(order["folder"]):
        rank = os.environ.get("RANK", "")
        label = f"rank{rank}" if rank.isdecimal() else f"process{os.getpid()}"
        path = _files.claim(path.with_name(f"{path.stem}.{label}{path.suffix}"))
    with open(Path(order["folder"], _launch.LIST), "a", encoding="utf-8") as traces:
        traces.write(json.dumps(str(path)) + "\n")
    session = Session(path, order["capacity"], from_the_start=True)
    # After the script's last line and its own exit handlers, and before modules are torn down.
    atexit.register(lambda: session.stop(session.fatal_error()))


def _is_first(folder: str) -> bool:
    """Whether this is the process that `whyoom run` started, and not one of its ranks."""
    if os.getppid() != json.loads(os.environ[_launch.VARIABLE])["launcher"] and os.name != "nt":
        return False
    try:
        Path(folder, "first").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
