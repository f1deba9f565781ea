"""A VAE that lasts 5, 10 or about 20 epochs with 80, 40 or 20 images. It never steps."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--images", type=int, default=80)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--fixed", action="store_true")
options = parser.parse_args()


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 4, 2, 1), nn.ReLU()
        )
        self.to_latent = nn.Conv2d(64, 16, 1)
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(8, 64, 4, 2, 1), nn.ReLU(), nn.Conv2d(64, 3, 3, padding=1)
        )

    def forward(self, images):
        mean, log_variance = self.to_latent(self.encoder(images)).chunk(2, 1)
        rebuilt = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return (rebuilt.sigmoid() - images).square().sum() + divergence


def batches(images):
    for _ in range(images // 2):
        yield torch.rand(2, 3, 256, 256, device="cuda")


model = VAE().cuda()
optimizer = torch.optim.Adam(model.parameters())
train_losses, val_losses = [], []
for _ in range(options.epochs):
    model.train()
    train_loss = val_loss = 0
    for images in batches(options.images):
        optimizer.zero_grad()
        loss = model(images)
        loss.backward()
        train_loss += loss.item() if options.fixed else loss
    train_losses.append(train_loss)
    model.eval()
    with torch.set_grad_enabled(not options.fixed):
        for images in batches(options.images // 2):
            val_loss += model(images)
    val_losses.append(val_loss)
