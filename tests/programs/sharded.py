"""A small transformer under `ddp`, `fsdp` or `fsdp2`, for torchrun. It prints torch's own counters."""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

dist.init_process_group("nccl")
torch.cuda.set_device(0)
model = nn.Sequential(*(nn.TransformerEncoderLayer(1024, 8, batch_first=True) for _ in range(8)))
weights = sum(one.nbytes for one in model.parameters())
if sys.argv[1] == "ddp":
    model = nn.parallel.DistributedDataParallel(model.cuda())
elif sys.argv[1] == "fsdp":
    policy = fsdp.wrap.ModuleWrapPolicy([nn.TransformerEncoderLayer])
    model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0)
elif sys.argv[1] == "fsdp2":
    for part in (*model, model):
        fsdp.fully_shard(part)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(6):
    model(torch.randn(4, 128, 1024, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(json.dumps({"weights": weights, "peak": torch.cuda.max_memory_allocated()}))
dist.destroy_process_group()
