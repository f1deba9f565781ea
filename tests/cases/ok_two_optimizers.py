"""A GAN whose critic steps three times for each step of the generator."""

import torch
from torch import nn

generator = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 128))
critic = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 1))
optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
for _ in range(15):
    for _ in range(3):
        fake = generator(torch.randn(256, 16)).detach()
        optimizers[1].zero_grad()
        (critic(fake).mean() - critic(torch.randn(256, 128)).mean()).backward()
        optimizers[1].step()
    optimizers[0].zero_grad()
    (-critic(generator(torch.randn(256, 16))).mean()).backward()
    optimizers[0].step()
