"""What a real GPU does: `gpu_behaviours.py CASE`. Each prints torch's own counters as it ends."""

import json
import subprocess
import sys
import time

import torch
from torch import nn

MIB = 1 << 20


def mlp():
    return nn.Sequential(*(nn.Linear(2048, 2048, device="cuda") for _ in range(3)))


def train(model, batch, steps=8):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(steps):
        model(batch()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def ballast(leaving):
    return torch.empty(torch.cuda.mem_get_info()[0] - leaving, dtype=torch.uint8, device="cuda")


def convolutions(batch=16):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)).cuda()
    train(model, lambda: torch.randn(int(batch), 3, 128, 128, device="cuda"))


def refused_workspace():
    """The input and the output take 256 MiB each, which leaves 88 MiB. cuDNN's fast algorithms
    transpose or transform both of them into a workspace, so it has to take a slower one."""
    torch.cuda.set_per_process_memory_fraction(600 * MIB / torch.cuda.mem_get_info()[1])
    layer = nn.Conv2d(64, 64, 5, padding=2, device="cuda")
    batch = torch.randn(16, 64, 256, 256, device="cuda")
    with torch.no_grad():
        for _ in range(8):
            layer(batch).sum()


def benchmark(batch=16):
    torch.backends.cudnn.benchmark = True
    convolutions(batch)


def full_before_cublas():
    model, batch = mlp(), torch.ones(8, 2048, device="cuda")
    hog = ballast(leaving=6 * MIB)
    return model(batch), hog


def no_room_for_a_context():
    nn.Linear(8, 8).cuda()


def beside_a_neighbour():
    torch.ones(1, device="cuda")
    time.sleep(0.6)
    train(mlp(), lambda: torch.randn(60_000, 2048, device="cuda"))


def private_pool():
    pool, size = torch.cuda.MemPool(), torch.cuda.mem_get_info()[0] * 3 // 5
    with torch.cuda.use_mem_pool(pool):
        torch.empty(size, dtype=torch.uint8, device="cuda")
    torch.empty(size, dtype=torch.uint8, device="cuda")


def fraction():
    torch.cuda.set_per_process_memory_fraction(512 * MIB / torch.cuda.mem_get_info()[1])
    train(mlp(), lambda: torch.randn(20_000, 2048, device="cuda"))


def late_settings():
    torch.ones(1, device="cuda")
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (setter or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")
    train(mlp(), lambda: torch.randn(3000, 2048, device="cuda"))


def side_stream(batch=1000):
    side = torch.cuda.Stream()

    def load():
        with torch.cuda.stream(side):
            loaded = torch.zeros(int(batch), 2048, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        loaded.record_stream(torch.cuda.current_stream())
        return loaded

    train(mlp(), load, steps=12)


def graph_capture():
    batch, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = batch.exp() + 1
        time.sleep(1.2)  # Long enough for the driver to be sampled meanwhile.
    graph.replay()
    return result


def compiled(mode="default"):
    train(torch.compile(mlp(), mode=mode), lambda: torch.randn(512, 2048, device="cuda"))


def print_counters():
    stats = torch.cuda.memory_stats() if torch.cuda.is_initialized() else {}
    names = {
        "peak_allocated": "allocated_bytes.all.peak",
        "peak_reserved": "reserved_bytes.all.peak",
    }
    counters = {key: stats.get(name, 0) for key, name in names.items()}
    print(json.dumps(counters | {"num_ooms": stats.get("num_ooms", 0)}), flush=True)


def start_neighbour(leaving):
    """For a real GPU. It ends when this process does."""
    hog = f"import torch; torch.ones(1).cuda(); free = torch.cuda.mem_get_info()[0] - {leaving}; x = torch.empty(free, dtype=torch.uint8, device='cuda'); print(flush=True); input()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    neighbour = subprocess.Popen(["env", "-u", "WHYOOM_RUN", sys.executable, "-c", hog], **pipes)
    if not neighbour.stdout.readline():
        raise RuntimeError(f"the neighbour did not start:\n{neighbour.stderr.read().decode()}")
    return neighbour


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    if arguments[:1] == ["--neighbour-leaves"]:
        neighbour, arguments = start_neighbour(int(arguments[1]) * MIB), []
    try:
        globals()[name](*arguments)
    finally:
        print_counters()
