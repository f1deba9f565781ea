"""Averaged weights are replaced in every step, and detached losses are logged."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(300, 600), nn.GELU(), nn.Linear(600, 300))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
average = {name: weight.detach().clone() for name, weight in model.named_parameters()}
losses = []
for _ in range(50):
    optimizer.zero_grad()
    loss = model(torch.randn(32, 300)).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.detach())
    for name, weight in model.named_parameters():
        average[name] = 0.99 * average[name] + 0.01 * weight.detach()
