"""A GAN with autocast, a gradient penalty and a needless retain_graph. The card looks full."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BATCH, WIDTHS = 192, (1024, 512, 256, 128, 64)

up, down = [nn.ConvTranspose2d(128, WIDTHS[0], 4)], [nn.Conv2d(WIDTHS[0], 1, 4)]
for wide, narrow in zip(WIDTHS, (*WIDTHS[1:], 3), strict=True):
    up += [nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1)]
    down = [nn.Conv2d(narrow, wide, 4, 2, 1), nn.LeakyReLU(0.2), *down]
generator, critic = nn.Sequential(*up, nn.Tanh()).cuda(), nn.Sequential(*down).cuda()
generator_optimizer = torch.optim.Adam(generator.parameters())
critic_optimizer = torch.optim.Adam(critic.parameters())


def gradient_penalty(real, fake):
    share = torch.rand(BATCH, 1, 1, 1, device="cuda")
    mixed = (share * real + (1 - share) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


for _ in range(12):
    real = torch.rand(BATCH, 3, 128, 128, device="cuda")
    with torch.autocast("cuda"):
        fake = generator(torch.randn(BATCH, 128, 1, 1, device="cuda"))
        critic_loss = critic(fake.detach()).mean() - critic(real).mean()
        critic_loss = critic_loss + 10 * gradient_penalty(real, fake.detach())
    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()

    with torch.autocast("cuda"):
        generator_loss = -critic(fake).mean()
    generator_optimizer.zero_grad()
    if FIXED:
        generator_loss.backward()
    else:
        generator_loss.backward(retain_graph=True)
    generator_optimizer.step()
