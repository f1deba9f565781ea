"""The previous step's large output is alive during the next forward pass."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4096)).requires_grad_(False)
for _ in range(12):
    tokens = torch.randn(512, 16)
    logits = model(tokens)  # cause
    print(logits.max().item())
    if FIXED:
        del logits
