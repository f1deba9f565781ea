"""Allocates and frees at random from a seed, on two streams, and prints the allocator's peaks."""

import json
import random
import sys

import torch

chance = random.Random(int(sys.argv[1]))
streams, alive = [torch.cuda.current_stream(), torch.cuda.Stream()], []
sizes = [int(2 ** chance.uniform(4, 27.5)) for _ in range(40)]
for _ in range(1500):
    roll = chance.random()
    if roll < 0.005:
        torch.cuda.empty_cache()
    elif roll < 0.48 and alive:
        alive.pop(chance.randrange(len(alive)))
    else:
        with torch.cuda.stream(streams[roll > 0.9]):
            alive.append(torch.empty(chance.choice(sizes), dtype=torch.uint8, device="cuda"))
peaks = {
    "peak_allocated": torch.cuda.max_memory_allocated(),
    "peak_reserved": torch.cuda.max_memory_reserved(),
}
print(json.dumps(peaks))
