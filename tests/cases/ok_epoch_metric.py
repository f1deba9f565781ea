"""Each epoch collects its predictions, joins them for a metric and drops them."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 200))
optimizer = torch.optim.Adam(model.parameters())


@torch.no_grad()
def evaluate():
    predictions = []
    for _ in range(10):
        predictions.append(model(torch.randn(64, 32)))
    return torch.cat(predictions).std().item()


for _ in range(4):
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randn(64, 32)).mean().backward()
        optimizer.step()
    print(evaluate())
