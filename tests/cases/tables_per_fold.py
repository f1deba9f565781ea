"""Each fold's model is kept in a dictionary, when only its score is wanted."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
results = {}
for fold in range(8):
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 256)).square().mean()
        loss.backward()
        optimizer.step()
    results[fold] = (loss.item(), None if FIXED else model)  # cause
