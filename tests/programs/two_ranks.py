"""Two gloo ranks, of which only the second leaks. Without torchrun, it spawns them itself."""

import os

import torch
import torch.distributed as dist


def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1024))
    outputs = []
    for _ in range(20):
        output = model(torch.randn(128, 64))
        output.sum().backward()
        if rank == 1:
            outputs.append(output.detach())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]))
    else:
        torch.multiprocessing.spawn(train, nprocs=2)
