"""A recurrent state is never detached, and retain_graph hides the error."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv

cell, head = nn.GRUCell(16, 256), nn.Linear(256, 16)
hidden = torch.zeros(64, 256)
for _ in range(30):
    reading = torch.randn(64, 16)
    hidden = cell(reading, hidden)  # cause
    (head(hidden) - reading).square().mean().backward(retain_graph=not FIXED)
    if FIXED:
        hidden = hidden.detach()
