"""An average meter is given the loss tensor, and not its value."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class AverageMeter:
    def __init__(self):
        self.sum, self.count = 0, 0

    def update(self, value, count):
        self.sum += value * count  # cause
        self.count += count


def epoch(model, optimizer):
    losses = AverageMeter()
    for x in torch.randn(30, 16, 20):
        loss = model(x).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.update(loss.item() if FIXED else loss, len(x))
    return float(losses.sum / losses.count)


model = nn.Sequential(nn.Linear(20, 50), nn.ReLU(), nn.Linear(50, 1))
optimizer = torch.optim.Adam(model.parameters())
print([epoch(model, optimizer) for _ in range(3)])
