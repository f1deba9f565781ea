"""Times one workload under one observer: WORKLOAD STEPS OBSERVER FOLDER."""

import contextlib
import json
import random
import sys
import time

import torch
import whyoom
from torch import nn

name, steps, observer, folder = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
random.seed(0)

if name == "tiny":
    model = nn.Sequential(
        nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1)
    )
    shapes = [(8, 16)]
elif name == "resnet18":
    import torchvision

    model, shapes = torchvision.models.resnet18(), [(8, 3, 112, 112)]
else:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.TransformerEncoder(layer, 4)
    shapes = [(16, length, 128) for length in range(20, 200)]
optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.001, momentum=0.9)


def train(steps):
    for _ in range(steps):
        loss = model(torch.randn(random.choice(shapes), device=device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


train(2)
wall, cpu = time.perf_counter(), time.process_time()
with contextlib.ExitStack() as observers:
    if observer in ("history", "both"):
        torch.cuda.memory._record_memory_history(stacks="python")
    if observer in ("whyoom", "both"):
        observers.enter_context(whyoom.record(f"{folder}/{name}.whyoom"))
    if observer == "profiler":
        observers.enter_context(
            torch.profiler.profile(
                profile_memory=True,
                with_stack=True,
                record_shapes=True,
                activities=[torch.profiler.ProfilerActivity.CPU],
            )
        )
    train(int(steps))
print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))
if observer == "both":
    torch.cuda.memory._dump_snapshot(f"{folder}/{name}.pickle")
