"""Takes the recorder through all of its unsafe code, with as little else as possible."""

import contextlib
import gc
import os
import sys
import threading

import torch
import whyoom


def train(device):
    model, größen = torch.nn.Linear(64, 64).to(device), []
    for batch in torch.utils.data.DataLoader(torch.ones(64, 64), batch_size=8):
        output = model(batch.to(device)).t().clone()
        output.sum().backward()
        größen.append(output.exp())
        exec(compile("torch.empty(0).resize_(9, 9)", "模型.py", "exec"))
        cycle = [torch.empty(1 << 18, device=device)]
        cycle.append(cycle)
        gc.collect(0)
    with contextlib.suppress(RuntimeError):
        torch.empty(1 << 46, dtype=torch.uint8, device=device)


with whyoom.record(sys.argv[1]):
    thread = threading.Thread(target=train, args=["cpu"])
    thread.start()
    train("cuda")
    thread.join()
    torch.cuda.empty_cache()
    if (child := os.fork()) == 0:
        torch.empty(5)
        os._exit(0)
    os.waitpid(child, 0)
