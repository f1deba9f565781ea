"""A checkpoint stays in a global after it has been loaded."""

import io
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
model = nn.Sequential(nn.Linear(700, 700), nn.ReLU(), nn.Linear(700, 700))
saved = io.BytesIO()
torch.save(model.state_dict(), saved)
saved.seek(0)
weights = torch.load(saved, weights_only=True)  # cause
model.load_state_dict(weights)
if FIXED:
    del weights
optimizer = torch.optim.Adam(model.parameters())
for _ in range(10):
    optimizer.zero_grad()
    model(torch.randn(8, 700)).sum().backward()
    optimizer.step()
