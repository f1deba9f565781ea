"""Sets a rehearsal up in each Python under it. The start-up hook calls these."""

from pathlib import Path

from whyoom._launch.order import Order
from whyoom._virtual import kernels, launch, launchers, remarks, trackers


def before_torch(order: Order) -> None:
    launchers.leave_unless_first()
    launch.restart_if_not_preloaded(Path(order.folder))
    launchers.install()
    trackers.install()
    kernels.install()


def after_torch(order: Order) -> None:
    import torch

    from whyoom._record.session import Session
    from whyoom._virtual import operators, ranks, weights

    if torch.version.cuda is None:
        raise RuntimeError("this Python's torch is no build for CUDA")

    def before_stopping(is_early: bool) -> None:
        remarks.tell_librarys()
        if is_early and not order.settles:
            remarks.tell("Limited")

    if session := Session.current:  # A launcher has none.
        session.before_stopping = before_stopping
        remarks.tell("Began")
        operators.install()
        weights.install()
        ranks.install(session.path)
    # Made-up probabilities do not add up to 1.
    torch.distributions.Distribution.set_default_validate_args(False)
