"""Ten steps of 10,000 allocations each."""

import torch
from torch import nn

model = nn.Sequential(
    *(layer for _ in range(935) for layer in (nn.Linear(100, 100), nn.Tanh()))
).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(10):
    optimizer.zero_grad()
    model(torch.randn(32, 50, 100, device="cuda")).sum().backward()
    optimizer.step()
