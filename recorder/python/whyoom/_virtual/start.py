"""Sets a rehearsal up in each Python under it."""

import os
import sys

from whyoom._virtual import kernels, launchers, remarks, trackers


def _restart_unless_preloaded(preload: str) -> None:
    """A launch script that sets `LD_PRELOAD`, as many do for tcmalloc, drops the virtual GPU."""
    programs = os.environ.get("LD_PRELOAD", "")
    if preload not in programs:
        os.environ["LD_PRELOAD"] = f"{preload} {programs}".strip()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def before_torch(preload: str) -> None:
    launchers.leave_unless_first()
    _restart_unless_preloaded(preload)
    launchers.install()
    trackers.install()
    kernels.install()


def after_torch(ends_when_settled: bool) -> None:
    import torch

    from whyoom._record.session import Session
    from whyoom._virtual import operators, ranks, weights

    if torch.version.cuda is None:
        raise RuntimeError("this Python's torch is no build for CUDA")

    def before_stopping(is_early: bool) -> None:
        remarks.tell_native_remarks()
        if is_early and not ends_when_settled:
            remarks.tell("Limited")

    if session := Session.current:  # A launcher such as torchrun is not recorded.
        session.before_stopping = before_stopping
        remarks.tell("Began")
        operators.install()
        weights.install()
        ranks.install(session.path)
    # Made-up probabilities do not add up to 1.
    torch.distributions.Distribution.set_default_validate_args(False)
