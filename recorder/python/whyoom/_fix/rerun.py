"""In a program that `whyoom fix --verify` reruns: seeds it, lists its losses, and diverts its writes."""

import os
import random
from collections.abc import Callable
from typing import Any

from whyoom._order import Order
from whyoom._virtual import imports, overlay, start

_listing = os.open(os.environ["WHYOOM_LOSSES"], os.O_WRONLY | os.O_APPEND)


def before_torch(order: Order) -> None:
    if not order.rehearses:
        start.divert_writes(order)
    overlay.begin()
    random.seed(0)
    imports.when_imported("numpy.random")(lambda module: module.seed(0))


def _list_loss(backward: Callable[..., None], tensors: Any, *rest: Any, **more: Any) -> None:
    for root in tensors if isinstance(tensors, list | tuple) else [tensors]:
        if hasattr(root, "numel") and root.numel() == 1:
            os.write(_listing, f"{root.item()!r}\n".encode())
    backward(tensors, *rest, **more)


def after_torch(order: Order) -> None:
    import torch

    torch.manual_seed(0)
    if not order.rehearses:
        imports.replace(torch.autograd, "backward", _list_loss)
