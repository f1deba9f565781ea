"""One training script with a flag for each change that `whyoom whatif` can project."""

import argparse
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("model", choices=["cnn", "transformer"])
for flag in (
    "in-place",
    "scoped",
    "mixed-precision",
    "checkpoint",
    "accumulate",
    "fused-attention",
):
    parser.add_argument(f"--{flag}", action="store_true")
parser.add_argument("--input-scale", type=float, default=1)
parser.add_argument("--batch-size", type=int, default=13)
parser.add_argument("--weights", choices=["bf16"])
parser.add_argument("--optimizer", default="adam")
options = parser.parse_args()


def convolutions(before, after):
    layers = []
    for width in (before, after, after):
        layers += [nn.Conv2d(width, after, 3, padding=1), nn.BatchNorm2d(after)]
        layers += [nn.LeakyReLU(inplace=options.in_place)]
    return nn.Sequential(*layers)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        activation = nn.LeakyReLU(inplace=options.in_place)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 6, -1)).permute(2, 0, 3, 1, 4)
        if options.fused_attention:
            x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        else:
            x = x + ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self, stem, blocks, head):
        super().__init__()
        self.stem, self.blocks, self.head = stem, nn.ModuleList(blocks), head

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if options.checkpoint else block(x)
        return self.head(x)


size = int(200 * options.input_scale)
if options.model == "cnn":
    net = Net(nn.Conv2d(3, 48, 1), [convolutions(48, 48) for _ in range(4)], nn.Conv2d(48, 90, 1))
else:
    net = Net(nn.Embedding(9000, 768), [Block(768) for _ in range(6)], nn.Linear(768, 9000))
dtype = torch.bfloat16 if options.weights else torch.float32
parameters = net.to("cuda", dtype).parameters()
momentum = 0.9 if options.optimizer == "momentum" else 0
optimizer = (
    torch.optim.Adam(parameters)
    if options.optimizer == "adam"
    else torch.optim.SGD(parameters, 0.1, momentum)
)

for step in range(6):
    if options.model == "cnn":
        x = torch.randn(options.batch_size, 3, size, size, device="cuda", dtype=dtype)
    else:
        x = torch.randint(9000, (options.batch_size, size), device="cuda")
    with torch.autocast("cuda", enabled=options.mixed_precision):
        output = net(x)
        loss = F.mse_loss(output, output.new_zeros(()).expand_as(output))
    if step % 2 == 0 or not options.accumulate:
        optimizer.zero_grad()
    loss.backward()
    if step % 2 == 1 or not options.accumulate:
        optimizer.step()
    if options.scoped:
        del x, output, loss
print(json.dumps({"max_memory_allocated": torch.cuda.max_memory_allocated()}))
