"""Trains for about MILLIONS of events, with a slow leak and one late spike: MILLIONS [SNAPSHOT]."""

import sys

import torch
from torch import nn

EVENTS_PER_STEP = 528
steps = int(sys.argv[1]) * 1_000_000 // EVENTS_PER_STEP
if sys.argv[2:]:
    torch.cuda.memory._record_memory_history(stacks="python")

model = nn.Sequential(
    *(layer for _ in range(20) for layer in (nn.Linear(256, 256), nn.Tanh()))
).cuda()
optimizer = torch.optim.Adam(model.parameters())
samples = []
for step in range(steps):
    batch = torch.empty(131072 if step == steps * 9 // 10 else 2048, 256, device="cuda")
    output = model(batch)
    optimizer.zero_grad()
    output.sum().backward()
    optimizer.step()
    if step % 100 == 0:
        samples.append(output[:128].detach().clone())

if sys.argv[2:]:
    torch.cuda.memory._dump_snapshot(sys.argv[2])
