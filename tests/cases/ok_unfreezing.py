"""Layers are unfrozen one by one, so gradients and Adam's state grow for a while."""

import torch
from torch import nn

model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(4))).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters())
for layer in reversed(model):
    layer.requires_grad_(True)
    for _ in range(8):
        optimizer.zero_grad()
        model(torch.randn(32, 600)).square().mean().backward()
        optimizer.step()
