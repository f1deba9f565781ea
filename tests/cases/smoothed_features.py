"""The last step's `loss` shares the whole chain of graphs, and is only a bystander."""

import sys

import torch

model, smooth = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()), torch.zeros(256)
for _ in range(30):
    features = model(torch.randn(512, 256)).mean(0)
    loss = (features - smooth).square().mean()
    features = features.detach() if "--fixed" in sys.argv else features
    smooth = 0.9 * smooth + 0.1 * features  # cause
    loss.backward(retain_graph="--fixed" not in sys.argv)
