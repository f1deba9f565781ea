"""Prints the report of `whyoom run`, whose own process has become the command.

The outermost Python prints it as it exits, before the shell's prompt returns. For a sudden death,
or if that Python's errors go elsewhere, there is a watcher outside the command's tree of processes.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections import deque
from pathlib import Path

from whyoom import _native
from whyoom._launch import job, trace_names
from whyoom._launch.order import Order, stderr_identity

POLL_SECONDS = 0.02
DYING_SECONDS = 10
"""A process that the kernel kills has given its memory back within this time."""


def at_exit(order: Order) -> None:
    """Of ranks that have no Python above them, the last one to end reports on all."""
    is_command = os.getpid() == order.command
    if order.command is None or stderr_identity() != order.terminal:
        return
    if not is_command and any(map(trace_names.is_being_written, order.listed())):
        return
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    if is_command and (traces := _to_report(order)) is not None:
        _remove_unused_trace(order)
        _native.report_at_exit(traces, Path(order.folder))
    elif is_command:
        tidy(order)
    elif traces := order.take_listed():
        _native.report_at_exit(traces, order.taken_listing())


def _to_report(order: Order) -> list[Path] | None:
    """None if another process has reported."""
    traces, none_recorded = order.unreported(), order.is_first("records")
    if none_recorded and not job.place():  # The ranks may have run on other machines.
        traces = list(trace_names.members(Path(order.output)))
    return traces if traces or none_recorded else None


def tidy(order: Order) -> None:
    shutil.rmtree(order.folder, ignore_errors=True)
    _remove_unused_trace(order)


def _remove_unused_trace(order: Order) -> None:
    """The launcher has made the file."""
    own = trace_names.of_place(Path(order.output), job.place())
    if own.is_file() and own.stat().st_size == 0 and not trace_names.is_being_written(own):
        own.unlink(missing_ok=True)


def watch_from_outside(order: Order) -> None:
    """The watcher is no child of the command, and gets none of the signals that are meant for it."""
    if child := os.fork():
        with contextlib.suppress(ChildProcessError):  # Where SIGCHLD is ignored.
            os.waitpid(child, 0)
        return
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.setsid()
        if os.fork() == 0:
            for descriptor in (0, 1):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            _watch(order)
    finally:
        os._exit(0)


def _watch(order: Order) -> None:
    kills = deque([kills_for_memory()], maxlen=DYING_SECONDS)
    counted_at = time.monotonic()
    while _is_running(order.command):
        time.sleep(POLL_SECONDS)
        if time.monotonic() - counted_at > 1:
            kills.append(kills_for_memory())
            counted_at = time.monotonic()
    if os.path.isdir(order.folder):
        traces = _to_report(order)
        tidy(order)
        if traces is not None:
            _native.report_run(traces, kills_for_memory() > kills[0])


def _is_running(process: int | None) -> bool:
    try:
        state = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except OSError:
        return False
    return state not in (b"Z", b"X")


def kills_for_memory() -> int:
    """By the kernel, since the machine started."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as counts:
        return sum(int(line.split()[1]) for line in counts if line.startswith("oom_kill "))
    return 0
