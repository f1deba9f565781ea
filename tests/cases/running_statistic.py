"""A module updates a running mean from a tensor that has a graph."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Centre(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("average", torch.zeros(width))

    def forward(self, x):
        batch = x.detach() if FIXED else x
        self.average = 0.9 * self.average + 0.1 * batch.square().mean(0)  # cause
        return x - self.average.detach()


net = nn.Sequential(nn.Linear(32, 256), Centre(256), nn.Linear(256, 4))
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
step = 0
while step < 40:
    net(torch.randn(200, 32)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
