"""What the start-up hook does at each stage of a Python's life under a whyoom command.

This is imported before torch in a rehearsal, so the modules that need torch are imported late.
"""

import atexit
import contextlib
import sys
from pathlib import Path

from whyoom import _native
from whyoom._native import Request

_LAUNCHERS = {
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate.commands.launch",
    "deepspeed",
    "deepspeed.launcher.launch",
}
"""These import torch only to start the ranks, so they are not recorded. Under SLURM they would
otherwise seem to be ranks themselves."""


def before_torch(request: Request) -> None:
    """The first half of setting up a rehearsal, remedies, or a rerun that is to be compared."""
    if request.preload is not None:
        from whyoom._virtual import start

        start.before_torch(request.preload, request.is_sandboxed)
    if request.lists_results or request.surveys:
        from whyoom._launch import results

        results.seed()
    if request.surveys:
        from whyoom._survey import options

        options.install()


def after_torch(request: Request) -> None:
    """The second half. Recording has started by now."""
    if request.preload is not None:
        from whyoom._virtual import start

        start.after_torch(request.ends_when_settled)
    if request.lists_results or request.surveys:
        sys.modules["torch"].manual_seed(0)
    if request.lists_results:
        from whyoom._launch import results

        results.after_torch(request.folder, is_virtual=request.preload is not None)
    if request.surveys:
        from whyoom._survey import start as survey

        survey.install(request.folder)
    if request.remedies:
        _apply_remedies(dict(request.remedies), is_virtual=request.preload is not None)


def _apply_remedies(remedies: dict[str, str], is_virtual: bool) -> None:
    from whyoom._record.session import Session
    from whyoom._remedies import moving, notes, start

    start.install(remedies, has_values=not is_virtual)
    if is_virtual:
        from whyoom._virtual import weights

        moving.before_download.append(weights.note_on_gpu)
    if session := Session.current:
        session.before_stopping.append(lambda _: notes.tell(remedies))


def start_recording(request: Request) -> None:
    from whyoom._record.session import Session

    program = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
    if Path(program).name.removesuffix(".exe") in _LAUNCHERS:
        return
    session = Session(
        request.choose_trace(is_spawned="--multiprocessing-fork" in sys.orig_argv),
        request.capacity,
        from_the_start=True,
        steps=request.steps,
        ends_when_settled=request.ends_when_settled,
    )
    request.add_trace(session.path)
    _native.watch_interrupts()

    # This runs after the program's own exit handlers, and before its modules are torn down.
    @atexit.register
    def stop() -> None:
        error = session.fatal_error()
        if error is None and Session.current is session:
            _native.await_exit_status(session.path)
        session.stop(error)


def report(request: Request) -> None:
    """In the outermost Python, as it exits. The report goes below all that the program printed."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    request.report_at_exit()
