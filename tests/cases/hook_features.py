"""A forward hook collects features for ever."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
captured = []


def capture(module, inputs, output):
    if FIXED:
        captured.clear()
    captured.append(output.detach())  # cause


model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 2, 3))
model[1].register_forward_hook(capture)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(25):
    optimizer.zero_grad()
    model(torch.randn(4, 3, 32, 32)).mean().backward()
    optimizer.step()
