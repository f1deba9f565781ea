"""Starts and ends the recording in a process under `whyoom run`."""

import atexit
import sys
from pathlib import Path

from whyoom import _native
from whyoom._launch import job, trace_names
from whyoom._launch.order import Order
from whyoom._record.session import Session

_LAUNCHERS = {
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate.commands.launch",
    "deepspeed",
    "deepspeed.launcher.launch",
}
"""They import torch only to start the ranks. Under SLURM they seem to have ranks themselves."""


def start(order: Order) -> None:
    program = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
    if Path(program).name.removesuffix(".exe") in _LAUNCHERS:
        return
    session = Session(_path(order), order.capacity, True, order.steps, order.settles)
    order.list_trace(session.path)
    _native.watch_interrupts()
    # After the script's last line and its own exit handlers, and before modules are torn down.
    atexit.register(_stop, session)


def _stop(session: Session) -> None:
    error = session.fatal_error()
    if error is None and Session.current is session:
        _native.await_exit_status(session.path)
    session.stop(error)


def _path(order: Order) -> Path:
    """A rank's children inherit its variables, so its name goes to the first that asks for it."""
    output = Path(order.output)
    wanted = trace_names.of_place(output, job.place())
    is_spawned = "--multiprocessing-fork" in sys.orig_argv
    return (
        wanted if not is_spawned and order.is_first(wanted.name) else trace_names.of_process(output)
    )
