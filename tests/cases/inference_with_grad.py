"""Predictions are made with gradients on, and nothing ever trains."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
layers = [layer for _ in range(10) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.Tanh())]
network = nn.Sequential(*layers).eval()
torch.set_grad_enabled(not FIXED)
for _ in range(8):
    frame = torch.randn(4, 8, 64, 64)
    prediction = network(frame)  # cause
    print(prediction.mean().item())
