"""Features are computed in the first epoch, and reused in the others."""

import torch
from torch import nn

backbone, probe = nn.Linear(64, 2048).requires_grad_(False), nn.Linear(2048, 2)
optimizer = torch.optim.SGD(probe.parameters(), lr=0.01)
features = {}
for _ in range(3):
    for index in range(15):
        if index not in features:
            features[index] = backbone(torch.randn(64, 64))
        optimizer.zero_grad()
        probe(features[index]).square().mean().backward()
        optimizer.step()
