"""What `whyoom run` tells each Python under it, and the traces that those list in return."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from whyoom._launch import trace_names

VARIABLE = "WHYOOM_RUN"
OUTERMOST = "WHYOOM_PYTHON"
"""The id of the first Python process on the way here from the command. See sitecustomize."""


@dataclass(frozen=True)
class Order:
    output: str
    capacity: int | None
    steps: int | None
    folder: str
    """A temporary one. Processes on another machine each make it anew."""
    command: int | None = None
    """The id of the command's process, if no launcher waits for it to print the report."""
    terminal: str = ""
    """Where the report belongs. See `stderr_identity`."""
    rehearses: bool = False
    settles: bool = False
    """The program is ended once its steps repeat."""
    observes: bool = False
    """`whyoom fix --verify` wants its losses and weights."""

    @staticmethod
    def parse(text: str) -> "Order":
        return Order(**json.loads(text))

    def is_first(self, deed: str) -> bool:
        """True for only one of the launch's processes."""
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        return trace_names.create(Path(self.folder, deed))

    def list_trace(self, trace: Path) -> None:
        self.is_first("records")
        with open(Path(self.folder, "traces"), "a", encoding="utf-8") as listing:
            listing.write(json.dumps(str(trace)) + "\n")

    def listed(self) -> list[Path]:
        return _read(Path(self.folder, "traces"))

    def taken_listing(self) -> Path:
        """The file into which this process has taken the list."""
        return Path(self.folder, f"traces-{os.getpid()}")

    def unreported(self) -> list[Path]:
        """Once the launch's processes are gone: those listed, or taken by one that then died."""
        return [trace for listing in Path(self.folder).glob("traces*") for trace in _read(listing)]

    def take_listed(self) -> list[Path]:
        """Each trace is handed to one process only."""
        taken = self.taken_listing()
        try:
            Path(self.folder, "traces").replace(taken)
        except FileNotFoundError:
            return []
        return _read(taken)


def stderr_identity() -> str:
    try:
        status = os.fstat(2)
    except OSError:
        return ""
    return f"{status.st_dev}:{status.st_ino}"


def _read(listing: Path) -> list[Path]:
    try:
        lines = listing.read_text(encoding="utf-8").splitlines()
    except FileNotFoundError:
        return []
    return [path for path in dict.fromkeys(map(Path, map(json.loads, lines))) if path.is_file()]
