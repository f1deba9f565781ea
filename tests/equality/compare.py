"""Runs the cases, and gives each its verdict."""

import importlib
import json
import multiprocessing
import os
import random
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import numpy
import torch
import torch._dynamo  # Each fork's first optimizer would import it.
from torch.utils._pytree import tree_leaves
from whyoom._remedies import notes, start

from equality.cases import ALL

TOLERANCE = 2e-5
"""Of a result's largest value. Under autocast, it is that of bfloat16."""
AUTOCAST_TOLERANCE = 2e-2


def results(function):
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)
    notes.times.clear()
    notes.reasons.clear()
    try:
        found = [one for one in tree_leaves(function()) if one is not None]
        found = [torch.as_tensor(one).detach().cpu().double().numpy() for one in found]
    except Exception:
        found = traceback.format_exc()
    return found, dict(notes.times), list(notes.reasons.values())


def _remedied_results(remedies, functions):
    os.dup2(2, 1)  # The verdicts are all that is printed.
    torch.backends.cudnn.allow_tf32 = False
    start.install(dict(one.partition("=")[::2] for one in remedies), has_values=True)
    return {function: results(function) for function in functions}


def in_new_process(remedies, functions):
    """A remedy cannot be taken out again, so each set of them gets a process. A fork is quicker, but
    cannot use a GPU once a library has looked for one."""
    has_looked = torch.cuda.device_count() > 0 and "equality.libraries" in sys.modules
    context = multiprocessing.get_context("spawn" if has_looked else "fork")
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_remedied_results, remedies, functions).result()


def verdict(case, plain, remedied, times, reasons):
    for found in (plain, remedied):
        if isinstance(found, str):
            return (
                "raises"
                if found is remedied and "Error: whyoom: " in found.replace("Unsupported", "Error")
                else found
            )
    if not plain or [one.shape for one in plain] != [one.shape for one in remedied]:
        return "the results have other shapes"
    tolerance = AUTOCAST_TOLERANCE if "autocast" in case.function.__name__ else TOLERANCE
    for index, (one, other) in enumerate(zip(plain, remedied, strict=True)):
        error = numpy.abs(one - other).max(initial=0)
        if not error <= tolerance * max(numpy.abs(one).max(initial=0), 0.01):
            return f"result {index} differs by {error}"
    has_acted = all(times.get(one.partition("=")[0]) for one in case.remedies)
    if case.expected == "acts" and not has_acted:
        return f"it declines: {reasons}"
    return "acts" if has_acted else "declines"


def main():
    for module in sys.argv[1:]:
        importlib.import_module(f"equality.{module}")
    plain = in_new_process((), {case.function for case in ALL.values()})
    verdicts = {}
    for remedies in {case.remedies for case in ALL.values()}:
        cases = {name: case for name, case in ALL.items() if case.remedies == remedies}
        remedied = in_new_process(remedies, [case.function for case in cases.values()])
        for name, case in cases.items():
            found = verdict(case, plain[case.function][0], *remedied[case.function])
            verdicts[name] = "right" if found == case.expected else found
    print(json.dumps(verdicts))
