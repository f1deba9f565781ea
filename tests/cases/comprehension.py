"""Predictions are gathered by a list comprehension, whose list has no name until it ends."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
model = nn.Sequential(nn.Linear(200, 2000), nn.ReLU(), nn.Linear(2000, 5))


def predict(batches):
    scores = [model(batch) for batch in batches]  # cause
    return torch.cat(scores).argmax(1)


with torch.set_grad_enabled(not FIXED):
    predict(torch.randn(60, 64, 200))
