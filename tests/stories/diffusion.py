"""An image pipeline that denoises without trouble, and runs out while it decodes the result."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
SIDE, WIDTH, DENOISING_STEPS = 1024, 1280, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention, self.to_text = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 8 * WIDTH), nn.GELU(), nn.Linear(8 * WIDTH, WIDTH)
        )

    def forward(self, x, text):
        def attend(*parts):
            heads = (part.unflatten(-1, (20, -1)).transpose(1, 2) for part in parts)
            return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

        x = x + attend(*self.attention(self.norm(x)).chunk(3, -1))
        x = x + attend(x, *self.to_text(text).chunk(2, -1))
        return x + self.mlp(self.norm(x))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.pixels = nn.Conv2d(4, WIDTH, 4, 4), nn.ConvTranspose2d(WIDTH, 4, 4, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(56))

    def forward(self, latents, text):
        grid = self.patches(latents)
        x = grid.flatten(2).transpose(1, 2)
        for block in self.blocks:
            x = block(x, text)
        return self.pixels(x.transpose(1, 2).reshape(grid.shape))


def stage(channels, out):
    upsampling = nn.Upsample(scale_factor=2), nn.Conv2d(channels, out, 3, padding=1)
    return nn.Sequential(*upsampling, nn.GroupNorm(32, out), nn.SiLU())


torch.set_default_dtype(torch.float16)
with torch.device("cuda"):
    layer = nn.TransformerEncoderLayer(WIDTH, 20, 4 * WIDTH, batch_first=True)
    text_encoder = nn.Sequential(nn.Embedding(49_408, WIDTH), nn.TransformerEncoder(layer, 24))
    denoiser = Denoiser()
    stages = stage(512, 512), stage(512, 512), stage(512, 256)
    decoder = nn.Sequential(nn.Conv2d(4, 512, 1), *stages, nn.Conv2d(256, 3, 1))
del layer

with torch.no_grad():
    text = text_encoder(torch.randint(49_408, (2, 77), device="cuda"))
    if FIXED:
        del text_encoder
    latents = torch.randn(2, 4, SIDE // 8, SIDE // 8, device="cuda")
    for _ in range(DENOISING_STEPS):
        latents = latents - 0.1 * denoiser(latents, text)
    if FIXED:
        del denoiser
        decoder.to(memory_format=torch.channels_last)
    images = decoder(latents)
