"""Runs a script under torch.profiler, and prints the peak and final bytes of its memory events."""

import gc
import itertools
import json
import runpy
import sys

import torch
from torch.profiler import ProfilerActivity, profile

sys.argv = sys.argv[1:]
with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
    variables = runpy.run_path(sys.argv[0], run_name="__main__")
    gc.collect()
    ballast = torch.empty(12345, dtype=torch.uint8)
events = [
    event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"
]
totals = list(
    itertools.accumulate(
        event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())
    )
)
print(
    json.dumps(
        {"peak_allocated": max(totals), "allocated_at_end": totals[-1], "events": len(events)}
    )
)
