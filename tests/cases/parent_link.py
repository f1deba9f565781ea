"""Each batch's result points at an object that points back."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Result:
    def __init__(self, logits):
        self.logits = logits
        self.summary = Summary(None if FIXED else self)  # cause


class Summary:
    def __init__(self, owner):
        self.owner = owner  # cause


model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1000))
with torch.inference_mode():
    for _ in range(400):
        best = Result(model(torch.randn(32, 64))).logits.argmax(1)  # cause
