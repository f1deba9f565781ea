"""One graph is built over ten steps, used, and then dropped."""

import torch
from torch import nn

cell, head = nn.RNNCell(8, 256), nn.Linear(256, 8)
optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], lr=0.01)
hidden, loss = None, 0
for time in range(1, 76):
    reading = torch.randn(128, 8)
    hidden = cell(reading, hidden)
    loss = loss + (head(hidden) - reading).square().mean()
    if time % 10 == 0:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        hidden, loss = hidden.detach(), 0
