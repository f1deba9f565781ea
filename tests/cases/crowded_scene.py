"""Inputs always have one shape, but one has far more detections."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
detector = nn.Linear(32, 32)
optimizer = torch.optim.SGD(detector.parameters(), lr=0.01)
for step in range(40):
    candidates = torch.randn(1000, 32)
    found = 900 if step == 29 and not FIXED else 100
    boxes = detector(candidates)[:found]
    overlaps = (boxes @ boxes.T).sigmoid()  # cause
    overlaps.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
