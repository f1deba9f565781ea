"""Small training programs whose dataflow is unusual, with flags that `whyoom whatif` also has."""

import argparse
import json

import torch
import torch.nn.functional as F
from torch import nn


class Spectrogram(nn.Module):
    """The length of a sound becomes a number of frames."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(201, 96, 3), nn.GELU(), nn.Conv1d(96, 96, 3))

    def forward(self, sound):
        window = torch.hann_window(400, device="cuda")
        frames = torch.stft(sound, 400, 160, window=window, return_complex=True).abs()
        return self.layers(frames).mean()


class CellLoop(nn.Module):
    """A longer sequence makes more tensors, and not larger ones."""

    def __init__(self):
        super().__init__()
        self.first, self.cell = nn.Linear(32, 256), nn.GRUCell(256, 256)

    def forward(self, sequence):
        state, embedded = None, self.first(sequence)
        for position in range(sequence.shape[1]):
            state = self.cell(embedded[:, position], state)
        return state.mean()


class Triplets(nn.Module):
    """Its loss grows as the cube of the batch size."""

    def __init__(self):
        super().__init__()
        self.tower = nn.Linear(100, 60)

    def forward(self, samples):
        features = self.tower(samples)
        alike = features @ features.T
        return F.relu(alike[:, :, None] - alike[:, None, :] + 1).mean()


class Penalty(nn.Module):
    """Its loss holds a gradient."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(100, 512), nn.Tanh(), nn.Linear(512, 1))

    def forward(self, points):
        field = self.layers(points.requires_grad_()).sum()
        return torch.autograd.grad(field, points, create_graph=True)[0].pow(2).mean()


class Logits(nn.Module):
    """Its loss reads a slice of the logits, which is not contiguous."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(32, 128), nn.Linear(128, 9000)

    def forward(self, sequence):
        logits = self.head(self.first(sequence))[:, :-1].flatten(0, 1)
        return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long, device="cuda"))


class Resizing(nn.Module):
    """It brings every sequence to one length."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(24, 384)

    def forward(self, sequence):
        return F.interpolate(self.first(sequence).transpose(1, 2), size=500).tanh().mean()


class Gram(nn.Module):
    """It sums the length away, into a result that is larger than its input."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(24, 384)

    def forward(self, sequence):
        features = self.first(sequence)
        return torch.einsum("btd,bte->bde", features, features).tanh().mean()


class Regression(nn.Module):
    """Autocast widens the prediction, while the caller still holds it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(24, 384), nn.Linear(384, 384))

    def forward(self, sequence):
        target = torch.zeros(*sequence.shape[:2], 384, device="cuda")
        return F.mse_loss(self.layers(sequence), target)


# A model, its batch size, and a sample's length and other dimensions.
MODELS = {
    "spectrogram": (Spectrogram, 10, 80_000, []),
    "cell-loop": (CellLoop, 10, 50, [32]),
    "triplets": (Triplets, 150, 100, []),
    "penalty": (Penalty, 9000, 100, []),
    "resizing": (Resizing, 10, 200, [24]),
    "gram": (Gram, 100, 200, [24]),
    "regression": (Regression, 100, 500, [24]),
    "logits": (Logits, 10, 300, [32]),
}
parser = argparse.ArgumentParser()
parser.add_argument("model", choices=MODELS)
parser.add_argument("--batch-size", type=int)
parser.add_argument("--input-scale", type=float, default=1)
parser.add_argument("--mixed-precision", action="store_true")
parser.add_argument("--evaluate", type=int, default=0, help="this many, much longer samples")
parser.add_argument("--evaluation-batch", type=int, help="by default, the training's")
options = parser.parse_args()

build, batch, length, widths = MODELS[options.model]
model = build().cuda()
optimizer = torch.optim.SGD(model.parameters())
shape = options.batch_size or batch, int(length * options.input_scale), *widths
for _ in range(5):
    with torch.autocast("cuda", torch.bfloat16, enabled=options.mixed_precision):
        loss = model(torch.randn(shape, device="cuda"))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
held_out = torch.empty(options.evaluate, 20 * length, *widths)
with torch.no_grad():
    for samples in held_out.split(options.evaluation_batch or shape[0]) if options.evaluate else ():
        model.eval()(samples.cuda())
print(json.dumps({"max_memory_allocated": torch.cuda.max_memory_allocated()}))
