"""A trainer object logs each validation loss with its graph."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.history = {"train": [], "val": []}

    def loss(self):
        return self.model(torch.randn(256, 64)).square().mean()

    def train(self):
        for _ in range(30):
            self.optimizer.zero_grad()
            loss = self.loss()
            loss.backward()
            self.optimizer.step()
            self.history["train"].append(loss.item())
            with torch.set_grad_enabled(not FIXED):
                self.history["val"].append(self.loss())  # cause


Trainer().train()
