"""`measure.py CASES ROWS` runs the cases in a JSON file, and appends a line to ROWS for each."""

import gc
import json
import re
import signal
import sys
import time
from pathlib import Path

import torch
from first_calls import first_call
from operations import OPERATIONS, warm_up

LONGEST_CASE = 30
"""Seconds after which a case counts as hung. The alarm then kills this process."""
FULL_GPU_ERRORS = "out of memory|ALLOC_FAILED"
"""What CUDA and its libraries say when their own requests, and not PyTorch's, do not fit."""


def requested(which):
    """Requested bytes, unlike allocated ones, do not depend on which blocks were in the cache."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]


def refusals():
    return torch.cuda.memory_stats().get("num_ooms", 0)


def storages(result):
    """The address and size of each tensor's storage, in nested tuples of tensors."""
    if isinstance(result, torch.Tensor):
        yield result.untyped_storage().data_ptr(), result.untyped_storage().nbytes()
    elif result is not None:
        for part in result:
            yield from storages(part)


class Meter:
    """Measures what calls need beyond their inputs and their results."""

    def __init__(self):
        self.calls = {}

    def __call__(self, name, function, *arguments):
        """Returns `function(*arguments)`, and files these figures under `name`:

        kept: still allocated afterwards, such as what an RNN reserves for its backward pass.
        workspace: the rest of the peak. A call that peaks at 10 MiB more than it began with, returns
            3 MiB and keeps 2 MiB, has a workspace of 5 MiB.
        allocations: the size of each request, in order.
        refused: how many requests did not fit. cuDNN then takes an algorithm that needs less.
        """
        before, refused_before = requested("current"), refusals()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.memory._record_memory_history("all", context=None)
        try:
            result = function(*arguments)
            torch.cuda.synchronize()
            events = torch.cuda.memory._snapshot()["device_traces"][0]
        finally:
            torch.cuda.memory._record_memory_history(None)
        accounted_for = before + sum(dict(storages(result)).values())
        kept = max(requested("current") - accounted_for, 0)
        self.calls[name] = {
            "workspace": max(requested("peak") - accounted_for - kept, 0),
            "kept": kept,
            "allocations": [event["size"] for event in events if event["action"] == "alloc"],
            "refused": refusals() - refused_before,
        }
        return result


def run(case):
    """The case's row: how it ended, its calls' figures, and the memory outside PyTorch after it."""
    meter, began, refused_before = Meter(), time.monotonic(), refusals()
    row = {"outcome": "measured", "detail": ""}
    try:
        if case["family"] == "context":
            first_call(**case["arguments"])
        else:
            OPERATIONS[case["family"]](meter, **case["arguments"])
    except Exception as error:
        is_full = refusals() > refused_before or re.search(FULL_GPU_ERRORS, str(error))
        outcome = "out of memory" if is_full else "failed"
        row = {"outcome": outcome, "detail": f"{type(error).__name__}: {error}".splitlines()[0]}
    # If the case has broken the context, this raises, and a new process takes the other cases.
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    outside = total - free - torch.cuda.memory_reserved()
    seconds = round(time.monotonic() - began, 3)
    return case | row | {"calls": meter.calls, "outside": outside, "seconds": seconds}


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    input()  # Waits for its turn on the GPU; see calibration/runner.py.
    if cases[0]["family"] != "context":
        warm_up()
    # A collection during a call would free an earlier case's tensors, and hide as much workspace.
    gc.disable()
    gc.freeze()  # So that collecting after each case is quick.
    with open(sys.argv[2], "a") as rows:
        for case in cases:
            signal.alarm(LONGEST_CASE)
            print(json.dumps(run(case)), file=rows, flush=True)
