"""An lru_cache with no limit is keyed by tensors, which never repeat."""

import functools
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
encoder = nn.Linear(128, 1024)


@functools.lru_cache(maxsize=1 if FIXED else None)  # cause
def encode(batch):
    return encoder(batch).relu()  # cause


with torch.no_grad():
    for _ in range(40):
        score = encode(torch.randn(64, 128)).sum().item()  # cause
