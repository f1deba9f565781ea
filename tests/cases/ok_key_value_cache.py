"""Generation keeps a cache that grows with each token, and reads it."""

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(256, 256)
        self.cache = torch.zeros(16, 0, 256)

    def forward(self, token):
        self.cache = torch.cat([self.cache, self.project(token)], 1)
        return (token @ self.cache.transpose(1, 2)).softmax(-1) @ self.cache


attention, token = Attention(), torch.randn(16, 1, 256)
with torch.no_grad():
    for _ in range(80):
        token = attention(token).tanh()
