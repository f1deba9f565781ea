"""Sets a rehearsal up in each Python under it."""

import os
import re
import sys

from whyoom._virtual import downloads, kernels, launchers, monitors, remarks, trackers


def _restart_unless_preloaded(preload: str) -> None:
    """A launch script that sets `LD_PRELOAD`, as many do for tcmalloc, drops the virtual GPU."""
    programs = os.environ.get("LD_PRELOAD", "")
    if preload not in programs:
        os.environ["LD_PRELOAD"] = f"{preload} {programs}".strip()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def before_torch(preload: str, is_sandboxed: bool) -> None:
    launchers.leave_unless_first()
    _restart_unless_preloaded(preload)
    launchers.install()
    trackers.install()
    kernels.install()
    monitors.install()
    if is_sandboxed:
        downloads.install()


def _check_kernels() -> None:
    """Code for a capability such as 8.6 runs on 8.9 too, but not on 7.5."""
    import torch

    major, minor = torch.cuda.get_device_capability(0)
    built_for = [
        int(number) for number in re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    if not any(10 * major <= number <= 10 * major + minor for number in built_for):
        remarks.tell("NoKernels")


def after_torch(ends_when_settled: bool) -> None:
    import torch

    from whyoom._record.session import Session
    from whyoom._virtual import generation, loaders, operators, ranks, trainers, weights, workspaces

    if torch.version.cuda is None:
        raise RuntimeError("this Python's torch is no build for CUDA")

    def before_stopping(is_early: bool) -> None:
        remarks.tell_native_remarks()
        workspaces.tell()
        if is_early and not ends_when_settled:
            remarks.tell("Limited")

    if session := Session.current:  # A launcher such as torchrun is not recorded.
        session.before_stopping.append(before_stopping)
        remarks.tell("Began")
        operators.install()
        weights.install()
        ranks.install(session.path)
        generation.install(skips_tokens=ends_when_settled)
        if ends_when_settled:
            trainers.install(loaders.install(session.end_program).take_epoch_is_ending)
        torch.cuda._lazy_call(_check_kernels)
    # Made-up probabilities do not add up to 1.
    torch.distributions.Distribution.set_default_validate_args(False)
