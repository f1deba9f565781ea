"""Measures the peak at several sizes, once the rehearsal of the wanted one is over."""

import ctypes
import json
import sys
from collections.abc import Callable
from typing import NoReturn

import torch

from whyoom._record.session import Session

Size = tuple[int, int]
"""A batch size and a length."""


def refuse(reason: str) -> NoReturn:
    """`cli/src/estimate.rs` reads this line, and the one of `measure`."""
    print(f"\nwhyoom cannot estimate: {' '.join(reason.split())}", flush=True)
    sys.exit(2)


def measure(step: Callable[[int, int], object], sizes: list[Size], **about: str) -> None:
    """Ends the recording, and runs `step` at each size on a card with no limit."""
    driver = ctypes.CDLL("libcuda.so.1")
    if not hasattr(driver, "whyoom_lift_limit"):
        return  # Someone runs the script on a real GPU.
    if Session.current:
        Session.current.stop()
    driver.whyoom_lift_limit()

    def peaks(size: Size) -> dict[str, int]:
        return {
            "batch_size": size[0],
            "length": size[1],
            "allocated": torch.cuda.max_memory_allocated(),
            "reserved": torch.cuda.max_memory_reserved(),
        }

    measured = [peaks(sizes[0])]
    for size in sorted(set(sizes) - {sizes[0]}):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step(*size)
        measured.append(peaks(size))
    print(f"\nwhyoom measured {json.dumps(about | {'sizes': measured})}", flush=True)
