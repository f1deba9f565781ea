"""A 3D U-Net at batch size 1. It dies in its first forward pass on 12 GB, in step two on 16."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
VOLUME = (128, 128, 128) if FIXED else (160, 192, 192)
CLASSES = 12


def block(before, after):
    return nn.Sequential(
        nn.Conv3d(before, after, 3, padding=1),
        nn.GroupNorm(8, after),
        nn.ReLU(),
        nn.Conv3d(after, after, 3, padding=1),
        nn.GroupNorm(8, after),
        nn.ReLU(),
    )


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256, 512, 1024)):
        super().__init__()
        self.down = nn.ModuleList(map(block, (1, *widths), widths))
        self.bottom = nn.Sequential(*(block(widths[-1], widths[-1]) for _ in range(5)))
        narrower = widths[-2::-1]
        self.grow = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in narrower)
        self.up = nn.ModuleList(block(2 * width, width) for width in narrower)
        self.head = nn.Conv3d(widths[0], CLASSES, 1)

    def forward(self, x):
        skips = []
        for down in self.down[:-1]:
            skips.append(down(x))
            x = nn.functional.max_pool3d(skips[-1], 2)
        x = self.bottom(self.down[-1](x))
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def dice_loss(output, target):
    probabilities = output.softmax(1) if FIXED else output.double().softmax(1)
    return 1 - 2 * (probabilities * target).sum() / (probabilities.sum() + target.sum())


net = UNet().cuda()
optimizer = torch.optim.Adam(net.parameters())
for step in range(6):
    scan = torch.randn(1, 1, *VOLUME, device="cuda", requires_grad=not FIXED)
    target = torch.ones(1, CLASSES, *VOLUME, device="cuda", dtype=torch.bool)
    output = net(scan)
    loss = dice_loss(output, target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if FIXED:
        optimizer.zero_grad()
    else:
        torch.cuda.empty_cache()
    print(step, loss.item())
