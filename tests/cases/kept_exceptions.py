"""Skipped batches keep their exceptions, whose tracebacks keep the tensors."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
model = nn.Linear(100, 2000)


def check(index):
    scores = model(torch.randn(100, 100))
    if index % 2:
        raise ValueError("a bad batch")
    return scores.max().item()


failures = []
with torch.no_grad():
    for index in range(40):
        try:
            check(index)
        except ValueError as error:
            failures.append(str(error) if FIXED else error)  # cause
