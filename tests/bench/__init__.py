"""What the benchmarks share."""

import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from harness import TESTS, run

HERE = Path(__file__).parent
FOLDER = TESTS.parent / "target/bench"
FOLDER.mkdir(parents=True, exist_ok=True)


def row(*cells):
    print(
        "|",
        " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


@dataclass(order=True)
class Cost:
    seconds: float
    megabytes: int


def cost(*command, rounds=3, statuses=(0,)):
    """The median round of a whole process."""

    def once():
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        assert os.waitstatus_to_exitcode(status) in statuses, command
        return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 // 10**6)

    return sorted(once() for _ in range(rounds))[rounds // 2]


def long_run(millions):
    """A trace with a slow leak and one late spike. It is kept, since the longest takes minutes."""
    trace = FOLDER / f"long-{millions}.whyoom"
    if not trace.exists():
        draft = trace.with_suffix(".draft")
        run(HERE / "long_run.py", millions, trace=draft, cuda={})
        draft.rename(trace)
    return trace


def long_snapshot():
    """PyTorch's own record of `long_run(1)`."""
    snapshot = FOLDER / "long-1.pickle"
    if not snapshot.exists():
        run(HERE / "long_run.py", 1, snapshot, cuda={})
    return snapshot
