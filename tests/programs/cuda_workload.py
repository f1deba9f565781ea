"""Trains a little on CUDA, does what its argument says, and prints the allocator's own counters."""

import json
import sys

import torch
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(8), nn.Flatten())
model = model.append(nn.Linear(2048, 700)).cuda()
optimizer = torch.optim.Adam(model.parameters())
for side in (64, 150, 97, 200, 33):
    optimizer.zero_grad()
    model(torch.randn(16, 3, side, side, device="cuda")).sum().backward()
    optimizer.step()
with torch.cuda.stream(torch.cuda.Stream()):
    on_another_stream = torch.empty(1001, device="cuda")

if "oom" in sys.argv:
    hoard, tenth = [], torch.cuda.mem_get_info()[1] // 10
    try:
        while True:
            hoard.append(torch.empty(tenth, dtype=torch.uint8, device="cuda"))
    except torch.cuda.OutOfMemoryError:
        del hoard[1:]
if "empty_cache" in sys.argv:
    torch.cuda.empty_cache()

stats = torch.cuda.memory_stats()
names = {
    "peak_allocated": "allocated_bytes.all.peak",
    "peak_requested": "requested_bytes.all.peak",
    "peak_reserved": "reserved_bytes.all.peak",
    "allocated_at_end": "allocated_bytes.all.current",
    "reserved_at_end": "reserved_bytes.all.current",
}
print(json.dumps({ours: stats[theirs] for ours, theirs in names.items()}))
